"""How much of rounding's loss quantisation-aware training wins back, beside the same steps in FP32."""

import argparse
import tempfile
from pathlib import Path

from models import mantissa, our_loss, split_text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for seed in range(1, arguments.seeds + 1):
        with tempfile.TemporaryDirectory() as temporary:
            scratch = Path(temporary)
            training, held_out = split_text(arguments.text, scratch)
            data = ["--data", training, "--val-data", held_out, "--eval-tokens", 0, "--seed", seed]
            mantissa("train", *data, "--precision", "fp32", "--out", scratch / "base")
            tuning = [*data, "--init", scratch / "base" / "model", "--steps", 500, "--lr", 1e-4, "--warmup", 0]
            validated, packed = {}, {}
            for precision in ("fp32", "qat-int4"):
                out = scratch / precision
                validated[precision] = mantissa("train", *tuning, "--precision", precision, "--out", out)["val_loss"]
                mantissa("quantize", "--model", out / "model", "--format", "int4", "--out", out / "int4")
                packed[precision] = our_loss(out / "int4", held_out, 64)
        exact, rounded, trained = validated["fp32"], packed["fp32"], packed["qat-int4"]
        print(
            f"seed {seed}: FP32 {exact:.4f}, rounded {rounded:.4f}, QAT {trained:.4f};",
            f"wins back {(rounded - trained) / (rounded - exact):.0%};",
            f"the export is {abs(trained - validated['qat-int4']):.1e} from the run's validation",
            flush=True,
        )


if __name__ == "__main__":
    main()
