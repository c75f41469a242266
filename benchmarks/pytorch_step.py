"""The peer: eager training of the same GPT-2, with fused attention and AdamW. Prints each step's ms."""

import argparse
import json
import os
import time
from pathlib import Path

import torch
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class Gpt(nn.Module):
    def __init__(self, layers: int, heads: int, width: int, context: int, vocab: int = 256) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(vocab, width))
        self.positions = nn.Parameter(torch.empty(context, width))
        self.body = nn.Sequential(*(Block(width, heads) for _ in range(layers)), nn.LayerNorm(width))
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        return functional.linear(self.body(functional.embedding(ids, self.tokens) + self.positions), self.tokens)


def adamw(model: nn.Module) -> torch.optim.AdamW:
    matrices = [p for p in model.parameters() if p.dim() >= 2]
    vectors = [p for p in model.parameters() if p.dim() < 2]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99), fused=True)


def spread(model: Gpt, wrapper: str) -> nn.Module:
    """Over the ranks that `torchrun` started."""
    distributed.init_process_group("gloo")
    if wrapper == "ddp":
        copied: nn.Module = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        return copied
    mesh = distributed.device_mesh.init_device_mesh("cpu", (distributed.get_world_size(),))
    for module in [*model.body[:-1], model]:
        fully_shard(module, mesh=mesh)
    return model


def emulate(model: Gpt, format_name: str) -> None:
    """Gives the blocks' linear layers torchao's rounding, with FP32 products."""
    if format_name == "fp8":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(model.body, config=Float8LinearConfig(emulate=True))
        return
    from torchao.prototype.moe_training import mxfp8_linear as mx

    # Its MXFP8Linear insists on a CUDA kernel in backward, so this asks its autograd function for the plain ones.
    settings = [*[torch.float8_e4m3fn] * 3, 32, mx.KernelPreference.EMULATED]
    settings += [mx.MXFP8Dim0CastKernelChoice.TORCH, mx.MXFP8Dim1CastKernelChoice.TORCH]
    settings += [mx.ScaleCalculationMode.RCEIL, False]
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.forward = lambda x, own=layer: mx.mx_mm.apply(x, own.weight, *settings) + own.bias


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    for name in ("layers", "heads", "width", "context", "batch", "steps", "threads"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--wrapper", choices=["ddp", "fsdp"])
    parser.add_argument("--emulate", choices=["fp8", "mxfp8"])
    parser.add_argument("--autocast", action="store_true", help="compute in BF16")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    text = torch.frombuffer(bytearray(args.data.read_bytes()), dtype=torch.uint8)
    gpt = Gpt(args.layers, args.heads, args.width, args.context)
    if args.emulate:
        emulate(gpt, args.emulate)
    model = spread(gpt, args.wrapper) if args.wrapper else gpt
    share = args.batch // int(os.environ.get("WORLD_SIZE", 1))
    optimizer = adamw(model)
    step_ms = []
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        optimizer.param_groups[0]["lr"] = optimizer.param_groups[1]["lr"] = 1e-3 * min(step / 100, 1)
        firsts = torch.randint(len(text) - args.context, (share, 1))
        windows = text[firsts + torch.arange(args.context + 1)].long()
        with torch.autocast("cpu", torch.bfloat16, enabled=args.autocast):
            loss = functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        loss.item()
        step_ms.append(1000 * (time.perf_counter() - start))
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps({"version": torch.__version__, "step_ms": step_ms}))
    if args.wrapper:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
