#include "inference/engine.h"

#include <algorithm>

#include "autograd/forward_context.h"
#include "autograd/node.h"
#include "autograd/ops.h"
#include "autograd/precision_plan.h"
#include "core/check.h"
#include "core/text.h"
#include "inference/drafter.h"
#include "inference/generate.h"
#include "inference/scheduler.h"
#include "models/rope_table.h"
#include "train/step_graph.h"
#include "train/trainer.h"

namespace mantissa {
namespace {

using Work = Scheduler::Work;
using SlotPairs = std::vector<std::pair<PagedCache::Slot, PagedCache::Slot>>;

// Each row's token in `ids`, with its log-probability and the `count` likeliest.
std::vector<ScoredToken> scored(const Tensor& logits, const std::vector<int32_t>& ids, int64_t count) {
  const Var all = log_softmax(logits);
  const std::vector<float> own =
      gather(all, 1, ids_on(logits.device(), ids).reshape({std::ssize(ids), 1})).value().to_floats();
  std::vector<ScoredToken> tokens(ids.size());
  for (size_t row = 0; row < ids.size(); ++row) tokens[row] = {ids[row], own[row]};
  count = std::min(count, logits.columns());
  if (count == 0) return tokens;
  const TopK top = top_k(all, count);
  const Tensor best = top.indices.to(Device::cpu);
  for (size_t at = 0; const float logprob : top.values.value().to_floats()) {
    tokens[at / count].likeliest.emplace_back(best.ints()[at], logprob);
    ++at;
  }
  return tokens;
}

void finish(Sequence& sequence, FinishReason reason) {
  sequence.is_finished = true;
  sequence.completion.finish = reason;
  if (reason == FinishReason::error) sequence.completion.error = with_settings(kNonFiniteLogits);
}

// One pass of the model: its rows, and what was drawn from them.
struct Pass {
  explicit Pass(const CacheFormat& format) : tokens(format) {}

  TokenPass tokens;
  std::vector<int32_t> sampled_rows;
  std::vector<kernels::Draw> draws;
  // For each piece of work, its first row, and the index of its first sampled row.
  std::vector<std::pair<int32_t, int32_t>> starts;

  ModelStates states;
  Tensor logits, drawn;
};

}  // namespace

void InferenceOptions::validate() const {
  constexpr int64_t kMostCacheTokens = int64_t{1} << 30, kMostRows = 1 << 16;
  cache_format_named(kv_cache);
  require(cache_tokens >= 1 && cache_tokens <= kMostCacheTokens,
          "`cache_tokens` must be from 1 to {}, not {}", kMostCacheTokens, cache_tokens);
  require(max_running >= 1 && max_running <= kMostRows, "`max_running` must be from 1 to {}, not {}",
          kMostRows, max_running);
  require(pass_tokens >= 1 && pass_tokens <= kMostRows, "`pass_tokens` must be from 1 to {}, not {}",
          kMostRows, pass_tokens);
  require(speculation.tokens >= 1 && speculation.tokens <= Speculation::kMostTokens,
          "`draft_tokens` must be from 1 to {}, not {}", Speculation::kMostTokens, speculation.tokens);
  require(int{speculation.lookup} + int{speculation.model != nullptr} + int{!speculation.head.empty()} <= 1,
          "drafts come from lookup, a model or a head, not from several");
}

class InferenceEngine::Core {
 public:
  Core(LanguageModel& model, const InferenceOptions& options)
      : device(device_of(model)),
        model_(model),
        options_(options),
        format_(cache_format_named(options.kv_cache)),
        blocks_(ceil_div(options.cache_tokens, format_.block_tokens())),
        plan_(options.precision.at_end(), model.parameters(), device),
        cache_(format_, blocks_, options.max_running),
        drafter_(make_drafter(options.speculation,
                              {model, plan_.precision().compute, pool_tokens(), format_.block_tokens()})),
        // A block of KIVI is of no use without the FP16 values that came before it, which are gone.
        scheduler_({.blocks = blocks_,
                    .max_running = options.max_running,
                    .pass_tokens = options.pass_tokens,
                    .block_tokens = format_.block_tokens(),
                    .shares_prefixes = options.shares_prefixes && !format_.is_kivi,
                    .spare_slots = drafter_ ? 2 * options.speculation.tokens + 1 : 0,
                    .drafter_caches = drafter_ && drafter_->cache() != nullptr}),
        graph_(device),
        drawn_(Tensor::empty({options.pass_tokens}, DType::int32, device)) {}

  void check(const InferenceRequest& request) const {
    check_generation(model_.config(), request.prompt,
                     {.tokens = request.tokens, .sampling = request.sampling});
    require(request.logprobs.value_or(0) >= 0 && request.logprobs.value_or(0) <= kMostLogprobs,
            "logprobs must be from 0 to {}, not {}", kMostLogprobs, request.logprobs.value_or(0));
    require(capacity_of(request) <= pool_tokens(),
            "the prompt and the answer may need {}, but the KV cache holds {}; ask for fewer, or raise "
            "`cache_tokens`",
            counted(capacity_of(request), "token"), with_commas(pool_tokens()));
  }

  int64_t submit(InferenceRequest request) {
    check(request);
    const int64_t capacity = capacity_of(request);
    const int32_t root = -1 - static_cast<int32_t>(rope_variant_for(model_.config(), capacity));
    auto sequence =
        std::make_unique<Sequence>(Sequence{++submitted_, std::move(request), {}, capacity, root});
    sequence->tokens = sequence->request.prompt;
    if (sequence->request.tokens == 0 && !sequence->scores_prompt()) finish(*sequence, FinishReason::length);
    scheduler_.add(std::move(sequence));
    return submitted_;
  }

  void cancel(int64_t request) { scheduler_.cancel(request); }

  bool step() {
    retire();
    const Scheduler::Plan plan = scheduler_.next();
    if (!plan.work.empty()) {
      const ContextScope scope(
          {.random = {.seed = options_.seed},
           .precision = {.plan = &plan_, .use_current_scales = true, .batch_invariant = true}});
      const Autocast autocast(plan_.precision().compute);
      const NoTape not_training;
      Trainer::run_on(device, [&] { run(plan); });
    }
    retire();
    return !scheduler_.is_idle();
  }

  InferenceStats stats() const {
    InferenceStats all = scheduler_.completing(stats_);
    all.replayed_passes = graph_.replayed_steps();
    return all;
  }

  const Device device;

 private:
  int64_t pool_tokens() const { return blocks_ * format_.block_tokens(); }
  int64_t capacity_of(const InferenceRequest& request) const {
    const int64_t context = model_.config().context;
    return std::min(context, std::ssize(request.prompt) + std::min(request.tokens, context));
  }

  void retire() {
    for (const std::unique_ptr<Sequence>& sequence : scheduler_.take_finished()) {
      ++stats_.finished;
      if (sequence->request.on_finish) sequence->request.on_finish(sequence->completion);
    }
  }

  void run(const Scheduler::Plan& plan) {
    copy_on_write(plan);
    Pass pass(format_);
    for (const Work& work : plan.work) add(work, pass);
    can_replay(plan) ? replay(pass) : forward(pass);
    pass.drawn = pass.drawn.to(Device::cpu);
    ++stats_.passes;

    SlotPairs moves;
    std::vector<Advance> advances;
    for (size_t index = 0; index < plan.work.size(); ++index) {
      Advance advance = take_results(plan.work[index], pass, index, moves);
      const Sequence& sequence = *advance.sequence;
      if (!sequence.is_finished && sequence.known() <= model_.config().context)
        advances.push_back(std::move(advance));
    }
    cache_.copy(moves, format_.block_tokens(), device);
    if (drafter_) {
      const ContextScope no_recipe({.precision = {.batch_invariant = true}});
      drafter_->draft(advances, pass.states);
    }
    for (const Work& work : plan.work) {
      Sequence& sequence = *work.sequence;
      scheduler_.share_blocks(sequence);
      if (sequence.is_finished || sequence.known() <= model_.config().context) continue;
      sequence.tokens.erase(sequence.tokens.begin(),
                            sequence.tokens.end() - (model_.config().context + 1) / 2);
      scheduler_.requeue(sequence);
    }
  }

  void copy_on_write(const Scheduler::Plan& plan) {
    SlotPairs pairs;
    for (const auto& copy : plan.copies) {
      for (int32_t slot = 0; slot < copy.slots; ++slot)
        pairs.push_back({{{&copy.from, 1}, 0, slot}, {{&copy.to, 1}, 0, slot}});
    }
    for (PagedCache* cache : {&cache_, drafter_ ? drafter_->cache() : nullptr}) {
      if (cache != nullptr) cache->copy(pairs, format_.block_tokens(), device);
    }
  }

  void add(const Work& work, Pass& pass) const {
    const Sequence& sequence = *work.sequence;
    TokenPass& tokens = pass.tokens;
    pass.starts.emplace_back(tokens.size(), pass.sampled_rows.size());
    tokens.paged.begin_sequence(sequence.blocks, format_.block_tokens(), sequence.seat);
    tokens.capacity = std::max(tokens.capacity, sequence.capacity);
    for (int64_t slot = work.first; slot < work.first + work.count; ++slot)
      tokens.add(sequence.tokens[slot], slot + 1);
    if (!work.samples()) return;
    const auto sample_last_row = [&](int64_t depth) {
      pass.sampled_rows.push_back(tokens.size() - 1);
      pass.draws.push_back(sequence.draw(depth));
    };
    sample_last_row(0);
    std::vector<uint64_t> branches;
    for (const DraftNode& node : sequence.draft) {
      branches.push_back((node.parent == DraftNode::kRoot ? 0 : branches[node.parent]) |
                         uint64_t{1} << branches.size());
      tokens.add(node.token, sequence.known(), branches.back());
      sample_last_row(node.depth);
    }
  }

  void forward(Pass& pass) {
    pass.tokens.seal(device);
    pass.states =
        forward_paged(model_, cache_, pass.tokens, drafter_ ? drafter_->taps() : std::span<const int64_t>());
    if (pass.draws.empty()) return;
    pass.logits =
        logits_of(pass.states.logits, rows_of(pass.states.logits.hidden.value(), pass.sampled_rows));
    pass.drawn = drawn_.slice(0, std::ssize(pass.draws));
    kernels::sample(pass.logits, as_tensor(pass.draws).to(device), pass.drawn);
  }

  // Only plain decoding is steady enough for a CUDA graph, and returns nothing but its tokens.
  bool can_replay(const Scheduler::Plan& plan) const {
    return device == Device::cuda && options_.cuda_graph && !drafter_ && !format_.is_kivi &&
           !plan_.precision().has_quantizer() && std::ranges::all_of(plan.work, [](const Work& work) {
             return work.count == 1 && work.samples() && !work.sequence->request.logprobs;
           });
  }

  void replay(Pass& pass) {
    TokenPass& tokens = pass.tokens;
    PagedPass& paged = tokens.paged;
    tokens.seal(Device::cpu);
    pass.drawn = drawn_.slice(0, tokens.size());
    const Batch inputs{tokens.token_ids,
                       tokens.position_ids,
                       {{"rows", paged.row_words},
                        {"tables", paged.tables},
                        {"places", paged.places},
                        {"draws", as_tensor(pass.draws)}}};
    graph_.run(inputs, tokens.capacity, [&](const Batch& held) {
      std::tie(tokens.token_ids, tokens.position_ids) = std::pair(held.inputs, held.targets);
      std::tie(paged.row_words, paged.tables, paged.places) =
          std::tuple(held.extras.at("rows"), held.extras.at("tables"), held.extras.at("places"));
      const Logits logits = forward_paged(model_, cache_, tokens).logits;
      kernels::sample(logits_of(logits, logits.hidden.value()), held.extras.at("draws"), pass.drawn);
    });
  }

  // Follows the draft for as long as it has the tokens that the model drew, so the text is that of plain
  // decoding.
  Advance take_results(const Work& work, const Pass& pass, size_t index, SlotPairs& moves) {
    Sequence& sequence = *work.sequence;
    const auto [first_row, first_sample] = pass.starts[index];
    const bool samples = work.samples();
    Advance advance{&sequence, work.first, {}, 0};
    for (int32_t row = 0; row < work.count; ++row) advance.rows.push_back(first_row + row);
    sequence.computed += work.count;
    score_prompt(work, pass.states.logits, first_row);
    if (samples && sequence.request.tokens == 0 && !sequence.is_finished)
      finish(sequence, FinishReason::length);
    if (!samples || sequence.is_finished) return advance;

    const std::vector<DraftNode> draft = std::exchange(sequence.draft, {});
    const auto first_node = static_cast<int32_t>(sequence.known());
    ++sequence.completion.passes;
    stats_.drafted_tokens += std::ssize(draft);
    for (int32_t node = DraftNode::kRoot;;) {
      emit(sequence, pass, first_sample + 1 + node);
      if (sequence.is_finished) break;
      const auto child = std::ranges::find_if(draft, [&](const DraftNode& other) {
        return other.parent == node && other.token == sequence.tokens.back();
      });
      if (child == draft.end()) break;
      node = static_cast<int32_t>(child - draft.begin());
      const auto slot = static_cast<int32_t>(sequence.computed++);
      if (slot != first_node + node)
        moves.push_back(
            {{sequence.blocks, sequence.seat, first_node + node}, {sequence.blocks, sequence.seat, slot}});
      advance.rows.push_back(static_cast<int32_t>(first_row + work.count + node));
      ++stats_.accepted_tokens;
    }
    advance.room = std::min(options_.speculation.tokens, sequence.capacity - sequence.known());
    // A draft stays within KIVI's group, since the next group would need each branch's keys packed.
    if (format_.is_kivi)
      advance.room =
          std::min(advance.room, kernels::kKiviGroup - 1 - sequence.computed % kernels::kKiviGroup);
    return advance;
  }

  void emit(Sequence& sequence, const Pass& pass, int64_t sample) {
    const InferenceRequest& request = sequence.request;
    ScoredToken token{pass.drawn.ints()[sample]};
    if (token.id == kernels::kNoToken) return finish(sequence, FinishReason::error);
    if (request.logprobs) token = scored(pass.logits.slice(sample, 1), {token.id}, *request.logprobs)[0];
    sequence.tokens.push_back(token.id);
    ++sequence.completion.tokens;
    ++stats_.generated_tokens;
    const bool goes_on = !request.on_token || request.on_token(token);
    if (std::ranges::count(request.end_tokens, token.id) > 0)
      return finish(sequence, FinishReason::end_token);
    if (!goes_on) return finish(sequence, FinishReason::stopped);
    if (sequence.completion.tokens == request.tokens ||
        (sequence.known() > model_.config().context && !request.slides))
      finish(sequence, FinishReason::length);
  }

  static void score_prompt(const Work& work, const Logits& logits, int64_t first_row) {
    constexpr int64_t kRowsAtOnce = 64;
    Sequence& sequence = *work.sequence;
    const InferenceRequest& request = sequence.request;
    const int64_t end = std::min(work.first + work.count, sequence.prompt_length() - 1);
    while (sequence.scores_prompt() && sequence.scored < end) {
      const int64_t count = std::min(kRowsAtOnce, end - sequence.scored);
      const auto next = request.prompt.begin() + sequence.scored + 1;
      const Tensor hidden =
          logits.hidden.value().matrix().slice(first_row + sequence.scored - work.first, count);
      for (const ScoredToken& token :
           scored(logits_of(logits, hidden), {next, next + count}, request.logprobs.value_or(0))) {
        if (std::isnan(token.logprob)) return finish(sequence, FinishReason::error);
        request.on_prompt_token(token);
      }
      sequence.scored += count;
    }
  }

  LanguageModel& model_;
  const InferenceOptions options_;
  const CacheFormat& format_;
  const int64_t blocks_;
  PrecisionPlan plan_;
  PagedCache cache_;
  std::unique_ptr<Drafter> drafter_;
  Scheduler scheduler_;
  StepGraph graph_;
  Tensor drawn_;  // at one address, for the graph
  InferenceStats stats_;
  int64_t submitted_ = 0;
};

InferenceEngine::InferenceEngine(LanguageModel& model, const InferenceOptions& options) {
  options.validate();
  core_ = std::make_unique<Core>(model, options);
}

InferenceEngine::~InferenceEngine() = default;

void InferenceEngine::check(const InferenceRequest& request) const { core_->check(request); }
int64_t InferenceEngine::submit(InferenceRequest request) { return core_->submit(std::move(request)); }
void InferenceEngine::cancel(int64_t request) { core_->cancel(request); }
bool InferenceEngine::step() { return core_->step(); }
InferenceStats InferenceEngine::stats() const { return core_->stats(); }

void InferenceEngine::run() {
  Trainer::run_on(core_->device, [&] {
    while (step()) {
    }
  });
}

}  // namespace mantissa
