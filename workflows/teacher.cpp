#include "workflows/teacher.h"

#include "autograd/node.h"
#include "core/check.h"
#include "core/json.h"
#include "data/packing.h"
#include "models/draft_heads.h"
#include "workflows/inputs.h"

namespace mantissa {
namespace {

// Keeps the teacher off the student's tape, and out of its precision.
struct Apart {
  explicit Apart(DType dtype) : own_dtype(dtype) {}

  const NoTape not_training;
  const ContextScope no_recipe{ForwardContext()};
  const Autocast own_dtype;
};

}  // namespace

void require_teacher_fits(std::string_view setting, const ModelFolder& teacher, int64_t vocab,
                          int64_t context) {
  require(teacher.config().vocab == vocab,
          "{} {} has a vocabulary of {}, but the model has {}; both need the same tokens",
          with_settings(setting), teacher.path(), teacher.config().vocab, vocab);
  require(teacher.config().context >= context, "{} {} has a context of only {}; lower `context` to that",
          with_settings(setting), teacher.path(), teacher.config().context);
}

void require_same_tokens(std::string_view setting, const ModelFolder& teacher, const ModelFolder* student) {
  require(student != nullptr || !teacher.has_tokenizer(),
          "{} {} has a tokenizer, but the new model would read bytes; name that folder as `tokenizer` too",
          with_settings(setting), teacher.path());
  if (student == nullptr) return;
  require(teacher.has_tokenizer() == student->has_tokenizer(),
          "only one of {} {} and the model has a tokenizer; if their tokens are the same, copy its files to "
          "the other",
          with_settings(setting), teacher.path());
  if (!teacher.has_tokenizer() || teacher.extras().files == student->extras().files) return;
  const Tokenizer theirs = teacher.tokenizer(), ours = student->tokenizer();
  // Related models give different names to the tokens that they keep in reserve.
  const auto is_spare = [](const std::string& text) {
    return text.empty() || text.starts_with("<|reserved") || text.starts_with("<unused");
  };
  for (int32_t id = 0; id < student->config().vocab; ++id) {
    const std::string their_text = theirs.decode_continuation({&id, 1}),
                      our_text = ours.decode_continuation({&id, 1});
    if (their_text == our_text || is_spare(their_text) || is_spare(our_text)) continue;
    fail("{} {} has another vocabulary: its token {} is {:.60}, but the model's is {:.60}",
         with_settings(setting), teacher.path(), id, to_text(their_text), to_text(our_text));
  }
}

Teacher::Teacher(const ModelFolder& folder, Device device, DType dtype)
    : model_(load_frozen(folder)), dtype_(dtype) {
  model_->initialize(1, device, dtype);
}

ModelStates Teacher::states(const Batch& batch, std::span<const int64_t> taps) const {
  const Apart apart(dtype_);
  const Sequences sequences = sequences_of(batch);
  return forward_tapped(*model_, model_->embed(batch.inputs, 0, sequences.positions), sequences, taps,
                        [](size_t /*layer*/) -> LayerCache* { return nullptr; });
}

Var Teacher::embedded(const Tensor& tokens) const {
  const Apart apart(dtype_);
  return embedded_by(*model_, tokens);
}

}  // namespace mantissa
