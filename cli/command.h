#pragma once

// Subcommands describe their flags with these types, so that only command_line.cpp includes CLI11, which is
// slow to compile.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "parallel/world.h"

namespace mantissa::cli {

struct Flag {
  enum class Takes : uint8_t { nothing, one, many };

  std::string name;  // a name without leading dashes is a positional argument
  Takes takes;
  std::string value_name;
  std::string help;
  std::function<void(const std::vector<std::string>&)> receive;
  std::string group = "Options";
  bool takes_any_text = false;  // also accept an empty value, or one that looks like a flag
};

// Makes a flag that stores its value in `target`, which must outlive the command.
Flag flag(std::string name, std::string help, bool& target);
Flag flag(std::string name, std::string value_name, std::string help, std::string& target);
Flag flag(std::string name, std::string value_name, std::string help, std::vector<std::string>& target);
Flag flag(std::string name, std::string value_name, std::string help, std::optional<int64_t>& target);
Flag flag(std::string name, std::string value_name, std::string help, std::optional<double>& target);

struct Command {
  std::string name;
  std::string summary;
  std::string example;
  std::vector<Flag> flags;
  std::function<void(const World&)> run;
};

// Thrown by a command that has finished its work and reports the result through a non-zero exit status.
struct ExitStatus {
  int code;
};

Command train_command();
Command compare_command();
Command report_command();
Command probe_command();
Command plan_command();
Command eval_command();
Command formats_command();
Command cast_command();
Command doctor_command();
Command tokenize_command();
Command generate_command();
Command serve_command();
Command merge_command();
Command quantize_command();
Command export_command();
std::vector<Command> all_commands();

// The whole `mantissa` program. After a failure it prints the reason and ends the process.
int run_program(int argc, const char* const* argv);

// The flag that sets one of the library's settings.
std::string flag_for_setting(std::string_view setting);

// Parses the arguments into the flags' targets, and returns the chosen command. Returns null if they only ask
// for help or the version, which is printed if `prints` is true.
const Command* parse_command_line(const std::vector<Command>& commands, int argc, const char* const* argv,
                                  bool prints);

}  // namespace mantissa::cli
