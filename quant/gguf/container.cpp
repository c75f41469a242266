#include "quant/gguf/container.h"

#include "core/check.h"
#include "core/files.h"
#include "core/host_device.h"

namespace mantissa::gguf {
namespace {

constexpr uint32_t kVersion = 3;
constexpr int64_t kAlignment = 32;
constexpr uint32_t kUint32 = 4, kInt32 = 5, kFloat32 = 6, kBool = 7, kString = 8, kArray = 9;

template <class Number>
void put(std::string& bytes, Number number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void put_text(std::string& bytes, std::string_view text) {
  put<uint64_t>(bytes, text.size());
  bytes += text;
}

}  // namespace

void Metadata::start(std::string_view key, uint32_t type) {
  ++count_;
  put_text(bytes_, key);
  put(bytes_, type);
}

void Metadata::add(std::string_view key, int64_t value) {
  start(key, kUint32);
  put(bytes_, static_cast<uint32_t>(value));
}

void Metadata::add(std::string_view key, float value) {
  start(key, kFloat32);
  put(bytes_, value);
}

void Metadata::add_flag(std::string_view key, bool value) {
  start(key, kBool);
  put(bytes_, value);
}

void Metadata::add(std::string_view key, std::string_view text) {
  start(key, kString);
  put_text(bytes_, text);
}

void Metadata::add(std::string_view key, const std::vector<std::string>& texts) {
  start(key, kArray);
  put(bytes_, kString);
  put<uint64_t>(bytes_, texts.size());
  for (const std::string& text : texts) put_text(bytes_, text);
}

void Metadata::add(std::string_view key, const std::vector<int32_t>& numbers) {
  start(key, kArray);
  put(bytes_, kInt32);
  put<uint64_t>(bytes_, numbers.size());
  for (const int32_t number : numbers) put(bytes_, number);
}

void Metadata::add(std::string_view key, const std::vector<float>& numbers) {
  start(key, kArray);
  put(bytes_, kFloat32);
  put<uint64_t>(bytes_, numbers.size());
  for (const float number : numbers) put(bytes_, number);
}

int64_t write_container(const std::filesystem::path& path, const Metadata& metadata,
                        const std::vector<TensorEntry>& tensors) {
  std::string header = "GGUF";
  put(header, kVersion);
  put<uint64_t>(header, tensors.size());
  put(header, metadata.count());
  header += metadata.bytes();
  int64_t offset = 0;
  for (const TensorEntry& tensor : tensors) {
    put_text(header, tensor.name);
    put<uint32_t>(header, tensor.shape.rank());
    for (int axis = tensor.shape.rank() - 1; axis >= 0; --axis) put(header, tensor.shape[axis]);
    put(header, describe(tensor.type).id);
    put(header, offset);
    offset += round_up(tensor.bytes(), kAlignment);
  }

  AtomicFile file(path);
  const auto append_aligned = [&](std::string_view bytes) {
    file.append(bytes);
    file.append(std::string(round_up(std::ssize(bytes), kAlignment) - bytes.size(), '\0'));
  };
  append_aligned(header);
  for (const TensorEntry& tensor : tensors) append_aligned(tensor.content());
  file.commit();
  return round_up(std::ssize(header), kAlignment) + offset;
}

}  // namespace mantissa::gguf
