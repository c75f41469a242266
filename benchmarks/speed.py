"""Step time and peak memory beside PyTorch's eager mode in its faster precision, in alternating runs."""

import argparse
import json
import sys
from pathlib import Path
from statistics import median

from runs import run, train

SIZES = {
    "small": {"layers": 4, "heads": 4, "width": 128, "context": 64, "batch": 12, "steps": 90},
    "medium": {"layers": 6, "heads": 6, "width": 384, "context": 256, "batch": 8, "steps": 6},
}
# Without BF16 instructions, autocast is several times slower than FP32.
HAS_BF16 = bool({"avx512_bf16", "amx_bf16"} & set(Path("/proc/cpuinfo").read_text().split()))
PEERS = {"PyTorch fp32": [], **({"PyTorch bf16": ["--autocast"]} if HAS_BF16 else {})}


def settled(step_ms: list[float]) -> float:
    """The median without the first third, in which both programs warm up."""
    return median(step_ms[len(step_ms) // 3 :])


def compare(size: str, data: Path, precisions: list[str], rounds: int, threads: int) -> None:
    flags = {**SIZES[size], "data": data, "threads": threads}
    peer_command = [sys.executable, str(Path(__file__).with_name("pytorch_step.py"))]
    peer_command += [f"--{name}={value}" for name, value in flags.items()]
    times: dict[str, list[float]] = {name: [] for name in [*PEERS, *precisions]}
    peaks: dict[str, list[int]] = {name: [] for name in times}
    for _ in range(rounds):
        for name, extra in PEERS.items():
            peer = run(peer_command + extra)
            times[name].append(settled(json.loads(peer.stdout)["step_ms"]))
            peaks[name].append(peer.peak_resident_bytes)
        for precision in precisions:
            ours = train(1, precision=precision, eval_tokens=1, save_every=0, **flags)
            times[precision].append(settled([step["step_ms"] for step in ours.steps]))
            peaks[precision].append(ours.process.peak_resident_bytes)

    fastest = min(PEERS, key=lambda name: median(times[name]))
    print(f"\n{size}, {threads} threads, {rounds} rounds, PyTorch {json.loads(peer.stdout)['version']}\n")
    print(
        f"| | Step, ms | Speed over PyTorch (range) | Time over {precisions[0]}'s | Peak resident, MB | Of PyTorch's |"
    )
    print("|---" * 6 + "|")
    for name, own in times.items():
        ratios = [theirs / mine for theirs, mine in zip(times[fastest], own, strict=True)]
        cost = median(mine / first for mine, first in zip(own, times[precisions[0]], strict=True))
        peak = median(peaks[name])
        print(
            f"| {name} | {median(own):.1f} | {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
            f"| {cost:.2f} | {peak / 1e6:.0f} | {peak / median(peaks[fastest]):.2f} |"
        )
    idle = [train(1, precision="fp32", eval_tokens=1, **{**flags, "steps": 0}).process.seconds for _ in range(rounds)]
    print(f"\nStart-up, one validation window and saving: {median(idle):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a plain text file")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16", "fp16", "fp8-delayed", "mxfp4-mxfp6"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    for size in args.sizes:
        compare(size, args.data, args.precisions, args.rounds, args.threads)


if __name__ == "__main__":
    main()
