#include "server/reply.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <random>

#include "tokenizer/unicode.h"

namespace mantissa::server {
namespace {

std::string event(const Json& data) { return "data: " + to_text(data) + "\n\n"; }

constexpr const char* kDone = "data: [DONE]\n\n";

int64_t characters_in(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

// Parts of characters would all print as U+FFFD, so they are spelt as OpenAI spells them.
std::string printed(const std::string& piece) {
  bool is_text = true;
  for_each_stretch(piece, [&](std::string_view /*stretch*/, bool valid) { is_text &= valid; });
  return is_text ? piece
                 : fmt::format("bytes:\\x{:02x}",
                               fmt::join(std::vector<uint8_t>(piece.begin(), piece.end()), "\\x"));
}

Json chat_logprob(const std::string& piece, float logprob) {
  return {{"token", printed(piece)},
          {"logprob", widened_as_decimal(logprob)},
          {"bytes", std::vector<uint8_t>(piece.begin(), piece.end())}};
}

}  // namespace

Reply::Reply(Call call, const ServedModel& model, std::shared_ptr<Responder> responder)
    : call_(std::move(call)), model_(model), responder_(std::move(responder)), created_(std::time(nullptr)) {
  std::random_device entropy;
  id_ = fmt::format("{}-{:08x}{:08x}{:08x}", call_.is_chat ? "chatcmpl" : "cmpl", entropy(), entropy(),
                    entropy());
  for (const Call::Prompt& prompt : call_.prompts) {
    prompt_tokens_ += std::ssize(prompt.tokens);
    for (int64_t copy = 0; copy < call_.n; ++copy)
      begin(choices_.emplace_back(Choice{prompt, AnswerText(call_.stops)}));
  }
}

void Reply::begin(Choice& choice) const {
  if (call_.echo && call_.usual.logprobs) on_prompt_token(choice, {choice.prompt.tokens[0]}, false);
}

std::vector<InferenceRequest> Reply::requests() {
  std::vector<InferenceRequest> all(choices_.size(), call_.usual);
  for (size_t index = 0; index < all.size(); ++index) {
    InferenceRequest& request = all[index];
    request.prompt = choices_[index].prompt.tokens;
    request.sampling.seed += index % call_.n;
    if (!call_.has_token_limit)
      request.tokens = std::max<int64_t>(model_.cache_tokens - std::ssize(request.prompt), 1);
    const std::shared_ptr<Reply> self = shared_from_this();
    if (call_.echo)
      request.on_prompt_token = [self, index](const ScoredToken& token) {
        self->on_prompt_token(self->choices_[index], token, true);
      };
    request.on_token = [self, index](const ScoredToken& token) { return self->on_token(index, token); };
    request.on_finish = [self, index](const InferenceResult& completion) {
      self->on_finish(index, completion);
    };
  }
  return all;
}

void Reply::add_logprob(Choice& choice, const ScoredToken& token, const std::string& piece,
                        bool is_scored) const {
  const auto piece_of = [&](int32_t id) {
    return id == token.id ? piece : model_.tokenizer.decode_continuation({&id, 1});
  };
  if (call_.is_chat) {
    Json& entry = choice.logprobs["content"].emplace_back(chat_logprob(piece, token.logprob));
    entry["top_logprobs"] = Json::array();
    for (const auto& [id, logprob] : token.likeliest)
      entry["top_logprobs"].push_back(chat_logprob(piece_of(id), logprob));
    return;
  }
  // Of tokens that print alike, the likeliest stays.
  Json top;
  for (const auto& [id, logprob] : token.likeliest)
    top.emplace(printed(piece_of(id)), widened_as_decimal(logprob));
  if (is_scored) top.emplace(printed(piece), widened_as_decimal(token.logprob));
  choice.logprobs["tokens"].push_back(printed(piece));
  choice.logprobs["token_logprobs"].push_back(is_scored ? Json(widened_as_decimal(token.logprob)) : Json());
  choice.logprobs["top_logprobs"].push_back(top);
  choice.logprobs["text_offset"].push_back(choice.characters);
}

// A start token is in the prompt's tokens, but not in its text.
void Reply::on_prompt_token(Choice& choice, const ScoredToken& token, bool is_scored) const {
  const std::span id(&token.id, 1);
  const std::string piece =
      choice.characters > 0 ? model_.tokenizer.decode_continuation(id) : model_.tokenizer.decode(id);
  add_logprob(choice, token, piece, is_scored);
  if (is_scored || choice.prompt.text.starts_with(piece)) choice.characters += characters_in(piece);
}

bool Reply::on_token(size_t index, const ScoredToken& token) {
  Choice& choice = choices_[index];
  const std::span id(&token.id, 1);
  // A text loses the space that its tokenizer puts first, but a continuation keeps it.
  const bool continues = choice.tokens > 0 || !choice.prompt.text.empty();
  const std::string piece =
      continues ? model_.tokenizer.decode_continuation(id) : model_.tokenizer.decode(id);
  const bool ends = std::ranges::count(call_.usual.end_tokens, token.id) > 0;
  if (choice.tokens++ == 0) choice.characters = characters_in(choice.prompt.text);
  // lm-evaluation-harness counts on an entry for a completion's end token.
  if (call_.usual.logprobs && !(ends && call_.is_chat)) add_logprob(choice, token, piece, true);
  choice.characters += characters_in(piece);
  if (ends || has_ended_ || !choice.text.append(piece)) return false;
  if (Json news = call_.stream ? take(index) : Json(); !news.is_null()) {
    is_streaming_ = true;
    responder_->stream(event(envelope(Json::array({std::move(news)}))), false);
  }
  return true;
}

Json Reply::take(size_t index) {
  Choice& choice = choices_[index];
  const bool is_complete = !choice.finish_reason.is_null();
  std::string text = choice.text.take(is_complete);
  if (text.empty() && !is_complete) return {};
  const bool is_first = !std::exchange(choice.has_sent, true);
  if (is_first && call_.echo) text.insert(0, choice.prompt.text);
  Json news{{"index", index},
            {"finish_reason", choice.finish_reason},
            {"logprobs", std::exchange(choice.logprobs, {})}};
  if (!call_.is_chat) {
    news["text"] = text;
    return news;
  }
  Json& message = news[call_.stream ? "delta" : "message"] = {{"content", text}};
  if (is_first) message["role"] = "assistant";
  return news;
}

Json Reply::envelope(Json choices) const {
  const char* kind =
      !call_.is_chat ? "text_completion" : (call_.stream ? "chat.completion.chunk" : "chat.completion");
  Json all{{"id", id_},
           {"object", kind},
           {"created", created_},
           {"model", model_.name},
           {"choices", std::move(choices)}};
  if (call_.stream && call_.include_usage) all["usage"] = nullptr;
  return all;
}

void Reply::on_finish(size_t index, const InferenceResult& completion) {
  if (completion.finish == FinishReason::error) fail(completion.error);
  has_ended_ |= completion.finish == FinishReason::cancelled;
  if (has_ended_) return;
  choices_[index].finish_reason = completion.finish == FinishReason::length ? "length" : "stop";
  completion_tokens_ += completion.tokens;
  if (index % call_.n == 0) cached_tokens_ += completion.cached_tokens;
  const bool is_last = ++finished_ == choices_.size();
  Json whole = envelope(Json::array());
  whole["usage"] = {{"prompt_tokens", prompt_tokens_},
                    {"completion_tokens", completion_tokens_},
                    {"total_tokens", prompt_tokens_ + completion_tokens_},
                    {"prompt_tokens_details", {{"cached_tokens", cached_tokens_}}}};
  if (call_.stream) {
    is_streaming_ = true;
    const std::string end = is_last ? (call_.include_usage ? event(whole) : "") + kDone : "";
    responder_->stream(event(envelope(Json::array({take(index)}))) + end, is_last);
  } else if (is_last) {
    for (size_t each = 0; each < choices_.size(); ++each) whole["choices"].push_back(take(each));
    responder_->respond({.body = to_text(whole)});
  }
  has_ended_ = is_last;
}

void Reply::fail(const std::string& message) {
  if (std::exchange(has_ended_, true)) return;
  const Json error = error_object(500, message);
  is_streaming_ ? responder_->stream(event(error) + kDone, true) : responder_->respond({500, to_text(error)});
}

}  // namespace mantissa::server
