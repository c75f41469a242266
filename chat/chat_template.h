#pragma once

#include <ctime>
#include <map>
#include <string>
#include <vector>

#include "chat/jinja/template.h"
#include "tokenizer/encoder.h"
#include "tokenizer/text_format.h"

namespace mantissa {

struct Chat {
  static constexpr size_t kMaxMessages = 4096;

  void add(std::string_view role, std::string_view content);

  jinja::List messages{};  // objects with a role, a content and whatever else a template reads
  jinja::Value tools = nullptr;
  size_t first_target = 0;  // the assistant's messages before this one belong to the prompt
};

struct MarkedTokens {
  std::vector<int32_t> ids;
  std::vector<uint8_t> is_target;
};

// Turns chats into a model's text and tokens, as `transformers`' `apply_chat_template` does.
class ChatTemplate {
 public:
  // Takes the folder's templates, or else the plain one.
  explicit ChatTemplate(const TextFormat& format);

  // The template for a model that has none.
  static std::string plain_source(const TextFormat& format);

  // The text after which the assistant's next answer follows.
  std::string prompt(const Chat& chat, const std::tm& now) const;
  // The same, at the present local time.
  std::string prompt(const Chat& chat) const;
  // The model's end tokens, and the token with which the template ends an answer.
  const std::vector<int32_t>& end_tokens() const { return end_tokens_; }

  // Whether the template's source has this role as a string literal.
  bool names_role(std::string_view role) const;

  // The whole chat, in which the assistant's answers are the targets unless `all_are_targets`. Some templates
  // rewrite what led to an answer once more messages follow. Such an answer gets a sample of its own, with
  // the prompt that the model would really see.
  std::vector<MarkedTokens> samples(const Chat& chat, bool all_are_targets, Encoder& encoder) const;

 private:
  std::string render(const Chat& chat, size_t messages, bool prompts, const std::tm& now) const;
  std::optional<int32_t> token_after_an_answer(bool is_last) const;
  size_t start_of_content(Chat chat, size_t message, const std::string& whole) const;
  void mark_answer(const Chat& chat, size_t answer, std::string_view text, size_t start, size_t limit,
                   Encoder& encoder, MarkedTokens& sample) const;

  Tokenizer tokenizer_;
  std::string default_source_;
  std::map<std::string, jinja::Template> templates_;
  jinja::Entries special_tokens_;
  std::vector<int32_t> end_tokens_;
  std::vector<int32_t> turn_ends_;  // those, and the token that ends an answer which is not the last
};

}  // namespace mantissa
