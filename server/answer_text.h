#pragma once

#include <span>
#include <string>

namespace mantissa::server {

// An answer's text as it grows. It ends before the first stop string, and no part of one is ever given out.
class AnswerText {
 public:
  explicit AnswerText(std::span<const std::string> stops) : stops_(stops) {}

  // Returns false if the text has now met a stop string.
  bool append(std::string_view piece);
  // What has not been taken yet. Until the text `is_complete`, it holds back what could still become a stop
  // string or a whole character.
  std::string take(bool is_complete);

 private:
  std::span<const std::string> stops_;
  std::string held_;
};

}  // namespace mantissa::server
