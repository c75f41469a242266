#include "parallel/mpi_job.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "core/check.h"
#include "parallel/launcher.h"

namespace mantissa {
namespace {

// MPI_Finalize waits for every rank, so a rank that has failed must not call it.
void finalize_after_success(int exit_status, void* /*unused*/) {
  if (exit_status != 0) return stop_other_ranks(exit_status);
  if (!mpi_has_ended()) MPI_Finalize();
}

}  // namespace

void check_mpi(int status, std::string_view call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> reason{};
  int length = 0;
  MPI_Error_string(status, reason.data(), &length);
  fail("{} failed: {}", call, std::string_view(reason.data(), length));
}

MPI_Comm copy_of_mpi_world() {
  int started = 0;
  MPI_Initialized(&started);
  if (started == 0) {
    int provided = 0;
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided), "MPI_Init_thread");
    require(provided >= MPI_THREAD_FUNNELED, "this MPI does not allow a process to have threads");
    on_exit(finalize_after_success, nullptr);
  }
  MPI_Comm world = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &world), "MPI_Comm_dup");
  MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
  return world;
}

bool mpi_has_ended() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

bool under_launcher() {
  return std::ranges::any_of(std::array{"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

void stop_other_ranks(int exit_status) {
  int started = 0;
  if (under_launcher()) MPI_Initialized(&started);
  if (started == 0 || mpi_has_ended() || std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr) return;
  std::fflush(nullptr);
  alarm(3);  // in case the launcher does not answer
  MPI_Abort(MPI_COMM_WORLD, exit_status);
}

std::string mpi_version() {
  // The Python package loads MPI only under a launcher.
  if (dlsym(RTLD_DEFAULT, "MPI_Get_library_version") == nullptr)
    return "not loaded, since no launcher started this";
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  check_mpi(MPI_Get_library_version(text.data(), &length), "MPI_Get_library_version");
  return {text.data(), std::strcspn(text.data(), ",\n")};
}

}  // namespace mantissa
