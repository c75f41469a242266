#pragma once

#include "server/answer_text.h"
#include "server/call.h"
#include "server/http.h"

namespace mantissa::server {

// Turns a call into the engine's requests, and their tokens into OpenAI's response or stream.
class Reply : public std::enable_shared_from_this<Reply> {
 public:
  Reply(Call call, const ServedModel& model, std::shared_ptr<Responder> responder);

  // One for each choice. Their callbacks keep the reply alive.
  std::vector<InferenceRequest> requests();
  // Ends the reply with an error, unless it has ended.
  void fail(const std::string& message);

 private:
  struct Choice {
    const Call::Prompt& prompt;
    AnswerText text;
    Json logprobs{};  // those not sent yet
    int64_t tokens = 0, characters = 0;
    bool has_sent = false;
    Json finish_reason{};
  };

  void begin(Choice& choice) const;
  void add_logprob(Choice& choice, const ScoredToken& token, const std::string& piece, bool is_scored) const;
  void on_prompt_token(Choice& choice, const ScoredToken& token, bool is_scored) const;
  bool on_token(size_t index, const ScoredToken& token);
  void on_finish(size_t index, const InferenceResult& completion);
  // Takes what a choice has not sent yet. It is null if that is nothing.
  Json take(size_t index);
  Json envelope(Json choices) const;

  Call call_;
  const ServedModel& model_;
  std::shared_ptr<Responder> responder_;
  std::string id_;
  int64_t created_;
  std::vector<Choice> choices_;
  size_t finished_ = 0;
  int64_t prompt_tokens_ = 0, cached_tokens_ = 0, completion_tokens_ = 0;
  bool is_streaming_ = false, has_ended_ = false;
};

}  // namespace mantissa::server
