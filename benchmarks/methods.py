"""Prints the table of docs/compressing.md: every method and format on GPT-2, on text that none of them has seen.

QAT also fits the model to the text. So that it has no such advantage, the other rows start from the same steps in FP32.
"""

import argparse
import math
import re
import shutil
import tempfile
from pathlib import Path

from models import GPT2, download, mantissa, split_text

CONTEXT, CALIBRATION_TOKENS, HELD_OUT_TOKENS = 512, 8192, 12288
TUNING = "--steps 60 --batch 2 --context 256 --lr 1e-4 --min-lr 1e-5 --warmup 5 --eval-tokens 1 --save-every 0"
# A word that starts with "qat" is a preset to train in, one with "kv" a cache, and the rest are flags of `quantize`.
ROWS = [
    *[f"--format {name}" for name in ("int8", "fp8", "mxfp8", "mxfp6", "nf4", "nvfp4", "mxfp4", "int4")],
    "--format int4 --asymmetric",
    *[f"--format {name} --method gptq" for name in ("int4", "nvfp4", "mxfp4")],
    "--format int4 --method awq",
    *[f"qat-{name}" for name in ("int8", "int4", "nvfp4", "mxfp4", "w4a8")],
    "--format fp8 --activations fp8",
    "--format int8 --activation-scale tensor",
    "--format int8 --activation-scale tensor --method smoothquant",
    "--format int4 --activations int4",
    "--format int4 --method atom",
    *[f"--sparse {score}" for score in ("magnitude", "wanda", "sparsegpt")],
    *[f"kv {name}" for name in ("fp8", "int8", "fp4", "kivi4", "kivi2")],
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a MB or so of prose")
    parser.add_argument("--only", default="", help="a regular expression for the rows to measure")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        training, held_out = split_text(arguments.text, scratch)
        calibration = ["--data", training, "--context", CONTEXT, "--calibration-tokens", CALIBRATION_TOKENS]
        measuring = ["--data", held_out, "--context", CONTEXT, "--eval-tokens", HELD_OUT_TOKENS]

        def tuned(precision: str, out: Path) -> Path:
            mantissa(
                "train",
                "--init",
                download(GPT2),
                "--data",
                training,
                "--precision",
                precision,
                "--out",
                out,
                *TUNING.split(),
            )
            return out / "model"

        base = tuned("fp32", scratch / "base")
        exact = mantissa("eval", "--model", base, *measuring)["loss"]
        print("| How | Bits | Perplexity | Loss over FP32's |\n|---|---|---|---|")
        print(f"| FP32 | 32 | {math.exp(exact):.2f} | |", flush=True)
        for row in filter(re.compile(arguments.only).search, ROWS):
            work = scratch / "row"
            if row.startswith("kv"):
                result = mantissa("eval", "--model", base, *measuring, "--kv-cache", row.split()[1])
                how, bits = f"--kv-cache {row.split()[1]}", 8 * result["kv_bytes_per_token"] / (2 * 12 * 768)
            else:
                source: list[object] = (
                    [tuned(row, work)] if row.startswith("qat") else [base, *row.split(), *calibration]
                )
                how, bits = row, mantissa("quantize", "--out", work / "packed", "--model", *source)["bits_per_weight"]
                result = mantissa("eval", "--model", work / "packed", *measuring)
                shutil.rmtree(work)
            print(f"| `{how}` | {bits:.2f} | {result['perplexity']:.2f} | {result['loss'] - exact:+.4f} |", flush=True)


if __name__ == "__main__":
    main()
