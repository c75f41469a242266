"""Prints the table of docs/compressing.md: every method and format on GPT-2, by its divergence on unseen text."""

import argparse
import re
import shutil
import tempfile
from pathlib import Path

from models import GPT2, download, mantissa, split_text

CONTEXT, CALIBRATION_TOKENS, HELD_OUT_TOKENS = 512, 8192, 4096
CACHED_VALUES_PER_TOKEN = 2 * 12 * 768
# The flags of `quantize`, or of `eval` for a cache.
ROWS = [
    *[f"--format {name}" for name in ("int8", "fp8", "mxfp8", "mxfp6", "nf4", "nvfp4", "mxfp4", "int4")],
    "--format int4 --asymmetric",
    *[f"--format int4 --method {method}" for method in ("awq", "gptq", "yaqa")],
    "--format fp8 --activations fp8",
    "--format int8 --activation-scale tensor",
    "--format int8 --activation-scale tensor --method smoothquant",
    "--format int4 --activations int4",
    "--format int4 --method atom",
    *[f"--sparse {score}" for score in ("magnitude", "wanda", "sparsegpt")],
    *[f"--kv-cache {name}" for name in ("fp8", "int8", "fp4", "kivi4", "kivi2")],
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a MB or so of prose")
    parser.add_argument("--only", default="", help="a regular expression for the rows to measure")
    arguments = parser.parse_args()
    model = download(GPT2)
    with tempfile.TemporaryDirectory() as temporary:
        packed = Path(temporary) / "packed"
        training, held_out = split_text(arguments.text, Path(temporary))
        calibration = ["--data", training, "--context", CONTEXT, "--calibration-tokens", CALIBRATION_TOKENS]
        measuring = ["--reference", model, "--data", held_out, "--context", CONTEXT, "--eval-tokens", HELD_OUT_TOKENS]
        print("| Flags | Bits | KL divergence | Same likeliest token |\n|---|---|---|---|")
        for row in filter(re.compile(arguments.only).search, ROWS):
            if row.startswith("--kv-cache"):
                result = mantissa("eval", "--model", model, *measuring, *row.split())
                bits = 8 * result["kv_bytes_per_token"] / CACHED_VALUES_PER_TOKEN
            else:
                flags = [*row.split(), *(calibration if re.search("method|wanda|sparsegpt", row) else [])]
                bits = mantissa("quantize", "--model", model, "--out", packed, *flags)["bits_per_weight"]
                result = mantissa("eval", "--model", packed, *measuring)
                shutil.rmtree(packed)
            print(
                f"| `{row}` | {bits:.2f} | {result['kl']:.3g} | {result['top1_agreement']:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
