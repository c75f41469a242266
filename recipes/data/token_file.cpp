#include "recipes/data/token_file.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "core/check.h"
#include "core/text.h"

namespace mantissa {
namespace {

static_assert(std::endian::native == std::endian::little, "token files and safetensors are little-endian");

constexpr int64_t kChunk = 1 << 20;

// Their bytes would train without complaint, and teach nothing.
constexpr std::array kContainers{".xz", ".bz2", ".zst", ".zip", ".7z", ".npy", ".npz", ".parquet", ".arrow"};

struct HeaderKind {
  int32_t magic, version;
  int64_t token_bytes;
};

// llm.c's header is 256 int32: a magic number, a version, the count of tokens, and zeros.
constexpr int64_t kHeaderBytes = 1024;
constexpr std::array<HeaderKind, 2> kHeaders{{{20240520, 1, 2}, {20240801, 7, 4}}};
constexpr int32_t kEvaluationMagic = 20240522;

bool starts_as_gzip(const File& file) {
  std::array<uint8_t, 3> start{};
  file.read(0, std::min(file.size(), std::ssize(start)), start.data());
  return start == std::array<uint8_t, 3>{0x1F, 0x8B, Z_DEFLATED};
}

// With `inflate`, because `gzread` takes a damaged later member for trailing garbage and drops it silently.
void unpack(const File& file, File& spool) {
  z_stream stream{};
  constexpr int kGzipWindow = MAX_WBITS + 16;
  require(inflateInit2(&stream, kGzipWindow) == Z_OK, "out of memory while unpacking {}", file.path());
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> cleanup(&stream, inflateEnd);
  std::vector<Bytef> packed(kChunk);
  std::string text(kChunk, '\0');
  int status = Z_OK;
  for (int64_t offset = 0, size = file.size(); offset < size; offset += kChunk) {
    stream.next_in = packed.data();
    stream.avail_in = std::min(kChunk, size - offset);
    file.read(offset, stream.avail_in, packed.data());
    while (stream.avail_in > 0) {
      if (status == Z_STREAM_END && *stream.next_in == 0) {  // padding after a member
        ++stream.next_in;
        --stream.avail_in;
        continue;
      }
      if (status == Z_STREAM_END) inflateReset(&stream);
      stream.next_out = reinterpret_cast<Bytef*>(text.data());
      stream.avail_out = kChunk;
      status = inflate(&stream, Z_NO_FLUSH);
      require(status == Z_OK || status == Z_STREAM_END, "{} is a damaged gzip file: {}", file.path(),
              stream.msg != nullptr ? stream.msg : zError(status));
      spool.append(std::string_view(text).substr(0, kChunk - stream.avail_out));
    }
  }
  require(status == Z_STREAM_END, "{} is a truncated gzip file", file.path());
}

template <class Stored>
uint32_t widen(const std::vector<std::byte>& bytes, std::span<int32_t> tokens) {
  const auto* stored = reinterpret_cast<const Stored*>(bytes.data());
  Stored largest = 0;
  for (size_t i = 0; i < tokens.size(); ++i) {
    tokens[i] = static_cast<int32_t>(stored[i]);
    largest = std::max(largest, stored[i]);
  }
  return largest;
}

}  // namespace

bool is_token_file(const std::filesystem::path& path) {
  const std::string name = lower_case(path.filename().native());
  return name.ends_with(".bin") || name.ends_with(".bin.gz");
}

TokenFile::TokenFile(std::filesystem::path path, int64_t vocab, std::shared_ptr<File>& spool)
    : path_(std::move(path)), vocab_(vocab) {
  const File file(path_, File::Mode::read);
  const std::string extension = lower_case(path_.extension().native());
  require(std::ranges::find(kContainers, extension) == kContainers.end(),
          "{} is neither text, gzip nor a .bin token file; unpack or convert it first", path_);
  int64_t bytes = file.size();
  // Bare ids may begin like gzip, so for a token file the name decides.
  if (starts_as_gzip(file) && extension != ".bin") {
    if (!spool) spool = std::make_shared<File>(std::filesystem::temp_directory_path(), File::Mode::scratch);
    spool_ = spool;
    start_ = spool->size();
    unpack(file, *spool);
    bytes = spool->size() - start_;
  }
  size_ = bytes;
  if (is_token_file(path_)) read_layout(bytes);
  require(size_ > 0, "{} is empty", path_);
}

void TokenFile::read_layout(int64_t bytes) {
  std::array<int32_t, 3> header{};
  read_bytes(0, std::min<int64_t>(bytes, sizeof header), header.data());
  const auto [magic, version, count] = header;
  require(magic != kEvaluationMagic, "{} is one of llm.c's multiple-choice files, not a token file", path_);
  const auto* kind = std::ranges::find(kHeaders, magic, &HeaderKind::magic);
  if (kind == kHeaders.end()) {
    require(bytes % 2 == 0,
            "{} is truncated or no token file: it has no llm.c header, and {} bytes do not make 16-bit ids",
            path_, bytes);
    token_bytes_ = 2;
    size_ = bytes / 2;
    return;
  }
  require(version == kind->version, "{} is version {} of llm.c's token file; only version {} is known", path_,
          version, kind->version);
  token_bytes_ = kind->token_bytes;
  size_ = static_cast<uint32_t>(count);
  start_ += kHeaderBytes;
  const int64_t expected = kHeaderBytes + size_ * token_bytes_;
  require(bytes == expected, "{} is {}: its header announces {} tokens, which take {} bytes, but it has {}",
          path_, bytes < expected ? "truncated" : "too long", size_, expected, bytes);
}

void TokenFile::read_bytes(int64_t offset, int64_t bytes, void* destination) const {
  if (spool_) return spool_->read(start_ + offset, bytes, destination);
  File(path_, File::Mode::read).read(start_ + offset, bytes, destination);
}

void TokenFile::read(int64_t first, std::span<int32_t> tokens) const {
  std::vector<std::byte> bytes(tokens.size() * token_bytes_);
  read_bytes(first * token_bytes_, std::ssize(bytes), bytes.data());
  const auto convert = token_bytes_ == 1   ? widen<uint8_t>
                       : token_bytes_ == 2 ? widen<uint16_t>
                                           : widen<uint32_t>;
  if (convert(bytes, tokens) < vocab_) return;
  const auto stray = std::ranges::find_if(tokens, [&](uint32_t id) { return id >= vocab_; });
  fail("{}: token {} at index {} is outside the vocabulary of {}; {}", path_, static_cast<uint32_t>(*stray),
       first + (stray - tokens.begin()), vocab_,
       token_bytes_ == 1 ? "text is read as bytes, which needs --vocab 256"
                         : "was it made with another tokenizer? A new model takes --vocab");
}

void TokenFile::check_first(int64_t count) const {
  if (vocab_ >= int64_t{1} << (8 * token_bytes_)) return;
  count = std::min(count, size_);
  std::vector<int32_t> tokens;
  for (int64_t first = 0; first < count; first += std::ssize(tokens)) {
    tokens.resize(std::min(kChunk / 16, count - first));
    read(first, tokens);
  }
}

}  // namespace mantissa
