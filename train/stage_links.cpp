#include "train/stage_links.h"

#include <array>
#include <utility>

#include "nn/pipelined.h"

namespace mantissa {
namespace {

// A stage's results may have any shapes, so the hosts send this ahead of them. That never waits for a GPU.
struct Header {
  struct Value {
    Shape shape;
    DType dtype;
    bool is_defined, needs_gradient;
  };

  std::array<Value, Pipelined::kMostValues> values;
  size_t count;
  int64_t noisy_ops;
};

Tensor header_of(const StageLinks::Message& message) {
  Tensor bytes = Tensor::zeros({sizeof(Header)}, DType::u8);
  Header& header = *bytes.data<Header>();
  for (const Var& value : message.values)
    header.values[header.count++] = {value.shape(), value.dtype(), value.defined(), value.needs_gradient()};
  header.noisy_ops = message.noisy_ops;
  return bytes;
}

StageLinks::Message room_for(const Header& header, Device device) {
  StageLinks::Message message{{}, header.noisy_ops};
  for (const Header::Value& value : std::span(header.values).first(header.count)) {
    const Tensor room = value.is_defined ? Tensor::empty(value.shape, value.dtype, device) : Tensor();
    message.values.push_back(value.needs_gradient ? Var::leaf(room) : Var(room));
  }
  return message;
}

bool is_forward(const PassAction& action) { return action.kind == PassAction::Kind::forward; }

}  // namespace

void StageLinks::put(const PassAction& to, Message message) {
  for (const Var& value : message.values) {
    if (is_forward(to) && value.needs_gradient())
      expected_gradients_[{PassAction::Kind::backward, to.micro_batch, to.stage - 1}].emplace_back(
          value.shape(), value.dtype());
  }
  to_send_[to] = std::move(message);
}

void StageLinks::exchange(const Tick& tick) {
  const auto rank_of = [&](int64_t stage) { return static_cast<int>(stage % pipeline_.size()); };
  const auto sender_of = [&](const PassAction& action) {
    return rank_of(action.stage + (is_forward(action) ? -1 : 1));
  };
  std::vector<Transfer> sends, receives, headers;
  for (const PassAction& action : tick.sends) {
    if (is_forward(action)) sends.push_back({rank_of(action.stage), header_of(to_send_.at(action))});
  }
  for (const PassAction& action : tick.receives) {
    if (is_forward(action))
      headers.push_back({sender_of(action), Tensor::empty({sizeof(Header)}, DType::u8)});
  }
  pipeline_.hosts().exchange(std::exchange(sends, {}), headers);

  const auto list = [](const Message& message, int peer, std::vector<Transfer>& transfers) {
    for (const Var& value : message.values) {
      if (value.defined()) transfers.push_back({peer, value.value()});
    }
  };
  for (const PassAction& action : tick.sends)
    list(to_send_.extract(action).mapped(), rank_of(action.stage), sends);
  for (auto header = headers.begin(); const PassAction& action : tick.receives) {
    Message& message = received_[action];
    if (is_forward(action)) message = room_for(*(header++)->tensor.data<Header>(), device_);
    for (const auto& [shape, dtype] : expected_gradients_[action])
      message.values.emplace_back(Tensor::empty(shape, dtype, device_));
    expected_gradients_.erase(action);
    list(message, sender_of(action), receives);
  }
  pipeline_.exchange(std::move(sends), std::move(receives));
}

}  // namespace mantissa
