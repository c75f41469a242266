#include "core/safetensors.h"
#include "tests/support/workspace.h"

namespace mantissa::test {
namespace {

class Files : public Workspace {
 protected:
  std::filesystem::path write_raw(const std::string& header, const std::string& data) const {
    std::string length(8, '\0');
    for (int byte = 0; byte < 2; ++byte) length[byte] = static_cast<char>(header.size() >> (8 * byte));
    return write("x.safetensors", length + header + data);
  }

  testing::AssertionResult refuses(const std::string& header, size_t data_bytes, Words words) const {
    words.emplace_back("x.safetensors");
    return fails_with(words, [&] { SafetensorsReader(write_raw(header, std::string(data_bytes, 'x'))); });
  }
};

TEST_F(Files, AnAbandonedWriteLeavesTheOldContentAndNoLitter) {
  write("file", "old");
  AtomicFile(at("file")).append("half of the new");
  EXPECT_EQ(read_text(at("file")), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(at("")), {}), 1);
  write_file(at("file"), "new");
  EXPECT_EQ(read_text(at("file")), "new");
}

TEST_F(Files, SafetensorsDataMayBeUnaligned) {
  const std::string header = R"({"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},)"
                             R"("b":{"dtype":"BF16","shape":[2],"data_offsets":[1,5]}})";
  const SafetensorsReader reader(write_raw(header, "\x07\x80\x3F\x20\xC0"));
  EXPECT_EQ(doubles(reader.read(reader.tensors()[1])), (Doubles{1, -2.5}));
}

TEST_F(Files, SafetensorsKeepTheirTensorsAndMetadata) {
  const std::vector tensors{random_tensor({3}, 1, DType::fp16), random_tensor({2, 5}, 2),
                            Tensor::empty({0, 4})};
  write_safetensors(at("x"), {{"a", "F16", {3}}, {"b \"ü\"", "F32", {2, 5}}, {"c", "F32", {0, 4}}},
                    {{"key", "value"}}, [&](size_t index, int64_t written) {
                      return index == 1 ? tensors[1].slice(written / 20, 1) : tensors[index];
                    });
  const SafetensorsReader reader(at("x"));
  ASSERT_EQ(reader.tensors().size(), 3);
  for (size_t i = 0; i < 3; ++i) EXPECT_TRUE(same_bits(reader.read(reader.tensors()[i]), tensors[i]));
  EXPECT_EQ(reader.tensors()[1].name, "b \"ü\"");
  EXPECT_EQ(reader.metadata().at("key"), "value");
}

TEST_F(Files, DamagedSafetensorsAreRefusedByName) {
  EXPECT_TRUE(refuses(R"({"w":{"dtype":"F32","shape":[4],"data_offsets":[0,16]}})", 15, {"truncated", "w"}));
  EXPECT_TRUE(refuses(R"({"w":{"dtype":"F32","shape":[5],"data_offsets":[0,16]}})", 16, {"data_offsets"}));
  EXPECT_TRUE(refuses(R"({"w":{"dtype":"F32","shape":[-4],"data_offsets":[0,16]}})", 16, {"shape"}));
  EXPECT_TRUE(
      refuses(R"({"w":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}})", 0, {}));
  EXPECT_TRUE(refuses(R"({"w":{"dtype":"F31","shape":[4],"data_offsets":[0,16]}})", 16, {"F31"}));
  EXPECT_TRUE(refuses(R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]},)"
                      R"("b":{"dtype":"U8","shape":[2],"data_offsets":[1,3]}})",
                      3, {"overlap"}));
  EXPECT_TRUE(refuses(R"({"w":)", 0, {"JSON"}));
  EXPECT_TRUE(refuses(std::string(5000, '['), 0, {"limit"}));
  EXPECT_TRUE(fails_with({"Git LFS"}, [&] { SafetensorsReader(write("x", "version 1 of a pointer")); }));
}

}  // namespace
}  // namespace mantissa::test
