"""Two ranks beside PyTorch's DDP and FSDP over Gloo, in alternating runs, and the memory that each stage saves."""

import argparse
import json
import os
import sys
from pathlib import Path
from statistics import median

from runs import run, train
from speed import SIZES, settled

PEERS = {"none": "ddp", "full": "fsdp"}
DEEP = {"layers": 24, "heads": 8, "width": 512, "context": 16, "batch": 4, "steps": 3, "eval_tokens": 64}


def compare_speed(size: str, data: Path, rounds: int) -> None:
    flags = {**SIZES[size], "data": data, "threads": 1}
    peer_command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    peer_command += [str(Path(__file__).with_name("pytorch_step.py"))]
    peer_command += [f"--{name}={value}" for name, value in flags.items()]
    for stage, wrapper in PEERS.items():
        theirs, ours = [], []
        for _ in range(rounds):
            peer = json.loads(run([*peer_command, f"--wrapper={wrapper}"]).stdout)
            theirs.append(settled(peer["step_ms"]))
            own = train(2, precision="fp32", shard=stage, eval_tokens=1, save_every=0, **flags)
            ours.append(settled([step["step_ms"] for step in own.steps]))
        ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
        print(
            f"| {size} | `{stage}` | {median(ours):.1f} | {wrapper.upper()} {peer['version']} | {median(theirs):.1f} "
            f"| {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |"
        )


def compare_memory(data: Path) -> None:
    """The launcher's resident peak is that of its largest rank, from the start through a checkpoint and the export."""
    alone = 0
    for ranks, stage in [(1, "full"), (4, "none"), (4, "optimizer"), (4, "gradients"), (4, "full")]:
        own = train(ranks, data=data, precision="bf16", shard=stage, **DEEP)
        resident = own.process.peak_resident_bytes
        alone = alone or resident
        allocated = own.summary["peak_bytes_per_rank"]
        print(f"| {ranks} | `{stage}` | {allocated / 1e6:,.0f} | {resident / 1e6:,.0f} | {resident / alone:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a plain text file")
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print("| Model | `--shard` | Our step, ms | Peer | Its step, ms | Our speed over it (range) |\n" + "|---" * 6 + "|")
    for size in args.sizes:
        compare_speed(size, args.data, args.rounds)
    print("\n| Ranks | `--shard` | Allocator's peak, MB | Peak resident, MB | Of one rank's |\n" + "|---" * 5 + "|")
    compare_memory(args.data)


if __name__ == "__main__":
    main()
