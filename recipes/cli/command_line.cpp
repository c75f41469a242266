#include <CLI/CLI.hpp>

#include "core/named_table.h"
#include "recipes/cli/command.h"

namespace mantissa::cli {
namespace {

// CLI11 would take "-inf" and "-.5" for short flags. A space in front makes them values, and is trimmed
// later.
std::string protect_negative_number(const std::string& argument) {
  char* end = nullptr;
  std::strtod(argument.c_str(), &end);
  return argument.size() > 1 && argument[0] == '-' && *end == '\0' ? " " + argument : argument;
}

void declare(const Flag& flag, CLI::App& command) {
  CLI::Option* option = nullptr;
  if (flag.takes == Flag::Takes::nothing) {
    option = command.add_flag_callback(
        flag.name, [&] { flag.receive({}); }, flag.help);
  } else if (flag.takes == Flag::Takes::one) {
    option = command.add_option_function<std::string>(
        flag.name, [&](const std::string& value) { flag.receive({value}); }, flag.help);
    if (option->nonpositional()) option->take_last();
  } else {
    option = command.add_option(
        flag.name, [&](const CLI::results_t& values) { return flag.receive(values), true; }, flag.help);
    option->expected(1, CLI::detail::expected_max_vector_size)->allow_extra_args();
  }
  option->group(flag.group)->option_text(flag.value_name);
}

}  // namespace

const Command* parse_command_line(const std::vector<Command>& commands, int argc, const char* const* argv,
                                  bool prints) {
  CLI::App app("Trains transformers in low-precision number formats.", "mantissa");
  app.set_version_flag("--version", "mantissa " MANTISSA_VERSION);
  app.footer("Example:\n  mpirun -n 2 mantissa train --data input.txt --precision mxfp8");
  app.require_subcommand(0, 1);
  for (const Command& command : commands) {
    CLI::App* parser =
        app.add_subcommand(command.name, command.summary)->footer("Example:\n  " + command.example);
    for (const Flag& flag : command.flags) declare(flag, *parser);
  }
  if (argc > 1 && argv[1][0] != '-') row_named(commands, argv[1], "command");

  std::vector<std::string> last_first;
  for (int i = argc - 1; i > 0; --i) last_first.push_back(protect_negative_number(argv[i]));
  try {
    app.parse(last_first);
  } catch (const CLI::Success& request) {
    if (prints) app.exit(request);
    return nullptr;
  } catch (const CLI::ParseError& error) {
    fail("{}; see --help", error.what());
  }
  require(!app.get_subcommands().empty(), "name a command: {}; see --help", names_in(commands));
  return &row_named(commands, app.get_subcommands()[0]->get_name(), "command");
}

}  // namespace mantissa::cli
