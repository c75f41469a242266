#include "inference/generate.h"

#include <algorithm>

#include "core/check.h"
#include "inference/engine.h"
#include "nn/paged_cache.h"

namespace mantissa {

void check_generation(const TransformerConfig& config, std::span<const int32_t> prompt,
                      const GenerateOptions& options) {
  options.sampling.validate();
  cache_format_named(options.kv_cache);
  require(options.tokens >= 0, "`tokens` must be 0 or more, not {}", options.tokens);
  require(!prompt.empty(), "the prompt is empty; generation needs a token to start from");
  require(std::ssize(prompt) <= config.context,
          "the prompt has {} tokens, but the model's context holds {}; shorten it", prompt.size(),
          config.context);
  for (const int32_t token : prompt)
    require(token >= 0 && token < config.vocab,
            "the prompt's token {} is outside the model's vocabulary of {}", token, config.vocab);
}

std::vector<int32_t> generate(LanguageModel& model, std::span<const int32_t> prompt,
                              const GenerateOptions& options) {
  check_generation(model.config(), prompt, options);
  const int64_t context = model.config().context;
  InferenceEngine engine(
      model, {.precision = options.precision,
              .kv_cache = options.kv_cache,
              .cache_tokens = std::min(context, std::ssize(prompt) + std::min(options.tokens, context)),
              .max_running = 1,
              .seed = options.sampling.seed});
  std::vector<int32_t> text;
  std::string error;
  InferenceRequest request{.prompt = {prompt.begin(), prompt.end()},
                           .tokens = options.tokens,
                           .sampling = options.sampling,
                           .slides = true};
  request.on_token = [&](const ScoredToken& token) {
    if (std::ranges::count(options.end_tokens, token.id) > 0) return false;
    text.push_back(token.id);
    if (options.on_token) options.on_token(token.id);
    return true;
  };
  request.on_finish = [&](const InferenceResult& completion) { error = completion.error; };
  engine.submit(std::move(request));
  engine.run();
  if (!error.empty()) throw Error(error);
  return text;
}

}  // namespace mantissa
