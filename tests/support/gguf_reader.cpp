#include "tests/support/gguf_reader.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "tests/support/reference_formats.h"

namespace mantissa::test {
namespace {

using Bytes = const uint8_t*;

double half(Bytes at) {
  return (at[1] >= 128 ? -1 : 1) * ReferenceElement::named("fp16").values().at(at[0] + at[1] % 128 * 256);
}

int nibble(Bytes codes, int i) { return i < 16 ? codes[i] % 16 : codes[i - 16] / 16; }

int fifth_bit(Bytes high, int i) { return 16 * (high[i / 8] >> i % 8 & 1); }

double q3_k(Bytes b, int i) {
  const int part = i / 16, scale = (b[96 + part % 8] >> 4 * (part / 8) & 15) +
                                   16 * (b[104 + part % 4] >> 2 * (part / 4) & 3);
  const int low = b[32 + i / 128 * 32 + i % 32] >> 2 * (i % 128 / 32) & 3;
  return half(b + 108) * (scale - 32) * (low - ((b[i % 32] >> i / 32 & 1) != 0 ? 0 : 4));
}

double k_with_minima(Bytes b, Bytes codes, int high, int i) {
  const int part = i / 32;
  Bytes s = b + 4;
  const int scale = part < 4 ? s[part] % 64 : s[part + 4] % 16 + s[part - 4] / 64 * 16;
  const int minimum = part < 4 ? s[part + 4] % 64 : s[part + 4] / 16 + s[part] / 64 * 16;
  return half(b) * scale * ((codes[i / 64 * 32 + i % 32] >> 4 * (part % 2) & 15) + 16 * high) -
         half(b + 2) * minimum;
}

double q6_k(Bytes b, int i) {
  const int low = b[i / 128 * 64 + i % 64] >> 4 * (i % 128 / 64) & 15,
            high = b[128 + i / 128 * 32 + i % 32] >> 2 * (i % 128 / 32) & 3;
  return half(b + 208) * static_cast<int8_t>(b[192 + i / 16]) * (low + 16 * high - 32);
}

struct Layout {
  int values, bytes;
  double (*value)(Bytes block, int index);
};

const Layout& layout_of(uint32_t type) {
  static constexpr std::array kNonLinear{-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};
  static constexpr std::array kDoubledFp4{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  static const std::map<uint32_t, Layout> kLayouts{
      {0,
       {1, 4,
        [](Bytes b, int) -> double {
          return std::bit_cast<float>(std::array{b[0], b[1], b[2], b[3]});
        }}},
      {1, {1, 2, [](Bytes b, int) { return half(b); }}},
      {30,
       {1, 2,
        [](Bytes b, int) -> double {
          return std::bit_cast<float>(std::array<uint8_t, 4>{0, 0, b[0], b[1]});
        }}},
      {2, {32, 18, [](Bytes b, int i) { return half(b) * (nibble(b + 2, i) - 8); }}},
      {3, {32, 20, [](Bytes b, int i) { return half(b) * nibble(b + 4, i) + half(b + 2); }}},
      {6, {32, 22, [](Bytes b, int i) { return half(b) * (nibble(b + 6, i) + fifth_bit(b + 2, i) - 16); }}},
      {7,
       {32, 24,
        [](Bytes b, int i) { return half(b) * (nibble(b + 8, i) + fifth_bit(b + 4, i)) + half(b + 2); }}},
      {8, {32, 34, [](Bytes b, int i) { return half(b) * static_cast<int8_t>(b[2 + i]); }}},
      {11, {256, 110, q3_k}},
      {12, {256, 144, [](Bytes b, int i) { return k_with_minima(b, b + 16, 0, i); }}},
      {13,
       {256, 176, [](Bytes b, int i) { return k_with_minima(b, b + 48, b[16 + i % 32] >> i / 32 & 1, i); }}},
      {14, {256, 210, q6_k}},
      {20, {32, 18, [](Bytes b, int i) { return half(b) * kNonLinear[nibble(b + 2, i)]; }}},
      {39, {32, 17, [](Bytes b, int i) { return std::ldexp(kDoubledFp4[nibble(b + 1, i)], b[0] - 128); }}}};
  return kLayouts.at(type);
}

struct Cursor {
  template <class Number>
  Number take() {
    Number number{};
    std::memcpy(&number, text(sizeof number).data(), sizeof number);
    return number;
  }

  std::string text(size_t length) { return bytes.substr(std::exchange(at, at + length), length); }

  Json value(uint32_t type) {
    if (type == 4 || type == 5) return take<int32_t>();
    if (type == 6) return take<float>();
    if (type == 7) return take<bool>();
    if (type == 8) return text(take<uint64_t>());
    Json list = Json::array();
    const auto inner = take<uint32_t>();
    for (auto left = take<uint64_t>(); left > 0; --left) list.push_back(value(inner));
    return list;
  }

  std::string bytes;
  size_t at = 0;
};

}  // namespace

GgufFile::GgufFile(const std::filesystem::path& path) {
  Cursor file{read_text(path)};
  EXPECT_EQ(file.text(8), std::string("GGUF\3\0\0\0", 8));
  const auto count = file.take<uint64_t>();
  for (auto left = file.take<uint64_t>(); left > 0; --left) {
    const std::string key = file.value(8);
    keys[key] = file.value(file.take<uint32_t>());
  }
  std::map<std::string, uint64_t> offsets;
  while (offsets.size() < count) {
    const std::string name = file.value(8);
    uint64_t elements = 1;
    for (auto axes = file.take<uint32_t>(); axes > 0; --axes) elements *= file.take<uint64_t>();
    tensors[name] = {file.take<uint32_t>(), Doubles(elements)};
    offsets[name] = file.take<uint64_t>();
  }
  for (auto& [name, tensor] : tensors) {
    const Layout& layout = layout_of(tensor.type);
    const auto* first = reinterpret_cast<Bytes>(&file.bytes.at((file.at + 31) / 32 * 32 + offsets[name]));
    for (size_t i = 0; i < tensor.values.size(); ++i)
      tensor.values[i] =
          layout.value(first + i / layout.values * layout.bytes, static_cast<int>(i % layout.values));
  }
}

}  // namespace mantissa::test
