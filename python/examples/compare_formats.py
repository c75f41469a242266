"""Compares formats on a gated convolutional language model, which has no attention and exists only in this file."""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import mantissa

PRECISIONS = ["fp32", "mxfp8", "mxfp4-mxfp6", "nvfp4"]
WIDTH, KERNEL, CONTEXT, BATCH = 128, 8, 64, 12


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.mix = nn.Conv1d(WIDTH, WIDTH, KERNEL, padding=KERNEL - 1, groups=WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        past = self.mix(self.norm(x).transpose(1, 2))[..., : x.shape[1]].transpose(1, 2)
        gate, value = self.up(past).chunk(2, dim=-1)
        return x + self.down(functional.silu(gate) * value)


def new_model() -> nn.Module:
    model = nn.Sequential(nn.Embedding(256, WIDTH), *(Block() for _ in range(4)), nn.RMSNorm(WIDTH))
    model.add_module("head", nn.Linear(WIDTH, 256))
    return model


def windows_of(text: Tensor, count: int) -> Tensor:
    return text[torch.randint(len(text) - CONTEXT, (count, 1)) + torch.arange(CONTEXT + 1)]


def loss_of(model: nn.Module, windows: Tensor) -> Tensor:
    return functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def train(precision: str, seed: int, steps: int, text: Tensor, held_out: Tensor) -> dict[str, Any]:
    torch.manual_seed(seed)  # runs with one seed share their first weights and their batches, which pairs them
    model = mantissa.torch.convert(new_model(), precision, exclude=["head"], steps=steps)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for _ in range(steps):
        loss = loss_of(model, windows_of(text, BATCH))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    with torch.no_grad():
        val_loss = loss_of(model, held_out).item()
    print(f"{precision}, seed {seed}: validation loss {val_loss:.4f}", flush=True)
    return {"val_loss": val_loss, "losses": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file of a few thousand bytes or more")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("study"))
    args = parser.parse_args()
    text = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8).long()
    text, last_tenth = text.tensor_split([len(text) * 9 // 10])
    torch.manual_seed(0)
    held_out = windows_of(last_tenth, 256)

    runs = {
        name: [train(name, seed + 1, args.steps, text, held_out) for seed in range(args.seeds)] for name in PRECISIONS
    }
    for result in mantissa.compare_runs(runs, out=args.out)["results"][1:]:
        gap, interval = result["gap_percent"], result["interval_percent"]
        ends = f" ({interval[0]:+.2f}% to {interval[1]:+.2f}%)" if interval else ""
        print(f"{result['precision']}: " + ("diverged" if gap is None else f"{gap:+.2f}%{ends}"))
    print(f"The report is {args.out / 'report.html'}")


if __name__ == "__main__":
    main()
