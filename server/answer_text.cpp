#include "server/answer_text.h"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace mantissa::server {
namespace {

// The length of the text without a character at its end that lacks some bytes.
size_t whole_characters(std::string_view text) {
  for (size_t back = 1; back <= std::min<size_t>(3, text.size()); ++back) {
    const auto leading_ones =
        static_cast<size_t>(std::countl_one(static_cast<uint8_t>(text[text.size() - back])));
    if (leading_ones != 1) return text.size() - (leading_ones > back ? back : 0);
  }
  return text.size();
}

}  // namespace

bool AnswerText::append(std::string_view piece) {
  const size_t earlier = held_.size();
  held_ += piece;
  size_t end = std::string::npos;
  for (const std::string& stop : stops_)
    end = std::min(end, held_.find(stop, earlier - std::min(earlier, stop.size() - 1)));
  if (end != std::string::npos) held_.resize(end);
  return end == std::string::npos;
}

std::string AnswerText::take(bool is_complete) {
  size_t length = held_.size();
  if (!is_complete) {
    for (const std::string& stop : stops_) {
      size_t start = held_.size() - std::min(held_.size(), stop.size() - 1);
      while (!stop.starts_with(std::string_view(held_).substr(start))) ++start;
      length = std::min(length, start);
    }
    length = whole_characters(std::string_view(held_).substr(0, length));
  }
  std::string taken = held_.substr(0, length);
  held_.erase(0, length);
  return taken;
}

}  // namespace mantissa::server
