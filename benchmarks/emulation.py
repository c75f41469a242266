"""Step time beside torchao's emulated FP8 and MXFP8, and of our MXFP4 + MXFP6 recipe beside the published one."""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from runs import run, train
from speed import SIZES, settled

Flags = dict[str, object]


def step_times(precision: str, flags: Flags) -> list[float]:
    return [step["step_ms"] for step in train(1, precision=precision, eval_tokens=1, save_every=0, **flags).steps]


def ours(precision: str, flags: Flags) -> float:
    return settled(step_times(precision, flags))


def ours_at_the_end(precision: str, flags: Flags) -> float:
    """The last tenth of a run, which is where the pull works."""
    times = step_times(precision, flags)
    return median(times[len(times) * 9 // 10 :])


def torchao(format_name: str, flags: Flags) -> float:
    command = [sys.executable, str(Path(__file__).with_name("pytorch_step.py")), f"--emulate={format_name}"]
    return settled(
        json.loads(run([*command, *(f"--{name}={value}" for name, value in flags.items())]).stdout)["step_ms"]
    )


PAIRS: dict[str, tuple[Callable[[Flags], float], Callable[[Flags], float]]] = {
    "`fp8-current` | torchao's FP8": (partial(ours, "fp8-current"), partial(torchao, "fp8")),
    "`mxfp8` | torchao's MXFP8": (partial(ours, "mxfp8"), partial(torchao, "mxfp8")),
    "`mxfp4-mxfp6-plus` | `mxfp4-mxfp6`": (
        partial(ours_at_the_end, "mxfp4-mxfp6-plus"),
        partial(ours_at_the_end, "mxfp4-mxfp6"),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a plain text file")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    print("| Model | Preset | Peer | Step, ms | The peer's | Speed over the peer |\n|---|---|---|---|---|---|")
    for size in args.sizes:
        flags: Flags = {**SIZES[size], "steps": SIZES[size]["steps"] // 2, "data": args.data, "threads": args.threads}
        for label, (own, peer) in PAIRS.items():
            mine, theirs = zip(*[(own(flags), peer(flags)) for _ in range(args.rounds)], strict=True)
            ratios = [b / a for a, b in zip(mine, theirs, strict=True)]
            print(
                f"| {size} | {label} | {median(mine):.1f} | {median(theirs):.1f} "
                f"| {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |",
                flush=True,
            )


if __name__ == "__main__":
    main()
