"""Checks Mantissa against the real tokenizers, transformers, PEFT, compressed-tensors and llama.cpp.

scripts/interop installs those, and runs this.
"""

import argparse
import random
import tempfile
from collections.abc import Iterator
from copy import deepcopy
from itertools import chain
from pathlib import Path

import numpy as np
import peft
import tokenizers
import torch
import transformers

from interop_chats import chats_and_documents
from interop_gguf import Check, gguf_files
from models import DISTILGPT2, GPT2, SMOLLM2, download, load, mantissa, our_loss, random_model, split_text, their_loss
from runs import MANTISSA, ROOT, run

TINY_TOKENIZERS = ROOT / "tests" / "fixtures" / "tokenizers"
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 1e3, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {"rope_type": "longrope", "short_factor": [1 + i / 32 for i in range(32)], "long_factor": [2.0] * 32}
LONG: dict[str, object] = {"max_position_embeddings": 1024, "rope_parameters": LONGROPE}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
# Each tiny model's family, tokenizer and settings. A window must outlast the greedy text where llama.cpp lacks it.
TINY: dict[str, tuple[str, str, dict[str, object]]] = {
    "llama": ("llama", "llama3", {"rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 64}}),
    "qwen2": ("qwen2", "qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 32, "rope_parameters": YARN}),
    "gemma3": (
        "gemma3_text",
        "gemma",
        {
            "head_dim": 32,
            "sliding_window": 8,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": GEMMA_ROPES,
            "final_logit_softcapping": 10.0,
            "tie_word_embeddings": False,
        },
    ),
    "mistral": ("mistral", "mistral", {"sliding_window": 100}),
    "phi3": ("phi3", "llama2", {"sliding_window": 100, "original_max_position_embeddings": 256} | LONG),
    "phi3-extended": ("phi3", "llama2", {"original_max_position_embeddings": 8} | LONG),
    "smollm3": ("smollm3", "llama3", {"num_hidden_layers": 4}),
}
PROMPT = "The capital of France is"


def near(name: str, ours: float, theirs: float, bound: float) -> Check:
    return abs(ours - theirs) <= bound, f"{name}: {ours:.6f} and {theirs:.6f}, {abs(ours - theirs):.1e} apart"


def awkward_texts(prose: str) -> dict[str, str]:
    draw = random.Random(1)
    pieces = [
        "한국어",
        "한",
        "👨‍👩‍👧",
        "e\u0301",
        "'S",
        "'ll",
        "12345",
        "٣",
        "<|endoftext|>",
        "<|im_end|>",
        "</s>",
        "\u2581",
        "word",
        ".",
    ]
    pieces += [" ", "  ", "\t", "\r\n", "\n", "\x0b", "\x1c", "\x85", "\xa0", "\u180e", "\u2003", "\u3000", "\ufeff"]
    return {
        "prose": prose,
        "CRLF": prose.replace("\n", "\r\n"),
        "Korean, emoji and odd spaces": "".join(draw.choices(pieces, k=600_000)),
        "the basic plane": "".join(chr(code) + draw.choice(" a1") for code in range(0xD800)),
        **{f"a million {character!r}": character * 1_000_000 + "x" for character in "a 7!\n한"},
    }


def token_ids(folders: dict[str, Path], prose: Path, scratch: Path) -> Iterator[Check]:
    texts = awkward_texts(prose.read_text())
    for name, folder in folders.items():
        peer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        differing = []
        for kind, text in texts.items():
            (scratch / "text").write_bytes(text.encode())
            mantissa("tokenize", "--model", folder, "--data", scratch / "text", "--out", scratch / "ids.bin")
            ours = np.fromfile(scratch / "ids.bin", np.uint16, offset=1024).tolist()
            if ours != peer.encode(text, add_special_tokens=False).ids:
                differing.append(kind)
        yield not differing, f"{name}'s token ids on {len(texts)} texts; differing: {differing or 'none'}"


def losses_and_greedy_text(folders: dict[str, Path], text: Path) -> Iterator[Check]:
    for name, folder in folders.items():
        model = load(folder)
        yield near(f"{name}'s loss", our_loss(folder, text, 128), their_loss(model, folder, text, 128), 1e-5)
        ours = mantissa("generate", "--model", folder, "--prompt", PROMPT, "--temperature", 0, "--tokens", 48)
        prompt = torch.tensor([ours["prompt_ids"]])
        theirs = model.generate(prompt, do_sample=False, max_new_tokens=48)[0, prompt.shape[1] :].tolist()
        if theirs[-1] == model.generation_config.eos_token_id:
            theirs.pop()
        yield ours["ids"] == theirs, f"{name}'s {len(theirs)} greedy tokens"


def adapters(folders: dict[str, Path], text: Path, scratch: Path) -> Iterator[Check]:
    for name, folder in folders.items():
        out = scratch / f"lora-{name}"
        training = ["--lora", 4, "--steps", 4, "--warmup", 0, "--lr", 3e-3, "--batch", 2, "--context", 32]
        mantissa("train", "--init", folder, "--data", text, "--precision", "fp32", "--out", out, *training)
        theirs = their_loss(peft.PeftModel.from_pretrained(load(folder), out / "adapter"), folder, text, 128)
        yield near(
            f"PEFT on our adapter for {name}", our_loss(folder, text, 128, "--adapter", out / "adapter"), theirs, 1e-4
        )
        yield near(f"our merged {name}", our_loss(out / "model", text, 128), theirs, 1e-4)
        yield near(f"transformers on that {name}", their_loss(load(out / "model"), folder, text, 128), theirs, 1e-4)


def new_models(text: Path, scratch: Path) -> Iterator[Check]:
    for family in ("qwen3", "gemma3"):
        out, tokenizer = scratch / f"new-{family}", scratch / family
        training = ["--arch", family, "--tokenizer", tokenizer, "--sliding-window", 20, "--context", 128, "--steps", 9]
        mantissa("train", "--data", text, "--warmup", 0, "--batch", 2, "--eval-tokens", 1, "--out", out, *training)
        theirs = their_loss(load(out / "model"), tokenizer, text, 128)
        yield near(f"transformers on our new {family}", our_loss(out / "model", text, 128), theirs, 1e-5)


def packed_folders(name: str, folder: Path, recipes: list[str], text: Path, scratch: Path) -> Iterator[Check]:
    for index, recipe in enumerate(recipes):
        out = scratch / f"{name}-{index}"
        mantissa("quantize", "--model", folder, "--data", text, "--out", out, "--format", *recipe.split())
        # transformers runs MX and NVFP4 in BF16, unless it unpacks them first, which drops the inputs' rounding.
        microscaled = recipe.startswith(("mx", "nvfp4"))
        in_bf16 = microscaled and "activation" in recipe
        unpack = {"quantization_config": transformers.CompressedTensorsConfig(run_compressed=False)}
        settings = unpack if microscaled and not in_bf16 else {}
        dtype = torch.bfloat16 if in_bf16 else torch.float32
        model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=dtype, **settings).to(dtype)
        theirs, bound = their_loss(model.eval(), folder, text, 128), 2e-2 if in_bf16 else 1e-3
        yield near(f"transformers on {name} in {recipe}", our_loss(out, text, 128), theirs, bound)


def compressed_tensors(published: Path, tiny: Path, text: Path, scratch: Path) -> Iterator[Check]:
    yield from packed_folders("smollm2", published, ["int4 --group-size 64", "fp8"], text, scratch)
    recipes = ["int4", "int4 --asymmetric --method gptq", "int4 --method awq", "int4 --sparse wanda", "int8"]
    recipes += ["int8 --method smoothquant", "int8 --activation-scale static", "fp8 --activations fp8"]
    recipes += ["fp8 --activation-scale static", "mxfp8", "mxfp4", "nvfp4", "nvfp4 --activation-scale static"]
    yield from packed_folders("llama", tiny, recipes, text, scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="some hundred kB of UTF-8 prose")
    parser.add_argument("--only", nargs="+", choices=["tokens", "models", "chats", "adapters", "packed", "gguf"])
    arguments = parser.parse_args()
    print(run([MANTISSA, "--version"]).stdout.strip(), "and transformers", transformers.__version__)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        _, text = split_text(arguments.text, scratch, 6000)
        published = {"gpt2": download(GPT2), "distilgpt2": download(DISTILGPT2), "smollm2": download(SMOLLM2)}

        tiny = {
            name: random_model(scratch / name, family, TINY_TOKENIZERS / f"{tokenizer}.json", **deepcopy(settings))
            for name, (family, tokenizer, settings) in TINY.items()
        }
        sections = {
            "tokens": token_ids(
                {"gpt2": published["gpt2"], "smollm2": published["smollm2"]} | tiny, arguments.text, scratch
            ),
            "models": chain(losses_and_greedy_text(published | tiny, text), new_models(text, scratch)),
            "chats": chats_and_documents(published, arguments.text, scratch),
            "adapters": adapters({"distilgpt2": published["distilgpt2"]} | tiny, text, scratch),
            "packed": compressed_tensors(published["smollm2"], tiny["llama"], text, scratch),
            "gguf": gguf_files(
                {"gpt2": published["gpt2"], "smollm2": published["smollm2"]}, tiny, arguments.text, scratch
            ),
        }
        failures = 0
        for section in arguments.only or sections:
            for passed, line in sections[section]:
                print("ok    " if passed else "FAILED", line, flush=True)
                failures += not passed
    raise SystemExit(f"{failures} failed" if failures else 0)


if __name__ == "__main__":
    main()
