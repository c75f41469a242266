#include "workflows/draft_training.h"

#include "autograd/tape.h"
#include "data/packing.h"
#include "inference/drafter.h"
#include "models/draft_folder.h"
#include "tests/support/fixture_models.h"

namespace mantissa::test {
namespace {

// tests/fixtures/make_drafts.py has drafted with these heads in PyTorch, one token at a time.
Json expected_of(const std::string& kind) {
  return read_json_object(fixture("v2/drafts/expected.json"))[kind];
}

struct Stored {
  explicit Stored(const std::string& kind, int64_t depth)
      : folder(fixture("llama")), head(load_draft_head(fixture("v2/drafts/" + kind), folder.config())) {
    DraftConfig config = head->config;
    config.depth = depth;
    training.emplace(config, folder, device(), DType::fp32);
    head->initialize();
    for (size_t index = 0; Parameter * parameter : training->head().parameters())
      parameter->assign(copy_of(head->parameters()[index++]->value()));
    training->head().initialize(1, device());
  }

  double loss_sum(const Batch& batch) {
    return training.value().loss(training.value().prepared(batch).to(device())).sum().value().item();
  }

  ModelFolder folder;
  std::unique_ptr<DraftHead> head;
  std::optional<DraftTraining> training;
};

Batch batch_of(const std::vector<int32_t>& text) {
  const Shape shape{1, std::ssize(text) - 1};
  return {Tensor::from_ints(shape, {text.begin(), text.end() - 1}),
          Tensor::from_ints(shape, {text.begin() + 1, text.end()})};
}

TEST(DraftTraining, TheLossIsThatOfDraftingTokenByToken) {
  for (const char* kind : {"medusa", "eagle", "eagle3"}) {
    const Json expected = expected_of(kind);
    EXPECT_TRUE(close({Stored(kind, expected["depth"]).loss_sum(batch_of(expected["text"]))},
                      {expected["loss_sum"].get<double>()}, 2e-5))
        << kind;
  }
}

TEST(DraftTraining, PackedDocumentsGiveTheSumOfWhatEachGivesAlone) {
  const std::vector<int32_t> text = expected_of("eagle3")["text"], first(text.begin(), text.begin() + 6),
                             second(text.begin() + 5, text.end());
  Batch packed = blank_batch(1, std::ssize(text) - 1, true);
  packed.inputs = batch_of(text).inputs;
  packed.targets = batch_of(text).targets;
  const Sequences sequences = sequences_of(packed);
  for (int32_t at = 5; at < packed.inputs.columns(); ++at)
    std::tie(sequences.positions.ints()[at], sequences.document_starts.ints()[at]) = std::pair(at - 5, 5);
  Stored stored("eagle3", 3);
  EXPECT_TRUE(close({stored.loss_sum(packed)},
                    {stored.loss_sum(batch_of(first)) + stored.loss_sum(batch_of(second))}, 2e-5));
}

TEST(DraftTraining, DraftersGuessWhatTheirHeadsGuessInPyTorch) {
  const auto model = load_model(fixture("llama"));
  const NoGrad no_grad;
  for (const std::string kind : {"medusa", "eagle", "eagle3"}) {
    const Json expected = expected_of(kind);
    const auto drafter = make_drafter({.head = fixture("v2/drafts/" + kind)},
                                      {*model, DType::fp32, 64, kernels::kBlockTokens});
    const std::vector<int32_t> text = expected["text"];
    Sequence sequence{1,        {.sampling = {.temperature = 1e-6}}, {text.begin(), text.begin() + 6}, 12, -1,
                      {2, 1, 0}};
    sequence.computed = 5;
    const ModelStates states =
        forward_tapped(*model, model->embed(ids_of({1, 5}, {text.begin(), text.begin() + 5})), {},
                       drafter->taps(), [](size_t /*layer*/) -> LayerCache* { return nullptr; });
    drafter->draft(std::array{Advance{&sequence, 0, {0, 1, 2, 3, 4}, 3}}, states);
    std::vector<int32_t> chain(sequence.draft.size());
    std::ranges::transform(sequence.draft, chain.begin(), &DraftNode::token);
    EXPECT_EQ(Json(chain), expected["chain"]) << kind;
  }
}

}  // namespace
}  // namespace mantissa::test
