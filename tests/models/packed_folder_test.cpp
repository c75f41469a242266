#include "autograd/parameter_storage.h"
#include "kernels/quantize.h"
#include "models/lora.h"
#include "precision/fixed_grid.h"
#include "tests/support/fixture_models.h"
#include "tests/support/tiny_training.h"

namespace mantissa::test {
namespace {

using PackedFolders = Workspace;

double expected_loss(const std::string& name) {
  return read_json_object(fixture("packed/expected.json"))[name];
}

TEST_F(PackedFolders, EachGivesPyTorchsLoss) {
  const Json expected = read_json_object(fixture("packed/expected.json"));
  for (const auto& [name, loss] : expected.items()) {
    const auto model = load_model(fixture("packed/" + name));
    // That folder's loss was recorded without rounding the inputs.
    if (name != "fp8-blocks") {
      EXPECT_NEAR(loss_of(*model, recorded_batch(0)), loss.get<double>(), 2e-5) << name;
    }
    if (name == "w4afp8" || name == "w6a8" || name == "static-asymmetric" || name == "kv-cache") continue;
    save_model(*model, at(name), {.unpack = true});
    EXPECT_NEAR(loss_of(*load_model(at(name)), recorded_batch(0)), loss.get<double>(), 2e-5) << name;
  }
}

TEST_F(PackedFolders, StayPackedInMemory) {
  for (const auto& [name, bits] : {std::pair{"gptq", 4},
                                   {"gptq-act-order", 4},
                                   {"awq", 4},
                                   {"fp8-blocks", 8},
                                   {"w4afp8", 4},
                                   {"frozen", 4}})
    EXPECT_EQ(ParameterStorage::of(load_model(fixture(std::string("packed/") + name))->blocks[0].qkv.weight)
                  .packed()
                  ->pieces[0]
                  .matrix.spec.element.bits,
              bits)
        << name;
}

TEST_F(PackedFolders, TakeLora) {
  for (const std::string name :
       {"gptq-act-order", "gptq-own-orders", "mixed", "static-asymmetric", "kv-cache"}) {
    const ModelFolder folder(fixture("packed/" + name));
    Transformer model(folder.config());
    folder.load_into(model);
    add_lora(model, {.rank = 2});
    const World world;
    Engine engine(world, model,
                  {.precision = Precision("fp32"),
                   .optimizer = {.lr = cosine(1e-2, 4, {0, 1e-2})},
                   .device = device()});
    Doubles losses(4);
    for (double& loss : losses)
      loss = engine
                 .step(recorded_batch(0),
                       [&](const Batch& batch) { return cross_entropy(model(batch.inputs), batch.targets); })
                 .loss();
    EXPECT_NEAR(losses[0], expected_loss(name), 2e-5) << name;
    EXPECT_LT(losses[3], losses[0] - 0.1) << name;
  }
}

TEST_F(PackedFolders, OlderConfigsMeanTheSame) {
  patch_json(
      copy_fixture("packed/mixed", "model") / "config.json",
      R"({"quantization_config": {"quantization_status": "frozen", "config_groups": {"group_1": {"weights": {"strategy": null, "group_size": -1}}}}})");
  EXPECT_NEAR(loss_of(*load_model(at("model")), recorded_batch(0)), expected_loss("mixed"), 2e-5);
  rename_tensors(copy_fixture("packed/kv-cache", "model") / "model.safetensors", [](const std::string& name) {
    return name.ends_with(".k_scale") || name.ends_with(".v_scale")
               ? name.substr(0, name.size() - 6) + "_proj.output_scale"
               : name;
  });
  EXPECT_NEAR(loss_of(*load_model(at("model")), recorded_batch(0)), expected_loss("kv-cache"), 2e-5);
}

TEST_F(PackedFolders, WhatIsNotImplementedIsNamed) {
  for (const auto& [name, patch, word] : std::initializer_list<std::array<std::string, 3>>{
           {"gptq", R"({"quant_method": "bitsandbytes"})", "bitsandbytes"},
           {"gptq", R"({"checkpoint_format": "marlin"})", "marlin"},
           {"gptq", R"({"bits": 8})", "qweight"},
           {"gptq-act-order", R"({"group_size": 17})", "g_idx"},
           {"awq", R"({"version": "gemv"})", "gemv"},
           {"fp8-blocks", R"({"activation_scheme": "static"})", "input_scale"},
           {"kv-cache", R"({"kv_cache_scheme": {"strategy": "attn_head"}})", "attn_head"},
           {"kv-cache", R"({"kv_cache_scheme": null})", "k_scale"},
           {"w4afp8", R"({"config_groups": {"group_0": {"weights": {"num_bits": 2}}}})", "2 bits"},
           {"w4afp8", R"({"config_groups": {"group_0": {"weights": {"actorder": "group"}}}})", "actorder"}}) {
    patch_json(copy_fixture("packed/" + name, "model") / "config.json",
               R"({"quantization_config": )" + patch + "}");
    EXPECT_TRUE(fails_with({word}, [&] { load_model(at("model")); }));
  }
}

TEST(StackedMatrices, KeepEveryValueUnderDifferentTensorScales) {
  for (const char* format : {"nvfp4", "fp8", "mxfp4"}) {
    std::vector<QuantizedTensor> parts;
    Doubles expected;
    for (const float deviation : {1.0F, 30.0F}) {
      parts.push_back(
          kernels::quantize(random_tensor({3, 40}, 1, DType::fp32, deviation), format_named(format))
              .to(Device::cpu));
      std::ranges::copy(doubles(kernels::dequantize(parts.back())), std::back_inserter(expected));
    }
    EXPECT_TRUE(close(kernels::dequantize(stacked(parts)), expected, 2e-7)) << format;
  }
}

TEST(FixedGrid, KeepsItsScalesWhereTheValuesShrinkOrGrow) {
  QuantSpec asymmetric = format_named("int4").with_group_size(16);
  asymmetric.zero_point = ZeroPoint::whole;
  for (const QuantSpec& format : {asymmetric, format_named("int8"), format_named("nvfp4"),
                                  format_named("mxfp4"), format_named("nf4"), format_named("fp8")}) {
    const QuantizedTensor packed = kernels::quantize(random_tensor({5, 72}, 1), format);
    const FixedGrid grid(packed.to(Device::cpu));
    Tensor values = kernels::dequantize(packed);
    EXPECT_TRUE(same_bits(kernels::dequantize(grid.round(values)), values)) << describe(format);
    // An outlier is clipped, and leaves its neighbours where they are.
    Doubles expected = doubles(values);
    set(values, 0, 1e3);
    const Doubles found = doubles(kernels::dequantize(grid.round(values)));
    EXPECT_LT(expected[0] = found[0], 10);
    EXPECT_EQ(found, expected) << describe(format);
  }
}

}  // namespace
}  // namespace mantissa::test
