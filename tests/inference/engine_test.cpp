#include "inference/engine.h"

#include <random>

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "core/files.h"
#include "models/draft_folder.h"
#include "models/layer_formats.h"
#include "quant/compress.h"
#include "tests/support/fixture_models.h"

namespace mantissa::test {
namespace {

using Ids = std::vector<int32_t>;

constexpr int32_t kVocab = 70;

// The weights are large enough for attention to change the text. Several heads' states fill a vector's lanes.
std::unique_ptr<Transformer> random_model(TransformerConfig config = {.arch = Architecture::llama,
                                                                      .kv_heads = 1},
                                          int64_t context = 128) {
  config.layers = config.heads = 2;
  config.width = on_cuda() ? 32 : 64;
  config.context = context;
  config.vocab = kVocab;
  auto model = std::make_unique<Transformer>(config);
  for (Parameter* parameter : model->parameters()) {
    if (parameter->shape().rank() == 2) parameter->assign(normal(0.2F));
  }
  model->freeze();
  model->initialize(1, device());
  return model;
}

Ids random_prompt(size_t length, unsigned seed) {
  std::mt19937 random(seed);
  Ids ids(length);
  for (int32_t& id : ids) id = static_cast<int32_t>(random() % kVocab);
  return ids;
}

struct Answer {
  std::vector<ScoredToken> of_prompt, tokens;
  std::optional<InferenceResult> result;

  Ids ids() const {
    Ids all(tokens.size());
    std::ranges::transform(tokens, all.begin(), &ScoredToken::id);
    return all;
  }
  Doubles logprobs() const {
    Doubles all;
    for (const auto* part : {&of_prompt, &tokens})
      std::ranges::transform(*part, std::back_inserter(all), &ScoredToken::logprob);
    return all;
  }
};

int64_t submit(InferenceEngine& engine, InferenceRequest request, Answer& answer,
               bool scores_prompt = false) {
  if (scores_prompt)
    request.on_prompt_token = [&answer](const ScoredToken& token) { answer.of_prompt.push_back(token); };
  request.on_token = [&answer, own = request.on_token](const ScoredToken& token) {
    answer.tokens.push_back(token);
    return !own || own(token);
  };
  request.on_finish = [&answer](const InferenceResult& result) { answer.result = result; };
  return engine.submit(request);
}

Answer alone(LanguageModel& model, const InferenceRequest& request, InferenceOptions options = {},
             bool scores_prompt = false) {
  options.cache_tokens = 128;
  InferenceEngine engine(model, options);
  Answer answer;
  submit(engine, request, answer, scores_prompt);
  engine.run();
  return answer;
}

// Only the CPU promises the same bits.
void expect_same(const Answer& found, const Answer& expected) {
  EXPECT_EQ(found.ids(), expected.ids());
  EXPECT_TRUE(close(found.logprobs(), expected.logprobs(), on_cuda() ? 1e-4 : 0));
  EXPECT_TRUE(on_cuda() || (found.tokens == expected.tokens && found.of_prompt == expected.of_prompt));
}

void expect_all_blocks_back(const InferenceEngine& engine) {
  const InferenceStats stats = engine.stats();
  EXPECT_EQ(stats.free_blocks + stats.cached_blocks, stats.blocks);
}

// Prompts that share whole blocks and parts of blocks, greedy and sampled.
std::vector<InferenceRequest> mixed_requests(size_t count) {
  std::vector<InferenceRequest> requests;
  for (unsigned index = 0; index < count; ++index) {
    Ids prompt = random_prompt(std::array{40, 32, 21, 3, 33}[index % 5], 100);
    std::ranges::copy(random_prompt(index % 3, index), std::back_inserter(prompt));
    requests.push_back(
        {.prompt = prompt,
         .tokens = on_cuda() ? 17 : 25 + 3 * index,
         .sampling = {.temperature = index % 2 * 0.7, .top_p = index % 4 == 1 ? 0.9 : 1, .seed = index},
         .logprobs = 2});
  }
  return requests;
}

// Runs the requests together in a pool that is too small, and compares each with its answer alone.
InferenceStats check_together(LanguageModel& model, InferenceOptions options,
                              size_t count = on_cuda() ? 3 : 7) {
  const std::vector<InferenceRequest> requests = mixed_requests(count);
  const InferenceOptions plain{
      .precision = options.precision, .kv_cache = options.kv_cache, .shares_prefixes = false};
  options.cache_tokens = options.speculation.tokens < 7 || !on_cuda() ? 144 : 112;
  options.pass_tokens = 23;
  InferenceEngine engine(model, options);
  std::vector<Answer> answers(count);
  for (size_t index = 0; index < count; ++index) submit(engine, requests[index], answers[index], index == 4);
  engine.run();
  for (size_t index = 0; index < count; ++index) {
    SCOPED_TRACE(index);
    expect_same(answers[index], alone(model, requests[index], plain, index == 4));
  }
  expect_all_blocks_back(engine);
  return engine.stats();
}

using Inference = Workspace;

TEST_F(Inference, LogProbabilitiesAreThoseOfAForwardWithoutACache) {
  for (const std::string& name : kFixtureModels) {
    const auto model = load_model(fixture(name));
    Ids text{3, 1, 4, 1, 5};
    const Answer answer =
        alone(*model, {.prompt = text, .tokens = 7, .logprobs = 1}, {.pass_tokens = 3}, true);
    std::ranges::copy(answer.ids(), std::back_inserter(text));
    const NoGrad no_grad;
    const Var all = log_softmax((*model)(ids_of({1, 11}, {text.begin(), text.end() - 1})));
    EXPECT_TRUE(close(answer.logprobs(),
                      doubles(gather(all, 2, ids_of({1, 11, 1}, {text.begin() + 1, text.end()})).value()),
                      1e-5))
        << name;
    EXPECT_EQ(answer.tokens.back().likeliest.at(0).first, doubles(top_k(all, 1).indices).back()) << name;
  }
}

TEST_F(Inference, AnAnswerIsTheSameBatchedCachedAndPreempted) {
  const InferenceStats stats = check_together(*random_model(), {});
  EXPECT_GT(stats.cached_tokens, 30);
  EXPECT_TRUE(on_cuda() || stats.preemptions > 0);
}

TEST_F(Inference, ThatHoldsInEveryCacheFormatAndPrecision) {
  if (on_cuda()) GTEST_SKIP() << "a GPU's last bits depend on the batch, and rounding magnifies them";
  const auto model = random_model(), draft = random_model();
  for (const char* format : {"bf16", "fp16", "fp8", "int8", "fp4", "kivi4", "kivi2"}) {
    SCOPED_TRACE(format);
    EXPECT_GT(
        check_together(*model, {.kv_cache = format, .speculation = {.model = draft.get()}}).accepted_tokens,
        20);
  }
  for (const char* preset :
       {"bf16", "fp16", "fp8-delayed", "fp8-fast", "fp8-block", "mxfp4", "nvfp4", "quartet2", "qat-int4"}) {
    SCOPED_TRACE(preset);
    check_together(*model, {.precision = Precision(preset), .speculation = {.lookup = true}}, 5);
  }
  for (const TransformerConfig& family : {TransformerConfig{},
                                          {.arch = Architecture::gemma3, .sliding_window = 20},
                                          {.arch = Architecture::mistral, .sliding_window = 2}})
    check_together(*random_model(family), {.speculation = {.model = random_model(family).get()}}, 5);
  for (const char* inputs : {"int8", "fp8", "nvfp4"}) {
    SCOPED_TRACE(inputs);
    const auto packed = random_model();
    const LayerFormat format{format_named("int4").with_group_size(32), format_named(inputs)};
    compress(*packed, {.formats = uniform_formats(*packed, format), .head = format});
    check_together(*packed, {}, 5);
  }
}

TEST_F(Inference, SpeculationChangesOnlyTheNumberOfPasses) {
  const auto model = random_model();
  // The same weights with a shorter context: every guess is good, until drafting has to stop.
  const auto twin = random_model({.arch = Architecture::llama, .kv_heads = 1}, 50);
  EXPECT_GT(check_together(*model, {.speculation = {.model = twin.get()}}).accepted_tokens, 10);
  for (const DraftKind kind : {DraftKind::medusa, DraftKind::eagle, DraftKind::eagle3}) {
    SCOPED_TRACE(name_of(kind));
    const auto head = make_draft_head(DraftConfig::for_model(kind, model->config()));
    for (Parameter* weight : head->output_weights()) weight->assign(normal(1));
    head->initialize();
    make_folder(at(std::string(name_of(kind))));
    save_draft_head(*lone_rank(), *head, at(std::string(name_of(kind))));
    EXPECT_GT(check_together(*model, {.speculation = {.head = at(std::string(name_of(kind))), .tokens = 3}},
                             on_cuda() ? 2 : 7)
                  .drafted_tokens,
              10);
  }
}

TEST_F(Inference, AStopInsideAnAcceptedRunEndsTheTextThere) {
  const auto model = random_model();
  InferenceRequest request{.prompt = random_prompt(120, 1), .tokens = 30, .sampling = {.temperature = 0}};
  const InferenceOptions speculating{.speculation = {.model = model.get()}};
  const Answer whole = alone(*model, request, speculating);
  // The context of 128 ends it, and the last token needs no slot.
  ASSERT_EQ(whole.tokens.size(), 9);
  EXPECT_EQ(whole.ids(), alone(*model, request).ids());
  EXPECT_EQ(whole.result.value().finish, FinishReason::length);
  EXPECT_LT(whole.result.value().passes, 7);
  request.prompt.resize(9);
  request.tokens = 3;
  request.on_token = [seen = 0](const ScoredToken& /*token*/) mutable { return ++seen < 3; };
  InferenceEngine engine(*model, speculating);
  std::optional<InferenceResult> result;
  request.on_finish = [&](const InferenceResult& own) { result = own; };
  engine.submit(request);
  engine.run();
  EXPECT_EQ(result.value().finish, FinishReason::stopped);
  EXPECT_EQ(result.value().tokens, 3);
}

TEST_F(Inference, ACachedPromptIsStillScoredWhole) {
  const auto model = random_model();
  InferenceEngine engine(*model, {.cache_tokens = 128});
  const InferenceRequest request{.prompt = random_prompt(40, 1), .tokens = 0, .logprobs = 1};
  Answer cold, again, unscored;
  for (Answer* answer : {&cold, &again}) {
    submit(engine, request, *answer, true);
    engine.run();
  }
  EXPECT_EQ(again.of_prompt.size(), 39);
  expect_same(again, cold);
  submit(engine, {.prompt = random_prompt(27, 1), .tokens = 1}, unscored);
  engine.run();
  // A whole block, and a copy of the next up to the token whose logits are needed.
  EXPECT_EQ(unscored.result.value().cached_tokens, 26);
}

TEST_F(Inference, CancellingAtAnyMomentReturnsEveryBlockAndHarmsNoOther) {
  if (on_cuda()) GTEST_SKIP() << "the scheduler is the same on every device";
  const auto model = random_model();
  const std::vector<InferenceRequest> requests = mixed_requests(10);
  std::vector<Answer> expected(requests.size());
  std::ranges::transform(requests, expected.begin(),
                         [&](const auto& request) { return alone(*model, request); });
  std::mt19937 random(18);
  for (LanguageModel* draft : std::array<LanguageModel*, 2>{nullptr, model.get()}) {
    InferenceEngine engine(*model, {.cache_tokens = 128,
                                    .max_running = 5,
                                    .pass_tokens = 9,
                                    .speculation = {.model = draft, .tokens = 3}});
    std::vector<Answer> answers(150);
    std::vector<int64_t> numbers;
    for (size_t index = 0; index < answers.size(); ++index) {
      numbers.push_back(submit(engine, requests[index % requests.size()], answers[index]));
      for (auto steps = random() % 12; steps > 0; --steps) engine.step();
      if (random() % 2 == 0) engine.cancel(numbers[index - random() % std::min<size_t>(index + 1, 4)]);
    }
    engine.run();
    int64_t cancelled = 0;
    for (size_t index = 0; index < answers.size(); ++index) {
      Answer wanted = expected[index % requests.size()];
      if (answers[index].result.value().finish == FinishReason::cancelled) {
        wanted.tokens.resize(answers[index].tokens.size());
        ++cancelled;
      }
      EXPECT_EQ(answers[index].tokens, wanted.tokens) << index;
    }
    EXPECT_GT(cancelled, 10);
    EXPECT_GT(engine.stats().preemptions, 10);
    expect_all_blocks_back(engine);
  }
}

TEST_F(Inference, ABadRequestIsRefusedAtOnceAndTheNextOneRuns) {
  const auto model = random_model();
  InferenceEngine engine(*model, {.cache_tokens = 32});
  EXPECT_TRUE(fails_with({"33 tokens", "32"}, [&] { engine.submit({.prompt = Ids(30), .tokens = 3}); }));
  EXPECT_TRUE(fails_with({"70", "vocabulary"}, [&] { engine.submit({.prompt = {1, kVocab}, .tokens = 3}); }));
  EXPECT_TRUE(
      fails_with({"logprobs", "21"}, [&] { engine.submit({.prompt = {1}, .tokens = 3, .logprobs = 21}); }));
  Answer answer;
  submit(engine, {.prompt = Ids(30), .tokens = 2}, answer);
  engine.run();
  EXPECT_EQ(answer.tokens.size(), 2);
  const auto other = load_model(fixture("llama"));
  EXPECT_TRUE(fails_with({"vocabulary of 40", "70"},
                         [&] { InferenceEngine(*model, {.speculation = {.model = other.get()}}); }));
  EXPECT_TRUE(fails_with({"width of 16"}, [&] {
    InferenceEngine(*model, {.speculation = {.head = fixture("v2/drafts/eagle3")}});
  }));
}

TEST_F(Inference, NonFiniteLogitsEndOnlyTheirOwnRequest) {
  const auto model = random_model();
  const Tensor table = model->token_embedding.weight.gathered().to(Device::cpu).clone();
  table.floats()[0] = NAN;
  model->token_embedding.weight.assign(copy_of(table));
  // The sound request takes the blocks that the other has filled with NaNs.
  InferenceEngine engine(*model, {.cache_tokens = 32, .shares_prefixes = false});
  const InferenceRequest sound{.prompt = {1, 2}, .tokens = 4, .sampling = {.temperature = 0}};
  Answer spoilt, after;
  submit(engine, {.prompt = Ids(20, 0), .tokens = 4}, spoilt);
  submit(engine, sound, after);
  engine.run();
  EXPECT_TRUE(mentions(spoilt.result.value().error, {"non-finite"}));
  EXPECT_EQ(after.result.value().finish, FinishReason::length);
  expect_same(after, alone(*model, sound));
}

TEST_F(Inference, LongRopeChoosesItsFactorsForEachRequest) {
  const auto model = load_model(fixture("phi3"));
  const std::vector<InferenceRequest> requests{{.prompt = {5, 6, 7}, .tokens = 4, .logprobs = 0},
                                               {.prompt = {5}, .tokens = 1, .logprobs = 0}};
  InferenceEngine engine(*model, {.cache_tokens = 64});
  std::vector<Answer> answers(2);
  for (const size_t index : {0, 1}) submit(engine, requests[index], answers[index]);
  engine.run();
  for (const size_t index : {0, 1}) expect_same(answers[index], alone(*model, requests[index]));
}

TEST_F(Inference, AGpuReplaysPlainDecodingAsAGraph) {
  if (!on_cuda()) GTEST_SKIP() << "only a GPU has graphs";
  const auto model = random_model();
  std::array<std::array<Answer, 2>, 2> answers;
  for (const bool replays : {false, true}) {
    InferenceEngine engine(*model, {.cache_tokens = 128, .cuda_graph = replays});
    for (const unsigned index : {0, 1})
      submit(engine, {.prompt = random_prompt(5 + index, index), .tokens = 14 + 8 * index},
             answers[replays ? 1 : 0][index]);
    engine.run();
    // Without the allocator's cache, no two steps have the same addresses.
    EXPECT_EQ(engine.stats().replayed_passes > 10,
              replays && std::getenv("MANTISSA_CUDA_NO_CACHE") == nullptr);
  }
  for (const size_t index : {0, 1}) EXPECT_EQ(answers[1][index].ids(), answers[0][index].ids());
}

}  // namespace
}  // namespace mantissa::test
