#pragma once

// Reads the bodies of OpenAI's /v1/completions and /v1/chat/completions.

#include "chat/chat_template.h"
#include "core/error.h"
#include "core/json.h"
#include "inference/engine.h"

namespace mantissa::server {

constexpr int64_t kMostChoices = 128, kMostStops = 16, kMostStopBytes = 1024, kMostReplyLogprobs = 1 << 20;

// A fault in a request, and the field that has it, if one does.
struct BadRequest : Error {
  BadRequest(const std::string& message, std::string field) : Error(message), param(std::move(field)) {}

  std::string param;
};

// OpenAI's error object.
Json error_object(int status, const std::string& message, const std::string& param = "");

struct ServedModel {
  std::string name;
  Tokenizer tokenizer;
  std::function<std::vector<int32_t>(const std::string&)> prompt_tokens;
  std::vector<int32_t> end_tokens;
  std::optional<ChatTemplate> chat_template;
  std::string no_text, no_chat;  // why the model cannot take these, if it cannot
  int64_t context, cache_tokens;
};

struct Call {
  struct Prompt {
    std::string text;
    std::vector<int32_t> tokens;
  };

  bool is_chat = false;
  std::vector<Prompt> prompts;
  int64_t n = 1;           // choices for each prompt
  InferenceRequest usual;  // all but the prompt and the callbacks
  bool has_token_limit = true;
  std::vector<std::string> stops;
  bool echo = false, stream = false, include_usage = false;
};

// Throws `BadRequest` or `Error`. A field that would change the answer is used or refused, never ignored.
Call read_call(const std::string& body, bool is_chat, const ServedModel& model);

}  // namespace mantissa::server
