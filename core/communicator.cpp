#include "core/communicator.h"

#include <algorithm>
#include <cstring>

namespace mantissa {
namespace {

class LoneRank final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  int ranks_on_node() const override { return 1; }
  std::shared_ptr<const Communicator> split(int /*group*/) const override { return lone_rank(); }
  Pending all_reduce_sum(const Tensor& /*tensor*/) const override { return {}; }
  Pending all_reduce_max(const Tensor& /*tensor*/) const override { return {}; }
  Pending reduce_scatter(const Tensor& /*tensor*/) const override { return {}; }
  Pending all_gather(const Tensor& /*tensor*/) const override { return {}; }
  int64_t host_max(int64_t number) const override { return number; }
  std::vector<std::string> host_all_gather(const std::string& text) const override { return {text}; }

 private:
  void post(const std::vector<Transfer>& /*sends*/,
            const std::vector<Transfer>& /*receives*/) const override {}
};

}  // namespace

void Communicator::exchange(std::vector<Transfer> sends, std::vector<Transfer> receives) const {
  const auto is_own = [this](const Transfer& transfer) { return transfer.peer == rank(); };
  for (auto receive = receives.begin(); const Transfer& send : sends) {
    if (!is_own(send)) continue;
    receive = std::find_if(receive, receives.end(), is_own);
    (receive++)->tensor.flat().copy_from(send.tensor.flat());
  }
  for (std::vector<Transfer>* transfers : {&sends, &receives})
    std::erase_if(*transfers, [&](const Transfer& transfer) {
      return is_own(transfer) || transfer.tensor.elements() == 0;
    });
  if (!sends.empty() || !receives.empty()) post(sends, receives);
}

// A binomial tree: in each round, the ranks that have the tensor double.
void Communicator::broadcast(const Tensor& tensor, int root) const {
  const int place = (rank() - root + size()) % size();
  for (int reached = 1; reached < size(); reached *= 2) {
    if (place < reached && place + reached < size()) exchange({{(rank() + reached) % size(), tensor}}, {});
    if (place >= reached && place < 2 * reached)
      exchange({}, {{(rank() - reached + size()) % size(), tensor}});
  }
}

std::vector<std::string> Communicator::host_gather(const std::string& text) const {
  // Each message is the text's length, the text, and padding up to the longest.
  const int64_t length = std::ssize(text), bytes = int64_t{sizeof length} + host_max(length);
  const Tensor own = Tensor::zeros({bytes}, DType::u8);
  std::memcpy(own.data(), &length, sizeof length);
  text.copy(own.data<char>() + sizeof length, text.size());
  std::vector<Transfer> messages;
  for (int peer = 0; rank() == 0 && peer < size(); ++peer)
    messages.push_back({peer, Tensor::empty({bytes}, DType::u8)});
  hosts().exchange({{0, own}}, messages);
  std::vector<std::string> texts;
  texts.reserve(messages.size());
  for (const auto& [peer, message] : messages)
    texts.emplace_back(message.data<char>() + sizeof length, *message.data<int64_t>());
  return texts;
}

std::shared_ptr<const Communicator> lone_rank() { return std::make_shared<LoneRank>(); }

}  // namespace mantissa
