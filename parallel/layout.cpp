#include "parallel/layout.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "core/function_ref.h"
#include "core/named_table.h"

namespace mantissa {
namespace {

struct Stage {
  std::string_view name;
  Shard shard;
};

constexpr auto kStages = std::to_array<Stage>({{"none", Shard::none},
                                               {"optimizer", Shard::optimizer},
                                               {"gradients", Shard::gradients},
                                               {"full", Shard::full}});

std::string divisors_of(
    int64_t number, FunctionRef<bool(int64_t)> works = [](int64_t /*size*/) { return true; }) {
  std::vector<int64_t> divisors;
  for (int64_t divisor = 1; divisor <= number; ++divisor) {
    if (number % divisor == 0 && works(divisor)) divisors.push_back(divisor);
  }
  return fmt::format("{}", fmt::join(divisors, ", "));
}

bool divides(int64_t size, int64_t number) { return size >= 1 && number % size == 0; }

void validate_pipeline(const Layout& layout, int64_t ranks, int64_t layers) {
  const int64_t size = layout.pipeline_parallel;
  require(size == 1 || layers > 0,
          "`pipeline_parallel` {} needs a model that lists its layers; derive it from Pipelined", size);
  const auto fits = [&](int64_t stages) { return stages == 1 || stages <= layers; };
  if (!divides(size, ranks) || !fits(size)) {
    fail(
        "`pipeline_parallel` {} must divide the {} that `tensor_parallel` leaves, and be at most the {} (see "
        "`layers`); the sizes that would work are {}",
        size, counted(ranks, "rank"), counted(layers, "layer"), divisors_of(ranks, fits));
  }
  require(layout.virtual_stages >= 1, "`virtual_stages` must be at least 1, not {}", layout.virtual_stages);
  require(size == 1 || layout.virtual_stages <= layers / size,
          "`virtual_stages` {} on each of {} ranks is more than the {} allow; the sizes that would work are "
          "1 to {}",
          layout.virtual_stages, size, counted(layers, "layer"), layers / size);
}

void validate_context(const Layout& layout, int64_t ranks, const Layout::Model& model) {
  const int64_t size = layout.context_parallel;
  require(model.query_heads > 0 || (size == 1 && !layout.splits_stream()),
          "`context_parallel` and `sequence_parallel` split the tokens of a LanguageModel, and this model is "
          "none");
  const int64_t queries = model.query_heads / layout.tensor_parallel,
                keys = model.key_heads / layout.tensor_parallel;
  const auto fits = [&](int64_t parts) {
    return queries % parts == 0 && (keys % parts == 0 || parts % keys == 0);
  };
  if (divides(size, ranks) && fits(size)) return;
  fail(
      "`context_parallel` {} must divide the {} that `tensor_parallel` and `pipeline_parallel` leave and a "
      "rank's {}, and "
      "divide or be a multiple of its {}; the sizes that would work are {}",
      size, counted(ranks, "rank"), counted(queries, "query head"), counted(keys, "key head"),
      divisors_of(ranks, fits));
}

}  // namespace

Shard shard_named(std::string_view name) { return row_named(kStages, name, "`shard` stage").shard; }

std::string_view name_of(Shard shard) { return kStages.at(static_cast<size_t>(shard)).name; }

void Layout::validate_for(int64_t ranks, const Model& model) const {
  require(gradient_wire == DType::fp32 || gradient_wire == DType::bf16,
          "`gradient_wire` takes fp32 or bf16, not {}", gradient_wire);
  const int64_t heads = model.key_heads;
  if (const int64_t most = std::gcd(ranks, heads); tensor_parallel < 1 || most % tensor_parallel != 0) {
    fail("`tensor_parallel` {} must divide the {}{}; the sizes that would work are {}", tensor_parallel,
         counted(ranks, "rank"),
         heads > 0 ? message(" and the {} of keys (see `heads` and `kv_heads`)", counted(heads, "head")) : "",
         divisors_of(most));
  }
  validate_pipeline(*this, ranks / tensor_parallel, model.layers);
  const int64_t rest = gradient_ranks(ranks);
  validate_context(*this, rest, model);
  require(expert_parallel == 1 || model.experts > 0,
          "`expert_parallel` {} finds no experts to share; see `experts`", expert_parallel);
  if (const int64_t most = std::gcd(rest, model.experts); !divides(expert_parallel, most)) {
    fail(
        "`expert_parallel` {} must divide the {} and the {} that `tensor_parallel` and `pipeline_parallel` "
        "leave; the sizes that would work are {}",
        expert_parallel, counted(model.experts, "expert"), counted(rest, "rank"), divisors_of(most));
  }
  if (shard_group < 0 || rest % slices(ranks) != 0) {
    fail(
        "`shard_group` {} must divide {}, the ranks over `tensor_parallel`{}; the sizes that would work are "
        "{}",
        shard_group, rest, pipeline_parallel > 1 ? with_settings(" and `pipeline_parallel`") : "",
        divisors_of(rest));
  }
}

int64_t Layout::expert_slices(int64_t ranks) const {
  return std::gcd(slices(ranks), gradient_ranks(ranks) / expert_parallel);
}

int64_t Layout::micro_batch_for(int64_t share, int64_t asked) const {
  // With this many micro-batches for each of its ranks, a pipeline idles for less than a fifth of the step.
  constexpr int64_t kPerRank = 4;
  if (asked > 0) return std::min(asked, share);
  return pipeline_parallel > 1 ? (share - 1) / (kPerRank * pipeline_parallel) + 1 : share;
}

std::string describe(const Layout& layout, int64_t ranks) {
  constexpr std::array kSharded{"", "masters and moments", "masters, moments and gradients", "everything"};
  const int64_t slices = layout.slices(ranks);
  const int64_t copies = layout.gradient_ranks(ranks) / slices;
  std::string words = fmt::format("{} cop{} of the model", copies, copies == 1 ? "y" : "ies");
  if (slices > 1)
    words +=
        fmt::format("; {} sharded over {} ranks", kSharded.at(static_cast<size_t>(layout.shard)), slices);
  if (layout.tensor_parallel > 1)
    words += fmt::format("; each layer split over {} ranks", layout.tensor_parallel);
  if (layout.splits_stream()) words += ", with the tokens and the vocabulary";
  if (layout.pipeline_parallel > 1)
    words += fmt::format("; a pipeline of {} stages on {} ranks", layout.stages(), layout.pipeline_parallel);
  if (layout.context_parallel > 1)
    words += fmt::format("; each sequence split over {} ranks", layout.context_parallel);
  if (layout.expert_parallel > 1)
    words += fmt::format("; the experts split over {} ranks", layout.expert_parallel);
  if (layout.recompute) words += "; activations recomputed";
  if (layout.gradient_wire != DType::fp32)
    words += fmt::format("; gradients sent in {}", layout.gradient_wire);
  return words;
}

}  // namespace mantissa
