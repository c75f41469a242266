// Phi-3: Llama with its projections stored fused, a window, and a RoPE that may turn only a part of each
// head.
#include "core/check.h"
#include "models/families/llama.h"

namespace mantissa {
namespace {

TransformerConfig read(ConfigKeys& keys) {
  TransformerConfig config = read_llama_config(keys, Architecture::phi3,
                                               {.vocab = 32064,
                                                .width = 3072,
                                                .mlp_width = 8192,
                                                .context = 4096,
                                                .norm_epsilon = 1e-5,
                                                .padding_token = 32000,
                                                .rope = {.original_context = 4096, .only_longrope = true}});
  config.sliding_window = keys.whole({"sliding_window"}).value_or(0);
  // Published folders point to a copy of the code that `transformers` has since taken in, and two keys of
  // Phi-4's.
  if (auto code = keys.object({"auto_map"}, "auto_map")) {
    constexpr std::string_view kUsual = "modeling_phi3.Phi3ForCausalLM";
    const std::string name = code->text({"AutoModelForCausalLM"}).value_or(std::string(kUsual));
    require(name == kUsual || (name.starts_with("microsoft/") && name.ends_with(fmt::format("--{}", kUsual))),
            "auto_map names the code '{:.80}', and Mantissa runs only Phi-3's own", name);
  }
  keys.only("full_attn_mod", 1);
  keys.only("interpolate_factor", 1);
  return config;
}

Json write(const TransformerConfig& config) {
  Json settings = write_llama_config(config, "Phi3ForCausalLM");
  settings["sliding_window"] = write_layer_types(config)["sliding_window"];
  return settings;
}

void validate(const TransformerConfig& config) {
  validate_llama(config, false, false);
  require(!config.rope_scaling || config.rope_scaling->kind == RopeScaling::Kind::longrope,
          "Phi-3's only rope_scaling is longrope");
}

void require_gguf_fits(const TransformerConfig& config) {
  require(config.attention_heads().query_columns() == config.width,
          "llama.cpp's Phi-3 has no head_dim of its own");
}

}  // namespace

Family phi3_family() {
  Family family = llama_family();
  family.name = "phi3";
  family.model_types = {"phi3"};
  family.features = {.sliding_window = true, .partial_rope = true};
  family.validate = validate;
  family.read_config = read;
  family.write_config = write;
  family.end_token = 32000;
  *std::ranges::find(family.modules, "qkv", &ModuleNames::own) = {
      "qkv", {"self_attn.qkv_proj"}, {"attn_qkv"}};
  *std::ranges::find(family.modules, "mlp_in", &ModuleNames::own) = {
      "mlp_in", {"mlp.gate_up_proj"}, {"ffn_up"}};
  family.gguf = {.architecture = "phi3", .require_fits = require_gguf_fits};
  return family;
}

}  // namespace mantissa
