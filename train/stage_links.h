#pragma once

#include <map>

#include "autograd/var.h"
#include "core/communicator.h"
#include "train/schedule.h"

namespace mantissa {

// The messages between a pipeline's neighbouring stages. Each is named by the action that needs it.
class StageLinks {
 public:
  // A forward's message holds a stage's results, and a backward's the gradients of those that need one.
  struct Message {
    std::vector<Var> values;
    int64_t noisy_ops = 0;
  };

  StageLinks(const Communicator& pipeline, Device device) : pipeline_(pipeline), device_(device) {}

  // Keeps the message until a tick sends it. A forward's also says which gradients will come back.
  void put(const PassAction& to, Message message);
  // In a forward's message, the values that need a gradient are leaves.
  Message take(const PassAction& action) { return std::move(received_.extract(action).mapped()); }
  void exchange(const Tick& tick);

 private:
  const Communicator& pipeline_;
  Device device_;
  std::map<PassAction, Message> to_send_, received_;
  std::map<PassAction, std::vector<std::pair<Shape, DType>>> expected_gradients_;
};

}  // namespace mantissa
