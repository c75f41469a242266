#include "core/host_limits.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <filesystem>
#include <fstream>
#include <limits>
#include <string>
#include <vector>

namespace mantissa {
namespace {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

// This process's control group and its ancestors, any of which may set a limit.
std::vector<std::filesystem::path> control_groups() {
  std::vector<std::filesystem::path> groups{"/sys/fs/cgroup"};
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    if (!line.starts_with("0::/")) continue;
    for (const auto& part : std::filesystem::path(line.substr(4))) groups.push_back(groups.back() / part);
  }
  return groups;
}

double free_machine_memory() {
  std::ifstream table("/proc/meminfo");
  for (std::string word; table >> word;) {
    if (double kibibytes = 0; word == "MemAvailable:" && table >> kibibytes) return kibibytes * 1024;
  }
  return kUnlimited;
}

}  // namespace

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

double available_memory(int processes) {
  double shared = free_machine_memory();
  for (const auto& group : control_groups()) {
    if (double limit = 0; std::ifstream(group / "memory.max") >> limit) shared = std::min(shared, limit);
  }
  rlimit address_space{};
  getrlimit(RLIMIT_AS, &address_space);
  return std::min(shared / processes, static_cast<double>(address_space.rlim_cur));
}

std::optional<double> processor_quota() {
  double quota = kUnlimited;
  for (const auto& group : control_groups()) {
    double allowed = 0;
    double period = 0;
    if (std::ifstream(group / "cpu.max") >> allowed >> period) quota = std::min(quota, allowed / period);
  }
  return quota == kUnlimited ? std::nullopt : std::optional(quota);
}

}  // namespace mantissa
