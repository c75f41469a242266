"""The peer for pipelines: the same GPT-2 on two stages of `torch.distributed.pipelining`. Prints each step's ms."""

import argparse
import json
import time

import torch
from torch import Tensor, distributed, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional

from pytorch_step import Gpt, adamw


class Half(nn.Module):
    """Its head is not tied, which spares it the sum of that gradient."""

    def __init__(self, whole: Gpt, is_first: bool) -> None:
        super().__init__()
        middle = len(whole.body) // 2
        self.table = whole.tokens
        self.positions = whole.positions if is_first else None
        self.body = whole.body[:middle] if is_first else whole.body[middle:]

    def forward(self, x: Tensor) -> Tensor:
        if self.positions is None:
            return functional.linear(self.body(x), self.table)
        stream: Tensor = self.body(functional.embedding(x, self.table) + self.positions)
        return stream


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("layers", "heads", "width", "context", "batch", "micro_batch", "steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    half = Half(Gpt(args.layers, args.heads, args.width, args.context), rank == 0)
    stage = PipelineStage(half, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, args.batch // args.micro_batch, loss_of)
    optimizer = adamw(half)
    step_ms = []
    for _ in range(args.steps):
        start = time.perf_counter()
        ids = torch.randint(256, (args.batch, args.context))
        optimizer.zero_grad()
        schedule.step(ids) if rank == 0 else schedule.step(target=ids)
        nn.utils.clip_grad_norm_(half.parameters(), 1.0)
        optimizer.step()
        step_ms.append(1000 * (time.perf_counter() - start))
    if rank == 0:
        print(json.dumps({"version": torch.__version__, "step_ms": step_ms}))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
