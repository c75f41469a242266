"""Our GGUF files in llama.cpp, whose programs must be on the PATH."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file

from models import mantissa, split_text
from runs import MANTISSA, run

Check = tuple[bool, str]
PROMPT = "In 1789, the people of Paris"
K_QUANTS = ["q3_k_m", "q4_k_m", "q5_k_m", "q6_k"]


def llama(program: str, *words: object) -> subprocess.CompletedProcess[bytes]:
    command = [f"llama-{program}", *map(str, words)]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)


def export(model: Path, kind: str, out: Path, *flags: object) -> Path:
    mantissa("export", "--model", model, "--gguf", kind, "--out", out, *flags)
    return out


def record_logits(file: Path, text: Path, logits: Path) -> float:
    log = llama("perplexity", "-m", file, "-f", text, "-c", 512, "--chunks", 12, "--kl-divergence-base", logits)
    return float(re.findall(rb"Final estimate: PPL = ([\d.]+)", log.stdout + log.stderr)[0])


def quality(file: Path, logits: Path) -> tuple[float, float]:
    """The perplexity, and the KL divergence from those logits, which luck moves far less."""
    log = llama("perplexity", "-m", file, "-c", 512, "--kl-divergence-base", logits, "--kl-divergence")
    found = dict(re.findall(rb"Mean +(PPL\(Q\)|KLD) *: *([\d.]+)", log.stdout + log.stderr))
    return float(found[b"PPL(Q)"]), float(found[b"KLD"])


def tensor_bytes(file: Path) -> int:
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(file).tensors)


def greedy_text(name: str, model: Path, kind: str, scratch: Path) -> Check:
    command = [MANTISSA, "generate", "--model", str(model), "--prompt", PROMPT, "--temperature", "0", "--tokens", "24"]
    ours = subprocess.run(command, capture_output=True, check=True).stdout
    file = export(model, kind, scratch / "greedy.gguf")
    theirs = llama(
        "completion",
        "-m",
        file,
        "-p",
        PROMPT,
        "-c",
        256,
        "-n",
        24,
        "--temp",
        0,
        "-no-cnv",
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "-fa",
        "off",
    ).stdout
    same = theirs.replace(b" [end of text]", b"").strip() == ours.strip()
    return same, f"llama.cpp's greedy text from {name} in {kind}" + ("" if same else f": {theirs!r} and {ours!r}")


def k_quants(name: str, model: Path, text: Path, scratch: Path) -> Iterator[Check]:
    training, held_out = split_text(text, scratch)
    full = export(model, "f16", scratch / "f16.gguf")
    logits = scratch / "logits"
    exact = record_logits(full, held_out, logits)
    for kind in K_QUANTS:
        llama("quantize", full, scratch / "theirs.gguf", kind.upper())
        peer, peer_divergence = quality(scratch / "theirs.gguf", logits)
        calibration = ["--data", training, "--calibration-tokens", 8192]
        for flags in ([], calibration) if kind == K_QUANTS[0] else ([],):
            ours = export(model, kind, scratch / "ours.gguf", *flags)
            (own, divergence), size = quality(ours, logits), tensor_bytes(ours) / tensor_bytes(scratch / "theirs.gguf")
            yield (
                divergence <= 1.01 * peer_divergence and size <= 1,
                (
                    f"{name} in {kind}{' with --data' if flags else ''}: perplexity {own:.2f}, "
                    f"llama-quantize's {peer:.2f}, f16's {exact:.2f}; "
                    f"KL {divergence:.4f} and {peer_divergence:.4f}; {size:.3f} of its size"
                ),
            )


def kept_codes(model: Path, scratch: Path) -> Iterator[Check]:
    for recipe, kind in {"int4": "q4_0", "int4 --asymmetric": "q4_1", "int8": "q8_0", "mxfp4": "mxfp4"}.items():
        packed, plain = scratch / f"packed-{kind}", scratch / f"plain-{kind}"
        mantissa("quantize", "--model", model, "--out", packed, "--format", *recipe.split())
        run([MANTISSA, "merge", "--model", str(packed), "--out", str(plain)])
        file = export(packed, kind, scratch / "kept.gguf")
        tensor = next(t for t in gguf.GGUFReader(file).tensors if t.name == "blk.1.ffn_down.weight")
        expected = load_file(plain / "model.safetensors")["model.layers.1.mlp.down_proj.weight"]
        error = np.abs(gguf.dequantize(tensor.data, tensor.tensor_type) - expected).max() / np.abs(expected).max()
        llama("completion", "-m", file, "-p", PROMPT, "-n", 2, "-no-cnv")
        yield bool(error < 2e-3), f"{recipe} as {kind} loads, and differs by {error:.1e} of the largest weight"


def gguf_files(published: dict[str, Path], tiny: dict[str, Path], text: Path, scratch: Path) -> Iterator[Check]:
    # A random model's likeliest tokens are too close together for 16 bits.
    for name, model in (published | tiny).items():
        yield greedy_text(name, model, "f16" if name in published else "f32", scratch)
    yield from kept_codes(tiny["llama"], scratch)
    for name, model in published.items():
        yield from k_quants(name, model, text, scratch)
