#pragma once

// Generates for many requests at once, with continuous batching, a paged KV cache, shared prefixes and
// speculative decoding. On the CPU, a request's tokens and log-probabilities have the same bits whatever else
// is running, and whichever of those features it meets.

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "inference/sampling.h"
#include "models/language_model.h"
#include "precision/precision.h"

namespace mantissa {

// Log-probabilities are the model's own, before temperature, top-k and top-p.
struct ScoredToken {
  int32_t id = 0;
  float logprob = 0;
  std::vector<std::pair<int32_t, float>> likeliest{};  // in descending order

  bool operator==(const ScoredToken&) const = default;
};

enum class FinishReason : uint8_t { end_token, stopped, length, cancelled, error };

struct InferenceResult {
  FinishReason finish = FinishReason::length;
  std::string error{};
  int64_t tokens = 0;         // generated, including any end token
  int64_t cached_tokens = 0;  // of the prompt, which did not have to be computed
  int64_t passes = 0;         // of the model that gave a token
};

// The callbacks are optional. They run inside `step`, and may submit and cancel requests.
struct InferenceRequest {
  std::vector<int32_t> prompt{};
  int64_t tokens = 128;  // the most to generate
  Sampling sampling{};
  std::vector<int32_t> end_tokens{};
  // If set, each token has its log-probability, and this many of the likeliest.
  std::optional<int64_t> logprobs{};
  // A full context ends the request, unless it `slides` and goes on from the newer half.
  bool slides = false;

  // With `logprobs`, receives each token of the prompt but the first. Those cannot come from the prefix
  // cache.
  std::function<void(const ScoredToken&)> on_prompt_token{};
  // Receives each new token, and also an end token. Returning false stops the request.
  std::function<bool(const ScoredToken&)> on_token{};
  std::function<void(const InferenceResult&)> on_finish{};
};

// Where drafts come from. At most one of the first three may be set.
struct Speculation {
  static constexpr int64_t kMostTokens = 63;

  bool lookup = false;             // in the request's own text
  LanguageModel* model = nullptr;  // a cheaper one with the same vocabulary, on the same device
  std::filesystem::path head{};    // a folder with a Medusa, EAGLE or EAGLE-3 head
  int64_t tokens = 7;              // the most that a pass verifies for a request
};

struct InferenceOptions {
  Precision precision{"fp32"};
  std::string kv_cache = "auto";
  int64_t cache_tokens = 16384;  // the pool's size
  int64_t max_running = 64;
  int64_t pass_tokens = 512;  // the most in one pass; a longer prompt takes several
  bool shares_prefixes = true;
  bool cuda_graph = true;
  Speculation speculation{};
  uint64_t seed = 1;  // for a precision that rounds weights stochastically

  void validate() const;
};

struct InferenceStats {
  int64_t running = 0, waiting = 0;
  // A block is used by a request, or cached for a later one, or free.
  int64_t blocks = 0, free_blocks = 0, cached_blocks = 0;
  // The rest are totals.
  int64_t passes = 0, replayed_passes = 0;
  int64_t prompt_tokens = 0, cached_tokens = 0, generated_tokens = 0;
  int64_t drafted_tokens = 0, accepted_tokens = 0;
  int64_t preemptions = 0, finished = 0;
};

// One thread at a time may use an engine. After `step` has thrown, it can only be destroyed.
class InferenceEngine : NonCopyable {
 public:
  static constexpr int64_t kMostLogprobs = 20;

  // The model must outlive the engine, have its values, and be neither sharded nor split.
  explicit InferenceEngine(LanguageModel& model, const InferenceOptions& options = {});
  ~InferenceEngine();

  // Throws if the request is invalid, or could never fit the pool. Any thread may call this at any time.
  void check(const InferenceRequest& request) const;
  // Checks and queues the request, and returns its number.
  int64_t submit(InferenceRequest request);
  // The request finishes in the next step. One that has finished already is ignored.
  void cancel(int64_t request);

  // Runs one pass, and returns whether any request is left.
  bool step();
  // Steps until no request is left.
  void run();

  InferenceStats stats() const;

 private:
  class Core;

  std::unique_ptr<Core> core_;
};

}  // namespace mantissa
