#pragma once

#include "chat/chat_template.h"

namespace mantissa::cli {

// The messages so far, and the prompt that they make.
class Conversation {
 public:
  Conversation(const TextFormat& text, const std::optional<std::string>& system)
      : tokenizer_(text.tokenizer), template_(text) {
    if (system) chat_.add("system", *system);
    lasting_ = std::ssize(chat_.messages);
  }

  const std::vector<int32_t>& end_tokens() const { return template_.end_tokens(); }
  // The prompt for the question. It leaves out the oldest turns if it would have more than `room` tokens.
  std::vector<int32_t> ask(const std::string& question, int64_t room) {
    asked_ = chat_;
    asked_.add("user", question);
    for (jinja::List& messages = asked_.messages;;
         messages.erase(messages.begin() + lasting_, messages.begin() + lasting_ + 2)) {
      std::vector<int32_t> prompt = tokenizer_.encode(template_.prompt(asked_));
      if (std::ssize(prompt) <= room || std::ssize(messages) == lasting_ + 1) return prompt;
    }
  }

  // Only now does the question become part of the conversation. Returns whether older turns were forgotten.
  bool answer(const std::string& text) {
    const bool forgets = asked_.messages.size() <= chat_.messages.size();
    chat_ = asked_;
    chat_.add("assistant", text);
    return forgets;
  }

 private:
  Tokenizer tokenizer_;
  ChatTemplate template_;
  Chat chat_, asked_;
  int64_t lasting_;
};

}  // namespace mantissa::cli
