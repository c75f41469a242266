#include "server/metrics.h"

#include <fmt/format.h>

namespace mantissa::server {

void Histogram::add(double seconds) {
  for (size_t bucket = 0; bucket < kBounds.size(); ++bucket)
    at_most[bucket] += seconds <= kBounds[bucket] ? 1 : 0;
  ++count;
  sum += seconds;
}

std::string Metrics::text() const {
  std::string all;
  const auto declare = [&](std::string_view name, const char* type, const char* help) {
    all += fmt::format("# HELP mantissa_{0} {2}\n# TYPE mantissa_{0} {1}\n", name, type, help);
  };
  const auto add = [&](std::string_view name, int64_t value, const char* help) {
    declare(name, name.ends_with("_total") ? "counter" : "gauge", help);
    all += fmt::format("mantissa_{} {}\n", name, value);
  };
  add("requests_running", engine.running, "Choices that are being computed.");
  add("requests_waiting", engine.waiting, "Choices that wait for blocks or for their turn.");
  add("requests_finished_total", engine.finished, "Choices that have ended in any way.");
  add("blocks", engine.blocks, "Blocks of the KV cache.");
  add("blocks_free", engine.free_blocks, "Blocks that hold nothing.");
  add("blocks_cached", engine.cached_blocks, "Blocks that are kept only for later prompts.");
  add("passes_total", engine.passes, "Forward passes of the model.");
  add("prompt_tokens_total", engine.prompt_tokens, "Tokens of the prompts that were started.");
  add("cached_tokens_total", engine.cached_tokens, "Prompt tokens that came from the prefix cache.");
  add("generated_tokens_total", engine.generated_tokens, "Tokens generated.");
  add("drafted_tokens_total", engine.drafted_tokens, "Draft tokens that were verified.");
  add("accepted_tokens_total", engine.accepted_tokens, "Draft tokens that were right.");
  add("preemptions_total", engine.preemptions, "Times that a choice gave up its blocks to older ones.");
  add("disconnects_total", disconnects, "Requests whose clients left.");
  declare("refusals_total", "counter", "Requests that were refused, by HTTP status.");
  for (const auto& [status, count] : refused)
    all += fmt::format("mantissa_refusals_total{{status=\"{}\"}} {}\n", status, count);

  const auto add_histogram = [&](const char* name, const Histogram& histogram, const char* help) {
    declare(name, "histogram", help);
    for (size_t bucket = 0; bucket < Histogram::kBounds.size(); ++bucket)
      all += fmt::format("mantissa_{}_bucket{{le=\"{}\"}} {}\n", name, Histogram::kBounds[bucket],
                         histogram.at_most[bucket]);
    all +=
        fmt::format("mantissa_{0}_bucket{{le=\"+Inf\"}} {1}\nmantissa_{0}_sum {2}\nmantissa_{0}_count {1}\n",
                    name, histogram.count, histogram.sum);
  };
  add_histogram("first_token_seconds", first_token_seconds, "From a request's arrival to its first token.");
  add_histogram("request_seconds", request_seconds, "From a request's arrival to its end.");
  return all;
}

}  // namespace mantissa::server
