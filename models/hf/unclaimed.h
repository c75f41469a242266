#pragma once

#include <set>

#include "models/hf/weight_files.h"

namespace mantissa {

// Looks up stored tensors by their names without wrapper prefixes, and keeps track of those that nothing has
// claimed.
class Unclaimed {
 public:
  explicit Unclaimed(std::shared_ptr<const WeightFiles> files);

  const std::shared_ptr<const WeightFiles>& files() const { return files_; }

  // Null if there is no such tensor, claimed or not.
  const StoredTensor* find(const std::string& name) const;
  bool has(const std::string& name) const { return find(name) != nullptr; }

  // Returns the tensor, after checking its shape and type. An empty `type` accepts any floating dtype, and a
  // scalar may have any number of axes.
  StoredTensor claim(const std::string& name, const Shape& shape, std::string_view type = {});
  // Claims and reads a floating-point scalar, which must be a finite scale above zero.
  float claim_scale(const std::string& name);
  void drop(const std::string& name);

  void require_none_left() const;

 private:
  std::shared_ptr<const WeightFiles> files_;
  std::map<std::string, StoredTensor> tensors_;
  std::set<std::string> left_;
};

}  // namespace mantissa
