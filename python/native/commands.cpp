// The `mantissa` program, and its commands inside an interpreter.

#include <csignal>

#include "cli/command.h"
#include "cli/host.h"
#include "core/named_table.h"
#include "kernels/cpu/team.h"
#include "parallel/forked_jobs.h"
#include "parallel/launcher.h"
#include "python/native/bindings.h"
#include "workflows/precision_choice.h"
#include "workflows/report.h"

// Null unless the package loaded MPI before this module.
extern "C" [[gnu::weak]] int MPI_Initialized(int* flag);  // NOLINT(readability-identifier-naming): MPI's name

namespace mantissa::python {
namespace {

using Outcome = std::pair<std::string, std::optional<std::filesystem::path>>;  // the JSON, and any folder

class Interpreter final : public cli::Host, NonCopyable {
 public:
  Interpreter(nb::callable show, bool rewrites_lines, std::optional<nb::callable> on_step)
      : show_(std::move(show)),
        rewrites_lines_(rewrites_lines),
        on_step_(std::move(on_step)),
        outer_(cli::exchange_host(*this)) {
    sigaction(SIGUSR1, nullptr, &on_user_signal_);
    spell_settings_with(cli::flag_for_setting);
  }
  ~Interpreter() override {
    spell_settings_with(nullptr);
    sigaction(SIGUSR1, &on_user_signal_, nullptr);
    cli::exchange_host(outer_);
  }

  void give(const std::string& json, const std::filesystem::path& folder) override {
    outcome_ = {json, folder.empty() ? std::nullopt : std::optional(folder)};
  }
  void show(const std::string& text) override {
    call([&] { show_(nb::bytes(text.data(), text.size())); });
  }
  bool rewrites_lines() const override { return rewrites_lines_; }
  bool may_fork() const override { return false; }  // neither OpenMP nor the interpreter's threads survive it

  void on_step(const StepReport& report, const std::string& run, int64_t seed) override {
    if (!on_step_ || raised_) return;
    call([&] {
      (*on_step_)(report.step(), report.loss(), report.lr(), report.grad_norm(), report.loss_scale(),
                  report.skipped(), run, seed);
    });
  }

  bool is_interrupted() override {
    call([] {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    });
    return raised_ != nullptr;
  }

  void rethrow_raised() const {
    if (raised_) std::rethrow_exception(raised_);
  }
  const Outcome& outcome() const { return outcome_; }

 private:
  // Keeps a Python exception for later, so that the command can save its work first.
  void call(FunctionRef<void()> python) {
    const nb::gil_scoped_acquire locked;
    try {
      python();
    } catch (const nb::python_error&) {
      if (!raised_) raised_ = std::current_exception();
    }
  }

  nb::callable show_;
  bool rewrites_lines_;
  std::optional<nb::callable> on_step_;
  cli::Host& outer_;
  struct sigaction on_user_signal_ {};  // training takes that signal over
  std::exception_ptr raised_;
  Outcome outcome_;
};

std::vector<const char*> argv_of(const std::vector<nb::bytes>& arguments) {
  require(!under_launcher() || &MPI_Initialized != nullptr,
          "a launcher started this process, but Open MPI's library could not be loaded; install Open MPI");
  std::vector argv{"mantissa"};
  for (const nb::bytes& argument : arguments) argv.push_back(argument.c_str());
  return argv;
}

Outcome run(const std::vector<nb::bytes>& arguments, const Functions& functions, const nb::callable& show,
            bool rewrites_lines, const std::optional<nb::callable>& on_step) {
  require(dynamic_cast<Interpreter*>(&cli::host()) == nullptr,
          "another command is running in this process; they go one at a time");
  const std::vector argv = argv_of(arguments);
  const NamedQuantizers quantizers(quantizers_of(functions));
  Interpreter interpreter(show, rewrites_lines, on_step);
  try {
    const nb::gil_scoped_release unlocked;
    cpu::with_thread_count(0, [&] {
      const World world;
      const std::vector commands = cli::all_commands();
      if (const cli::Command* command =
              parse_command_line(commands, static_cast<int>(argv.size()), argv.data(), false))
        command->run(world);
    });
  } catch (const cli::ExitStatus&) {  // NOLINT(bugprone-empty-catch): the verdicts are in the results
  } catch (const nb::python_error&) {
    throw;
  } catch (const std::exception&) {
    interpreter.rethrow_raised();
    throw;
  }
  interpreter.rethrow_raised();
  return interpreter.outcome();
}

std::map<std::string, cli::Flag::Takes> flags_of(const std::string& command) {
  const std::vector commands = cli::all_commands();
  std::map<std::string, cli::Flag::Takes> flags;
  for (const cli::Flag& flag : row_named(commands, command, "command").flags) flags[flag.name] = flag.takes;
  return flags;
}

}  // namespace

void bind_commands(nb::module_& module) {
  using Takes = cli::Flag::Takes;
  nb::enum_<Takes>(module, "Takes")
      .value("NOTHING", Takes::nothing)
      .value("ONE", Takes::one)
      .value("MANY", Takes::many);
  module.def("flags_of", &flags_of);
  module.def("under_launcher", &under_launcher);
  module.def("release_threads", &release_threads);
  module.def("run", &run);
  module.def("run_program", [](const std::vector<nb::bytes>& arguments) {
    const std::vector argv = argv_of(arguments);
    return cli::run_program(static_cast<int>(argv.size()), argv.data());
  });
  module.def("write_report", [](const std::filesystem::path& folder) { write_report(folder); });
}

}  // namespace mantissa::python
