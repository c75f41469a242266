"""Checks the command against other people's code: transformers, PyTorch's AdamW, TensorBoard and ml_dtypes."""

import math
import tempfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pytorch_step import adamw
from runs import MANTISSA, run, train

STEPS, WARMUP, CONTEXT = 12, 3, 64
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
SHAPE = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 352, "pad_token_id": None}
MODELS: dict[str, dict[str, Any]] = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": GROUPED | {"rope_parameters": LLAMA3_ROPE},
    "qwen3": GROUPED | {"head_dim": 64, "rope_parameters": {"rope_type": "yarn", "factor": 4.0}},
    "gemma3_text": GROUPED | {"head_dim": 64, "sliding_window": 20, "sliding_window_pattern": 2},
    "mistral": GROUPED | {"sliding_window": 20},
    "phi3": GROUPED | {"sliding_window": 20},
    "smollm3": GROUPED,
    "mixtral": GROUPED | {"num_local_experts": 12},
    "qwen3_moe": GROUPED | {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40},
}
ELEMENTS = {
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def check(what: str, difference: float, limit: float) -> None:
    print(f"{what}: {difference:.2g}")
    if not difference <= limit:
        raise SystemExit(f"that is over the limit of {limit}")


def loss_of(model: torch.nn.Module, window: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(model(window[None, :-1]).logits[0], window[1:])


def learning_rate(step: int) -> float:
    if step <= WARMUP:
        return 1e-3 * step / WARMUP
    return 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2


def check_training(family: str, folder: Path) -> None:
    """The data is exactly one window, so both sides see the same batches."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, max_position_embeddings=CONTEXT, bos_token_id=None, eos_token_id=None, **SHAPE, **MODELS[family]
    )
    automatic: Any = transformers.AutoModelForCausalLM
    model = automatic.from_config(config)
    model.save_pretrained(folder / "start")
    window = torch.randint(256, (CONTEXT + 1,))
    text = folder / "window.txt"
    text.write_bytes(bytes(window.tolist()))
    ours = train(
        2,
        init=folder / "start",
        data=text,
        val_data=text,
        precision="fp32",
        steps=STEPS,
        warmup=WARMUP,
        balance_loss=0,
        out=folder / "run",
    )

    optimizer = adamw(model)
    gaps = []
    for line in ours.steps:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(line["step"])
        optimizer.zero_grad()
        loss = loss_of(model, window)
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        gaps.append(abs(loss.item() - line["loss"]))
    check(f"{family}, largest difference in {len(gaps)} losses", max(gaps), 1e-4)

    saved, report = automatic.from_pretrained(folder / "run" / "model", output_loading_info=True)
    check(f"{family}, complaints on loading our model", sum(len(found) for found in report.values()), 0)
    check(f"{family}, its loss there", abs(loss_of(saved, window).item() - ours.summary["val_loss"]), 1e-4)

    events = EventAccumulator(str(folder / "run")).Reload().Scalars("loss")
    wrong = sum(event.value != line["loss"] for event, line in zip(events, ours.steps, strict=True))
    check(f"{family}, losses that TensorBoard reads otherwise", wrong, 0)


def check_casts(folder: Path) -> None:
    """On every float whose low 12 bits are 0 or next to it, which takes in every midpoint."""
    patterns = (np.arange(1 << 20, dtype=np.uint32) << 12)[:, None] + np.array([0, 1, 0xFFF], dtype=np.uint32)
    values = patterns.view(np.float32)
    values = values[np.isfinite(values)]
    save_file({"x": values}, folder / "in.safetensors")
    for name, dtype in ELEMENTS.items():
        run([MANTISSA, "cast", "--format", name, f"--in={folder}/in.safetensors", f"--out={folder}/out.safetensors"])
        largest = math.inf if name in ("bf16", "fp16") else float(ml_dtypes.finfo(dtype).max)
        with np.errstate(over="ignore"):
            expected = np.clip(values, -largest, largest).astype(dtype).astype(np.float32)
        wrong = load_file(folder / "out.safetensors")["x"].view(np.uint32) != expected.view(np.uint32)
        check(f"{name}, casts of {len(values)} that differ from ml_dtypes", int(wrong.sum()), 0)


def main() -> None:
    for family in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            check_training(family, Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        check_casts(Path(folder))


if __name__ == "__main__":
    main()
