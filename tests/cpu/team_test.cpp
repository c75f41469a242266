#include "kernels/cpu/team.h"

#include <atomic>

#include <algorithm>
#include "core/check.h"
#include "kernels/threads.h"
#include "tests/support/expectations.h"

namespace mantissa::test {
namespace {

class Team : public testing::Test {
 protected:
  Team() { set_thread_count(5); }
  ~Team() override { set_thread_count(usual_); }

 private:
  int usual_ = thread_count();
};

TEST_F(Team, RunsEveryTaskOnceInLoopAfterLoop) {
  cpu::with_team([] {
    for (int64_t loop = 0; loop < 3000; ++loop) {
      std::vector<std::atomic<int>> runs(loop % 23);
      cpu::parallel_for(std::ssize(runs),
                        [&](int64_t task) { cpu::parallel_for(2, [&](int64_t) { ++runs[task]; }); });
      ASSERT_TRUE(std::ranges::all_of(runs, [](const auto& count) { return count == 2; })) << loop;
    }
  });
}

TEST_F(Team, CarriesATasksErrorToTheCallerAndWorksOn) {
  cpu::with_team([] {
    EXPECT_TRUE(fails_with({"task 17"}, [] {
      cpu::parallel_for(40, [](int64_t task) { require(task != 17, "task {}", task); });
    }));
    std::atomic<int> runs = 0;
    cpu::parallel_for(40, [&](int64_t) { ++runs; });
    EXPECT_EQ(runs, 40);
  });
}

}  // namespace
}  // namespace mantissa::test
