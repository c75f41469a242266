#include "nn/experts.h"

#include <algorithm>
#include <utility>

#include "autograd/dispatch.h"
#include "autograd/ops.h"
#include "autograd/parameter_storage.h"
#include "kernels/backend.h"
#include "kernels/embedding.h"
#include "kernels/indexing.h"
#include "nn/mlp.h"

namespace mantissa {

Experts::Expert::Expert(Experts* parent, int64_t index, const ExpertsOptions& options)
    : Module(parent, std::to_string(index)),
      mlp_in(this, "mlp_in", options.width, (options.activation.gated ? 2 : 1) * options.units, options.in),
      mlp_out(this, "mlp_out", options.units, options.width, options.out) {
  for (Parameter* parameter : parameters())
    ParameterStorage::set_expert_role(*parameter, {{options.count, index}});
}

Experts::Experts(Module* parent, std::string_view name, const ExpertsOptions& options)
    : Module(parent, name),
      router(this, "router", options.width, options.count,
             {.bias = false, .deviation = options.in.deviation, .coverage = Parameter::Coverage::fallback}),
      options_(options) {
  ParameterStorage::set_expert_role(router.weight, {{options.count}});
  for (int64_t index = 0; index < options.count; ++index) experts.emplace_back(this, index, options);
}

std::string Experts::name_of(const Parameter& router) {
  return router.name().substr(0, router.name().rfind(".router"));
}

Var Experts::operator()(const Var& x) {
  TokenShare share = current_context().tokens;
  if (!share.is_split()) share = {.batch = x.shape()[0], .length = x.shape()[1]};
  const TokenScope experts_take_rows({});
  const Var probabilities = [&] {
    const Autocast in_fp32(DType::fp32);
    return softmax(router(x));
  }();
  const Tensor own_choices = kernels::top_k(probabilities.value(), options_.active);
  // The hosts sort the tokens, so a GPU's host waits here.
  const Tensor choices =
      (share.sequence != nullptr ? share.gathered(own_choices) : own_choices).to(Device::cpu).matrix();
  const bool is_replay = open_recording() != nullptr && open_recording()->mode == Recording::Mode::replaying;
  if (const auto* routed = current_context().hooks.routed; routed != nullptr && !is_replay)
    (*routed)(router.weight, choices);
  Var weights = gather(with_balance_loss(probabilities, choices, share), -1, own_choices);
  if (options_.normalizes) weights = weights / reshape(sum(weights, -1), weights.shape().with(-1, 1));

  // Tensor-parallel ranks each hold a part of every expert, and sum their results once, after combining them.
  const ParameterStorage& storage = ParameterStorage::of(experts[0].mlp_in.weight);
  const Communicator* parts = storage.split_over();
  const auto for_parts = [&](const Var& own) {
    if (share.sequence != nullptr) return gather_tokens(own, share);
    return parts != nullptr ? as_input_of_parts(own, *parts) : own;
  };
  const Var tokens = for_parts(x);
  weights = for_parts(weights);
  const Var mixed = reshape(storage.expert_ranks() != nullptr
                                ? run_across(*storage.expert_ranks(), tokens, choices, weights)
                                : run_here(tokens, choices, weights, 0, options_.count),
                            tokens.shape());
  if (share.sequence != nullptr) return scatter_tokens(mixed, share);
  return parts != nullptr ? sum_of_parts(mixed, *parts) : mixed;
}

// A sequence's loss is experts × Σ f·P, where f is an expert's share of its choices and P its mean
// probability. It counts once for each of the sequence's tokens, so each probability's gradient is just
// experts × f.
Var Experts::with_balance_loss(const Var& probabilities, const Tensor& choices,
                               const TokenShare& share) const {
  const Tensor seed = current_context().balance_seed;
  if (!seed.defined() || !probabilities.needs_gradient()) return probabilities;
  const Tensor slopes = Tensor::zeros({share.batch, options_.count});
  const int64_t in_sequence = share.positions().count * options_.active;
  for (int64_t choice = 0; const int32_t expert : choices.ints())
    ++slopes.data<float>()[choice++ / in_sequence * options_.count + expert];
  if (share.context != nullptr) share.context->hosts().all_reduce_sum(slopes);
  for (float& slope : slopes.floats())
    slope *= static_cast<float>(options_.count) / static_cast<float>(share.length * options_.active);
  const Tensor sequences = Tensor::empty({share.rows().count}, DType::int32);
  for (const TokenShare::Run& run : share.runs())
    std::ranges::fill(sequences.ints().subspan(run.first_row, run.count), static_cast<int32_t>(run.sequence));
  return record("balance_loss", probabilities.value(), {probabilities},
                [seed, slopes, sequences](const Tensor& gradient) {
                  const Device device = gradient.device();
                  const Tensor total =
                      kernels::embed((Var(slopes.to(device)) * seed).value(), sequences.to(device))
                          .reshape(gradient.shape());
                  kernels::binary(kernels::Binary::add, gradient, total, total);
                  return std::vector{total};
                });
}

Var Experts::run_here(const Var& tokens, const Tensor& choices, const Var& weights, int64_t first,
                      int64_t count) {
  const Device device = tokens.value().device();
  const Grouping grouping(choices, count, is_training() ? row_multiple_on(device) : 1, device);
  // An expert with no tokens still has a gradient, of zero, and a part in collectives.
  const bool runs_all = is_training() || ParameterStorage::of(router.weight).pass_ranks().in_lockstep;
  std::vector<Var> rows = split_rows(grouping.spread(tokens), grouping.sizes());
  for (int64_t index = 0; index < count; ++index) {
    Expert& expert = experts[first + index];
    if (runs_all || grouping.sizes()[index] > 0)
      rows[index] = mlp(expert.mlp_in, options_.activation, expert.mlp_out, rows[index]);
  }
  return grouping.collect(join_rows(std::exchange(rows, {})), weights);
}

// Each rank sends its tokens to the ranks with their experts, and gets the results back in the same order.
Var Experts::run_across(const Communicator& ranks, const Var& tokens, const Tensor& choices,
                        const Var& weights) {
  const int64_t each = options_.count / ranks.size();
  const Grouping by_expert(choices, options_.count, 1, tokens.value().device());
  const Tensor asked = Tensor::empty({ranks.size(), each}, DType::int32), given = kernels::empty_like(asked);
  std::ranges::transform(by_expert.sizes(), asked.data<int32_t>(),
                         [](int64_t rows) { return static_cast<int32_t>(rows); });
  std::vector<Transfer> sends, receives;
  for (int peer = 0; peer < ranks.size(); ++peer) {
    sends.push_back({peer, asked.slice(peer, 1)});
    receives.push_back({peer, given.slice(peer, 1)});
  }
  ranks.hosts().exchange(sends, receives);

  std::vector<int64_t> sent(ranks.size()), received(ranks.size());
  std::vector<int32_t> own_choices;
  for (int64_t place = 0; place < options_.count; ++place) {
    sent[place / each] += asked.data<int32_t>()[place];
    received[place / each] += given.data<int32_t>()[place];
    own_choices.insert(own_choices.end(), given.data<int32_t>()[place], static_cast<int32_t>(place % each));
  }
  const Var results =
      run_here(trade_rows(by_expert.spread(tokens), ranks, sent, received),
               Tensor::from_ints({std::ssize(own_choices), 1}, own_choices), {}, each * ranks.rank(), each);
  return by_expert.collect(trade_rows(results, ranks, received, sent), weights);
}

}  // namespace mantissa
