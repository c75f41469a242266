#pragma once
// A frozen model that another is trained towards, or judged against.

#include "data/batch.h"
#include "models/model_folder.h"
#include "models/tapped_forward.h"

namespace mantissa {

// Throws unless the teacher has the student's number of tokens, and takes its context. `setting` names it in
// messages.
void require_teacher_fits(std::string_view setting, const ModelFolder& teacher, int64_t vocab,
                          int64_t context);
// Throws if an id may mean different things to the two. `student` is null for a new model of bytes.
void require_same_tokens(std::string_view setting, const ModelFolder& teacher, const ModelFolder* student);

class Teacher {
 public:
  // It computes in `dtype`, whatever recipe the student has.
  Teacher(const ModelFolder& folder, Device device, DType dtype);

  LanguageModel& model() const { return *model_; }
  Logits operator()(const Batch& batch) const { return states(batch, {}).logits; }
  ModelStates states(const Batch& batch, std::span<const int64_t> taps) const;
  // The rows of its token embedding.
  Var embedded(const Tensor& tokens) const;

 private:
  std::unique_ptr<LanguageModel> model_;
  DType dtype_;
};

}  // namespace mantissa
