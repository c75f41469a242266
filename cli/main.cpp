#include "cli/command.h"

int main(int argc, char** argv) { return mantissa::cli::run_program(argc, argv); }
