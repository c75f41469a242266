#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <new>

#include "cli/command.h"
#include "core/check.h"
#include "parallel/launcher.h"
#include "parallel/signals.h"

namespace mantissa::cli {

std::vector<Command> all_commands() {
  return {train_command(),    compare_command(), report_command(),   probe_command(), eval_command(),
          generate_command(), serve_command(),   tokenize_command(), merge_command(), quantize_command(),
          export_command(),   plan_command(),    formats_command(),  cast_command(),  doctor_command()};
}

int run_program(int argc, const char* const* argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // so that a file size limit gives a write error that names the file
  std::signal(SIGPIPE, SIG_IGN);  // so that a run outlives the reader of its messages
  catch_save_signal();            // a scheduler may send the signal while the run is still starting
  spell_settings_with(flag_for_setting);
  std::string speaker = "mantissa";
  int status = 1;
  try {
    const World world;
    if (world.size() > 1) speaker += fmt::format(" (rank {})", world.rank());
    const std::vector commands = all_commands();
    if (const Command* command = parse_command_line(commands, argc, argv, world.is_first()))
      command->run(world);
    require(std::fflush(stdout) == 0, "cannot write the results to standard output");
    return 0;
  } catch (const ExitStatus& answer) {
    status = answer.code;
  } catch (const std::bad_alloc&) {
    std::fprintf(stderr, "%s: out of memory\n", speaker.c_str());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", speaker.c_str(), error.what());
  }
  // Skip the exit handlers: after a failure, MPI's and NVIDIA's may wait for ranks that never arrive.
  std::fflush(stdout);
  stop_other_ranks(status);
  std::_Exit(status);
}

}  // namespace mantissa::cli
