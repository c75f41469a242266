#include "models/model_folder.h"

#include <array>
#include <map>
#include <utility>
#include "core/safetensors.h"
#include "kernels/elementwise.h"
#include "models/family.h"
#include "models/hf/config_json.h"
#include "models/hf/weight_files.h"
#include "models/lora.h"
#include "tests/support/fixture_models.h"
#include "tests/support/tiny_training.h"
#include "tests/support/workspace.h"

namespace mantissa::test {
namespace {

using Tensors = std::map<std::string, Tensor>;

Tensors tensors_in(const std::filesystem::path& folder) {
  const WeightFiles files(folder);
  Tensors tensors;
  for (const auto& [name, stored] : files.tensors()) tensors[name] = files.read(stored);
  return tensors;
}

Doubles logits_of(const std::filesystem::path& path) {
  return doubles(Var((*load_model(path))(random_ids({2, 12}, 40, 1))).value());
}

class Folders : public Workspace {
 protected:
  // `patch` is a JSON merge patch: null removes a key.
  std::filesystem::path with_config(const std::string& name, const std::string& patch) const {
    patch_json(copy_fixture(name, "model") / "config.json", patch);
    return at("model");
  }

  std::filesystem::path with_tensors(const std::string& name,
                                     const std::function<void(Tensors&)>& change) const {
    Tensors tensors = tensors_in(fixture(name));
    change(tensors);
    std::vector<StoredTensor> stored;
    for (const auto& [key, tensor] : tensors)
      stored.push_back({key, stored_type_of(tensor.dtype()), tensor.shape()});
    write_safetensors(copy_fixture(name, "model") / "model.safetensors", stored, {},
                      [&](size_t i, int64_t) { return tensors[stored[i].name]; });
    return at("model");
  }

  static testing::AssertionResult refused(const std::filesystem::path& folder, const Words& words) {
    return fails_with(words, [&] { load_model(folder); });
  }
};

TEST_F(Folders, SavingGivesBackWhatTransformersWrote) {
  for (const auto& [name, dtype] : {std::pair{"gpt2", DType::fp32},
                                    {"llama", DType::bf16},
                                    {"llama-tied", DType::fp16},
                                    {"qwen2", DType::bf16},
                                    {"qwen3", DType::bf16},
                                    {"gemma3", DType::bf16},
                                    {"mistral", DType::bf16},
                                    {"phi3", DType::bf16},
                                    {"smollm3", DType::bf16},
                                    {"mixtral", DType::bf16},
                                    {"qwen3-moe", DType::bf16}}) {
    for (const int64_t file_bytes : {INT64_MAX, int64_t{3000}, INT64_MAX}) {
      save_model(*load_model(fixture(name)), at(name),
                 {dtype, file_bytes, ModelFolder(fixture(name)).extras()});
      EXPECT_EQ(exists(at(name) / "model.safetensors.index.json"), file_bytes == 3000);
      const Tensors original = tensors_in(fixture(name));
      const Tensors saved = tensors_in(at(name));
      EXPECT_EQ(saved.size(), original.size());
      for (const auto& [key, tensor] : original)
        EXPECT_TRUE(same_bits(saved.at(key), tensor) && saved.at(key).shape() == tensor.shape()) << key;
      EXPECT_EQ(logits_of(at(name)), logits_of(fixture(name)));
    }
    EXPECT_EQ(read_json_object(at(name) / "config.json")["eos_token_id"], 2);
    EXPECT_EQ(read_text(at(name) / "generation_config.json"),
              read_text(fixture(name) / "generation_config.json"));
  }
}

TEST_F(Folders, OlderSpellingsMeanTheSame) {
  const std::string scaling =
      R"("factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 40)";
  for (const char* type_key : {"type", "rope_type"}) {
    const std::string patch =
        R"({"dtype": null, "torch_dtype": "bfloat16", "rope_parameters": null, "rope_theta": 100, "rope_scaling": {")" +
        (type_key + std::string(R"(": "llama3", )")) + scaling + "}}";
    EXPECT_EQ(logits_of(with_config("llama", patch)), logits_of(fixture("llama")));
  }
  EXPECT_EQ(logits_of(with_config(
                "llama-tied", R"({"head_dim": null, "num_key_value_heads": null, "rope_parameters": null})")),
            logits_of(fixture("llama-tied")));
  EXPECT_EQ(
      logits_of(with_config(
          "gpt2", R"({"n_embd": null, "hidden_size": 16.0, "n_ctx": 12, "tie_word_embeddings": null})")),
      logits_of(fixture("gpt2")));
  write("model/config.json", "\xEF\xBB\xBF" + read_text(at("model/config.json")) + "\r\n");
  EXPECT_EQ(logits_of(at("model")), logits_of(fixture("gpt2")));
}

TEST_F(Folders, PrefixesAndLeftoverBuffersAreAccepted) {
  for (const std::string prefix : {"", "_orig_mod.transformer.", "module.transformer."}) {
    const auto renamed = with_tensors("gpt2", [&](Tensors& tensors) {
      for (const auto& [name, tensor] : std::exchange(tensors, {}))
        tensors[prefix + name.substr(name.find('.') + 1)] = tensor;
      tensors[prefix + "h.0.attn.bias"] = Tensor::zeros({1, 1, 12, 12});
      tensors[prefix + "h.1.attn.masked_bias"] = Tensor::scalar(-1e4F);
    });
    EXPECT_EQ(logits_of(renamed), logits_of(fixture("gpt2"))) << prefix;
  }
  const auto with_angles = with_tensors("llama", [](Tensors& tensors) {
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = Tensor::zeros({2});
  });
  EXPECT_EQ(logits_of(with_angles), logits_of(fixture("llama")));
}

TEST_F(Folders, ATiedHeadMayBeStoredOnceOrTwiceButNotDiffer) {
  const std::string embedding = "model.embed_tokens.weight";
  const Doubles expected = logits_of(fixture("llama-tied"));
  EXPECT_EQ(logits_of(with_tensors(
                "llama-tied",
                [&](Tensors& t) { t["lm_head.weight"] = kernels::converted(t[embedding], DType::fp32); })),
            expected);
  EXPECT_EQ(logits_of(with_tensors("llama-tied",
                                   [&](Tensors& t) { t["lm_head.weight"] = t.extract(embedding).mapped(); })),
            expected);
  EXPECT_TRUE(refused(with_config("llama", R"({"tie_word_embeddings": true})"), {"lm_head.weight", "tied"}));
  EXPECT_TRUE(
      refused(with_config("gpt2", R"({"tie_word_embeddings": false})"), {"lm_head.weight", "missing"}));
}

TEST_F(Folders, SettingsThatAreNotImplementedAreNamed) {
  for (const auto& [name, patch, word] : std::initializer_list<std::array<std::string, 3>>{
           {"gpt2", R"({"scale_attn_by_inverse_layer_idx": true})", "scale_attn_by_inverse_layer_idx"},
           {"gpt2", R"({"scale_attn_weights": false})", "scale_attn_weights"},
           {"gpt2", R"({"activation_function": "mish"})", "mish"},
           {"gpt2", R"({"add_cross_attention": true})", "add_cross_attention"},
           {"gpt2", R"({"model_type": "bert"})", "bert"},
           {"gpt2", R"({"n_layer": "two"})", "n_layer"},
           {"gpt2", R"({"hidden_size": 32})", "hidden_size"},
           {"gpt2", R"({"mantissa_format_version": 3})", "newer"},
           {"llama", R"({"rope_parameters": {"rope_type": "dynamic"}})", "dynamic"},
           {"llama", R"({"rope_parameters": {"attention_factor": 2}})", "attention_factor"},
           {"llama", R"({"rope_scaling": {"rope_type": "default"}})", "rope_scaling"},
           {"gemma3", R"({"use_bidirectional_attention": true})", "use_bidirectional_attention"},
           {"gemma3", R"({"hidden_activation": "relu"})", "hidden_activation"},
           {"gemma3", R"({"rope_parameters": {"sliding_attention": {"rope_type": "linear"}}})", "rope_type"},
           {"qwen3", R"({"layer_types": ["full_attention", "linear_attention"]})", "linear_attention"},
           {"qwen3", R"({"use_sliding_window": false})", "layer_types"},
           {"qwen3", R"({"rope_parameters": {"llama_4_scaling_beta": 0.1}})", "llama_4_scaling_beta"},
           {"phi3", R"({"rope_parameters": {"long_factor": [1]}})", "long_factor"},
           {"phi3", R"({"auto_map": {"AutoModelForCausalLM": "own.Model"}})", "auto_map"},
           {"smollm3", R"({"no_rope_layers": [1]})", "no_rope_layers"},
           {"llama", R"({"residual_multiplier": 0.2})", "residual_multiplier"},
           {"llama", R"({"rope_theta": 7})", "rope_theta"},
           {"llama", R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
           {"llama", R"({"hidden_act": "gelu"})", "hidden_act"},
           {"llama", R"({"sliding_window": 4})", "sliding_window"},
           {"llama", R"({"quantization_config": {"bits": 4}})", "quantization_config"}}) {
    EXPECT_TRUE(refused(with_config(name, patch), {"config.json", word}));
  }
}

TEST_F(Folders, OlderSpellingsOfNewerFamiliesMeanTheSame) {
  for (const auto& [name, patch] : std::initializer_list<std::array<std::string, 2>>{
           {"gemma3",
            R"({"rope_parameters": null, "rope_theta": 200, "rope_local_base_freq": 20, "layer_types": null,
                          "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 2}})"},
           {"qwen3", R"({"layer_types": null})"},
           {"smollm3", R"({"layer_types": null, "no_rope_layers": null})"},
           {"phi3", R"({"rope_parameters": {"rope_type": null, "type": "su"},
                        "auto_map": {"AutoModelForCausalLM": "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM"}})"}})
    EXPECT_EQ(logits_of(with_config(name, patch)), logits_of(fixture(name))) << name;
}

// The expected values are those of `transformers`' config classes.
TEST_F(Folders, AnAbsentKeyTakesItsDefault) {
  const auto config = [&](const std::string& keys) {
    return read_config_json(write("config.json", "{" + keys + "}")).config;
  };
  for (const auto& [type, parameters] : {std::pair{"llama", 6'738'415'616.0},
                                         {"mistral", 7'241'732'096.0},
                                         {"phi3", 3'821'079'552.0},
                                         {"smollm3", 3'075'098'624.0},
                                         {"gemma3_text", 2'628'658'432.0},
                                         {"qwen3", 12'049'461'248.0}})
    EXPECT_EQ(config(fmt::format(R"("model_type": "{}")", type)).parameter_count(), parameters) << type;
  EXPECT_EQ(config(R"("model_type": "mistral")").sliding_window, 4096);
  EXPECT_EQ(config(R"("model_type": "mistral", "sliding_window": null)").sliding_window, 0);
  EXPECT_EQ(config(R"("model_type": "qwen2", "num_attention_heads": 64)").kv_heads, 32);
  const TransformerConfig qwen = config(R"("model_type": "qwen2", "use_sliding_window": true)");
  EXPECT_EQ(layer_spec(qwen, 27).attention.window, 0);
  EXPECT_EQ(layer_spec(qwen, 28).attention.window, 4096);
  remove(with_config("llama", R"({"eos_token_id": null})") / "generation_config.json");
  EXPECT_EQ(ModelFolder(at("model")).end_tokens(), std::vector{2});
}

TEST_F(Folders, AGemmaThatTakesImagesGivesItsTextModel) {
  const Json text = read_json_object(copy_fixture("gemma3", "model") / "config.json");
  write("model/config.json", Json{{"model_type", "gemma3"},
                                  {"text_config", text},
                                  {"vision_config", {{"patch_size", 14}}},
                                  {"boi_token_index", 7}}
                                 .dump());
  rename_tensors(at("model/model.safetensors"),
                 [](const std::string& name) { return "language_model." + name; });
  EXPECT_EQ(logits_of(at("model")), logits_of(fixture("gemma3")));
  EXPECT_TRUE(mentions(ModelFolder(at("model")).notes().at(0), {"images"}));
}

TEST_F(Folders, PythonsInfinityIsKeptButIsNoNumber) {
  const std::string rest = read_text(copy_fixture("llama", "model") / "config.json").substr(1);
  write("model/config.json", R"({"patience": Infinity, "_why": "NaN \" Infinity",)" + rest);
  save_model(*load_model(at("model")), at("saved"), {.extras = ModelFolder(at("model")).extras()});
  EXPECT_EQ(read_json_object(at("saved/config.json"))["patience"], Json({{"__float__", "Infinity"}}));
  EXPECT_EQ(read_json_object(at("saved/config.json"))["_why"], "NaN \" Infinity");
  write("model/config.json", R"({"rope_theta": NaN,)" + rest);
  EXPECT_TRUE(refused(at("model"), {"rope_theta", "NaN"}));
}

TEST_F(Folders, SettingsThatAreNotAppliedAreNoted) {
  const ModelFolder folder(with_config("gpt2", R"({"attn_pdrop": 0.1, "my_setting": 3})"));
  EXPECT_TRUE(mentions(folder.notes().at(0), {"my_setting"}));
  EXPECT_TRUE(mentions(folder.training_notes().at(0), {"attn_pdrop"}));
}

TEST_F(Folders, EveryTensorMustFit) {
  EXPECT_TRUE(refused(with_config("gpt2", R"({"n_layer": 1})"), {"transformer.h.1.", "no place"}));
  EXPECT_TRUE(refused(with_config("gpt2", R"({"n_layer": 3})"), {"transformer.h.2.ln_1.weight", "missing"}));
  EXPECT_TRUE(refused(with_config("gpt2", R"({"n_layer": 65536})"), {"has only", "65536 layers"}));
  EXPECT_TRUE(refused(with_config("gpt2", R"({"vocab_size": 41})"), {"wte", "[40, 16]", "[41, 16]"}));
  EXPECT_TRUE(refused(with_tensors("gpt2", [](Tensors& t) { t["wpe.weight"] = t["transformer.wpe.weight"]; }),
                      {"wpe", "same weights"}));
}

TEST_F(Folders, MissingAndDamagedFilesAreNamed) {
  const auto weights = copy_fixture("gpt2", "model") / "model.safetensors";
  resize_file(weights, file_size(weights) - 1);
  EXPECT_TRUE(refused(at("model"), {"model.safetensors", "truncated"}));
  remove(weights);
  EXPECT_TRUE(refused(at("model"), {"model.safetensors", "missing"}));
  EXPECT_TRUE(refused(at("nowhere"), {"nowhere"}));

  Json index = read_json_object(copy_fixture("llama", "model") / "model.safetensors.index.json");
  const std::string shard = index["weight_map"]["lm_head.weight"];
  std::filesystem::rename(at("model") / shard, at(shard));
  EXPECT_TRUE(refused(at("model"), {shard}));
  index["weight_map"]["lm_head.weight"] = "../" + shard;
  write("model/model.safetensors.index.json", index.dump());
  EXPECT_TRUE(refused(at("model"), {"no file of this folder"}));
}

TEST_F(Folders, PickledWeightsAndLfsPointersSayWhatToFetch) {
  copy_fixture("gpt2", "model");
  write("model/model.safetensors",
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n");
  EXPECT_TRUE(refused(at("model"), {"model.safetensors", "git lfs pull"}));
  std::filesystem::rename(at("model/model.safetensors"), at("model/pytorch_model.bin"));
  EXPECT_TRUE(refused(at("model"), {"pytorch_model.bin", "model.safetensors"}));
}

TEST_F(Folders, WhatIsSavedMeansTheSame) {
  for (const std::string& name : kFixtureModels) {
    save_model(*load_model(fixture(name)), at(name));
    EXPECT_EQ(logits_of(at(name)), logits_of(fixture(name))) << name;
  }
}

TEST_F(Folders, StackedExpertsMeanTheSame) {
  EXPECT_TRUE(tensors_in(fixture("mixtral-stacked")).contains("model.layers.0.mlp.experts.gate_up_proj"));
  EXPECT_EQ(logits_of(fixture("mixtral-stacked")), logits_of(fixture("mixtral")));
}

TEST_F(Folders, ExpertsThatCannotBeAreRefused) {
  EXPECT_TRUE(refused(with_config("mixtral", R"({"router_jitter_noise": 0.1})"), {"router_jitter_noise"}));
  EXPECT_TRUE(refused(with_config("mixtral", R"({"num_experts_per_tok": 13})"), {"12", "13"}));
  EXPECT_TRUE(refused(with_config("mixtral", R"({"num_local_experts": 11})"), {"gate.weight", "shape"}));
  EXPECT_TRUE(refused(with_config("mixtral", R"({"num_local_experts": 4000})"), {"too small", "4000"}));
  EXPECT_TRUE(refused(with_config("qwen3-moe", R"({"decoder_sparse_step": 0})"), {"decoder_sparse_step"}));
}

TEST_F(Folders, VersionOneStillOpens) {
  EXPECT_EQ(logits_of(fixture("v1/model")), logits_of(fixture("llama")));
}

// The first three expected losses were computed by `transformers` and PEFT from these same files.
TEST_F(Folders, VersionOnesPackedModelsAndAdaptersStillOpen) {
  const Json expected = read_json_object(fixture("v1/losses.json"));
  const auto adapted = load_model(fixture("llama"));
  load_adapter(*adapted, fixture("v1/adapter"));
  adapted->initialize();
  EXPECT_NEAR(loss_of(*adapted, recorded_batch(0)), expected["adapter"].get<double>(), 1e-5);
  for (const std::string name : {"int4", "fp8", "nf4-dq"})
    EXPECT_NEAR(loss_of(*load_model(fixture("v1/" + name)), recorded_batch(0)), expected[name].get<double>(),
                1e-5)
        << name;
  // Atom needs a wider tolerance. A token's most negative input is a rounding tie in INT8, so a difference in
  // its last bit changes later 4-bit codes.
  const auto atom = load_model(fixture("v1/atom"));
  EXPECT_NEAR(loss_of(*atom, recorded_batch(0)), expected["atom"].get<double>(), 2e-2);
  EXPECT_TRUE(close(atom->blocks[1].mlp_out.weight.value().slice(15, 1),
                    expected["atom_last_row"].get<Doubles>(), 1e-6));
  EXPECT_EQ(ModelFolder(fixture("v1/qat")).qat_formats().at("blocks.0.qkv").weights,
            format_named("int4").with_group_size(8));
}

}  // namespace
}  // namespace mantissa::test
