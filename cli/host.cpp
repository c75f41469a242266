#include "cli/host.h"

#include <unistd.h>

#include <cstdio>
#include <utility>

#include "core/check.h"

namespace mantissa::cli {
namespace {

Host terminal;
Host* current = &terminal;

}  // namespace

void Host::give(const std::string& json, const std::filesystem::path& /*folder*/) { fmt::print("{}", json); }

void Host::show(const std::string& text) { std::fputs(text.c_str(), stderr); }

bool Host::rewrites_lines() const { return isatty(STDERR_FILENO) != 0; }

void Host::throw_if_interrupted() { require(!is_interrupted(), "interrupted"); }

Host& host() { return *current; }

Host& exchange_host(Host& next) { return *std::exchange(current, &next); }

}  // namespace mantissa::cli
