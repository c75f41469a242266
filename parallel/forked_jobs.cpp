#include "parallel/forked_jobs.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <omp.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <climits>
#include <cstdio>
#include <cstring>
#include <list>
#include <thread>

#include "core/check.h"
#include "parallel/signals.h"

namespace mantissa {
namespace {

class Child : NonCopyable {
 public:
  explicit Child(FunctionRef<void()> work) {
    std::array<int, 2> ends{};
    require(pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) == 0, "cannot start a job: {}", std::strerror(errno));
    const pid_t parent = getpid();
    id_ = fork();
    if (id_ == 0) serve(work, parent, ends[1]);
    const int reason = errno;
    close(ends[1]);
    errors_ = ends[0];
    if (id_ > 0) return;
    close(errors_);
    fail("cannot start a job: {}; lower `jobs`", std::strerror(reason));
  }

  ~Child() {
    signal(SIGKILL);
    if (id_ > 0) waitpid(id_, nullptr, 0);
    close(errors_);
  }

  void signal(int number) const {
    if (id_ > 0) kill(id_, number);
  }

  // Once the child has ended, returns true, and sets `error` if that is empty and the child failed.
  bool has_ended(std::string& error) {
    int status = 0;
    if (waitpid(id_, &status, WNOHANG) == 0) return false;
    id_ = 0;
    std::string text(PIPE_BUF, '\0');
    text.resize(std::max<ssize_t>(read(errors_, text.data(), text.size()), 0));
    if (text.empty() && status != 0)
      text = WIFSIGNALED(status)
                 ? fmt::format("a job ended with the signal '{}'", strsignal(WTERMSIG(status)))
                 : "a job failed";
    if (error.empty()) error = text;
    return true;
  }

 private:
  // Ends without exit handlers or destructors, which belong to the parent.
  [[noreturn]] static void serve(FunctionRef<void()> work, pid_t parent, int errors) {
    // A child that outlived a killed parent would keep the locks that it has inherited.
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) std::_Exit(1);
    int status = 0;
    try {
      work();
    } catch (const std::exception& error) {
      status = write(errors, error.what(), strnlen(error.what(), PIPE_BUF)) > 0 ? 1 : 2;
    } catch (...) {
      status = 1;
    }
    std::fflush(nullptr);
    std::_Exit(status);
  }

  pid_t id_ = 0;
  int errors_ = -1;
};

}  // namespace

bool release_threads() {
  // Linking to the function would keep the Python package from loading beside the old OpenMP of some PyTorch
  // wheels.
  const auto pause =
      reinterpret_cast<decltype(&omp_pause_resource_all)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  return pause != nullptr && pause(omp_pause_soft) == 0;
}

void run_forked(int count, FunctionRef<void()> work) {
  using namespace std::chrono_literals;
  std::fflush(nullptr);
  require(release_threads(), "`jobs` needs OpenMP 5, and cannot start inside an OpenMP region");
  std::list<Child> children;
  for (int index = 0; index < count; ++index) children.emplace_back(work);
  const SaveSignals signals;
  std::string error;
  for (bool stopping = false; !children.empty(); std::this_thread::sleep_for(20ms)) {
    children.remove_if([&](Child& child) { return child.has_ended(error); });
    const SaveRequest request = SaveSignals::take();
    const bool stops = !stopping && (request == SaveRequest::save_and_stop || !error.empty());
    stopping = stopping || stops;
    for (const Child& child : children) {
      if (stops || request == SaveRequest::save) child.signal(stops ? SIGTERM : SIGUSR1);
    }
  }
  if (!error.empty()) throw Error(error);
}

}  // namespace mantissa
