"""Time and memory with ten times the data, the steps or the context, beside the growth of the work."""

import argparse
import tempfile
from pathlib import Path

from runs import train

WIDTH, CONTEXT, STEPS = 128, 64, 100


def products_per_window(context: int) -> float:
    """Of one block's forward pass: its linear layers, and causal attention's two products."""
    return context * WIDTH * (12 * WIDTH + context)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a plain text file")
    parser.add_argument("--precision", default="mxfp4-mxfp6")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        usual, tenfold = Path(scratch) / "usual.txt", Path(scratch) / "tenfold.txt"
        usual.write_bytes(arguments.data.read_bytes() * 10)
        with tenfold.open("wb") as file:
            file.writelines(usual.read_bytes() for _ in range(10))
        base = {"data": usual, "width": WIDTH, "context": CONTEXT, "steps": STEPS, "batch": 4}
        changes: list[tuple[dict[str, object], float]] = [
            ({"data": tenfold}, 1),
            ({"steps": 10 * STEPS}, 10),
            ({"context": 10 * CONTEXT}, products_per_window(10 * CONTEXT) / products_per_window(CONTEXT)),
        ]
        print("| Ten times the | Work | Time | Peak in tensors | Peak resident |\n|---|---|---|---|---|")
        for change, work in changes:
            before, after = (
                train(1, precision=arguments.precision, eval_tokens=1, **flags) for flags in (base, base | change)
            )
            ratios = [
                work,
                after.process.seconds / before.process.seconds,
                after.summary["peak_bytes_per_rank"] / before.summary["peak_bytes_per_rank"],
                after.process.peak_resident_bytes / before.process.peak_resident_bytes,
            ]
            print("|", *change, "|", " | ".join(f"{ratio:.2f}" for ratio in ratios), "|", flush=True)


if __name__ == "__main__":
    main()
