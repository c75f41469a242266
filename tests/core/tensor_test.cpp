#include <algorithm>
#include <map>
#include <random>

#include <array>
#include "core/allocator.h"
#include "tests/support/expectations.h"

namespace mantissa::test {
namespace {

TEST(Tensor, ViewsShareTheirElements) {
  const Tensor tensor = Tensor::from_floats({3, 2}, {0, 1, 2, 3, 4, 5});
  tensor.slice(1, 2).reshape({4}).floats()[1] = 9;
  tensor.clone().zero();
  EXPECT_EQ(doubles(tensor), (Doubles{0, 1, 2, 9, 4, 5}));
}

TEST(Tensor, RefusesWhatDoesNotFit) {
  const Tensor tensor = Tensor::zeros({3, 2});
  EXPECT_TRUE(fails_with({"[3, 2]", "[7]"}, [&] { tensor.reshape({7}); }));
  EXPECT_TRUE(fails_with({"slice"}, [&] { tensor.slice(2, 2); }));
  EXPECT_TRUE(fails_with({"fp32", "int32"}, [&] { tensor.ints(); }));
  EXPECT_TRUE(fails_with({"memory"}, [] { Tensor::empty({int64_t{1} << 50}); }));
  EXPECT_TRUE(fails_with({}, [] { Tensor::empty({int64_t{1} << 40, int64_t{1} << 40}); }));
}

class CountingSource final : public SegmentSource {
 public:
  std::byte* acquire(int64_t bytes) override {
    std::vector<std::byte> segment(bytes);
    std::byte* address = segment.data();
    held[address] = std::move(segment);
    return address;
  }
  void release(std::byte* segment, int64_t /*bytes*/) override { held.erase(segment); }

  std::map<std::byte*, std::vector<std::byte>> held;
};

TEST(Allocator, NeverOverlapsAndGivesEverythingBack) {
  CountingSource source;
  {
    Allocator allocator(source, Allocator::Keeps::until_growth, 1 << 16);
    std::mt19937 generator(1);
    std::map<std::byte*, int64_t> live;
    for (int turn = 0; turn < 5000; ++turn) {
      if (live.size() > generator() % 60) {
        allocator.deallocate(
            live.extract(std::next(live.begin(), static_cast<int>(generator() % live.size()))).key());
        continue;
      }
      const auto bytes = static_cast<int64_t>(1 + generator() % (turn % 10 == 0 ? 100000 : 3000));
      ASSERT_TRUE(live.emplace(allocator.allocate(bytes), bytes).second);
      const auto overlap = [](const auto& a, const auto& b) { return a.first + a.second > b.first; };
      ASSERT_EQ(std::adjacent_find(live.begin(), live.end(), overlap), live.end());
    }
    for (const auto& [address, bytes] : live) allocator.deallocate(address);
    EXPECT_EQ(allocator.use().bytes, 0);
  }
  EXPECT_TRUE(source.held.empty());
}

TEST(Allocator, MergesFreedNeighboursAndKeepsThePeak) {
  CountingSource source;
  Allocator allocator(source, Allocator::Keeps::until_growth, 3072);
  const std::array blocks{allocator.allocate(1024), allocator.allocate(1024), allocator.allocate(1024)};
  for (const int index : {0, 2, 1}) allocator.deallocate(blocks[index]);
  allocator.deallocate(allocator.allocate(3072));
  EXPECT_EQ(allocator.use().segments, 1);
  EXPECT_EQ(allocator.use().peak_bytes, 3072);
}

}  // namespace
}  // namespace mantissa::test
