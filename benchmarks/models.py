"""Published and tiny random models, and their losses in Mantissa and in `transformers`."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

from runs import MANTISSA, run

GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def download(name: str) -> Path:
    wanted = ["*config.json", "tokenizer.json", "special_tokens_map.json", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))


def mantissa(command: str, *words: object) -> dict[str, Any]:
    result: dict[str, Any] = json.loads(run([MANTISSA, command, "--json", *map(str, words)]).stdout)
    return result


def our_loss(model: Path, text: Path, context: int, *flags: object) -> float:
    return float(mantissa("eval", "--model", model, "--data", text, "--context", context, *flags)["loss"])


def load(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def their_loss(model: Any, tokenizer_folder: Path, text: Path, context: int) -> float:
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tokenizer_folder / "tokenizer.json"))
    ids = torch.tensor(tokenizer(text.read_bytes().decode(), add_special_tokens=False).input_ids)
    windows = ids.unfold(0, context + 1, context)
    with torch.no_grad():
        losses = [torch.nn.functional.cross_entropy(model(w[None, :-1]).logits[0].float(), w[1:]) for w in windows]
    return float(torch.stack(losses).mean())


def random_model(folder: Path, family: str, tokenizer: Path, **settings: object) -> Path:
    """With weights large enough that every part of the model changes its loss."""
    torch.manual_seed(0)
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "max_position_embeddings": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(family, vocab_size=448, pad_token_id=None, **(shape | heads | settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.06 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    shutil.copy(tokenizer, folder / "tokenizer.json")
    return folder


def split_text(text: Path, folder: Path, held_out_bytes: int | None = None) -> tuple[Path, Path]:
    """The first 90% of the lines, and the start of the rest."""
    lines = text.read_bytes().splitlines(keepends=True)
    cut = len(lines) * 9 // 10
    rest = b"".join(lines[cut:])[:held_out_bytes]
    (folder / "train.txt").write_bytes(b"".join(lines[:cut]))
    (folder / "held-out.txt").write_bytes(rest[: rest.rfind(b"\n") + 1])
    return folder / "train.txt", folder / "held-out.txt"
