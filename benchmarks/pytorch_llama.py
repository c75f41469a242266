"""The Llama of `mantissa_step` in PyTorch, with fused projections and a tied head."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int, mlp_width: int) -> None:
        super().__init__()
        self.heads = [heads, kv_heads, kv_heads]
        self.attention_norm = nn.RMSNorm(width, 1e-5)
        self.qkv = nn.Linear(width, sum(self.heads) * width // heads, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, 1e-5)
        self.gate_up = nn.Linear(width, 2 * mlp_width, bias=False)
        self.down = nn.Linear(mlp_width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(-1, (sum(self.heads), -1)).split(self.heads, 2)
        heads = (part.transpose(1, 2) for part in (rotated(query, cos, sin), rotated(key, cos, sin), value))
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        result: Tensor = x + self.down(functional.silu(gate) * up)
        return result


class Llama(nn.Module):
    def __init__(
        self, layers: int, heads: int, kv_heads: int, width: int, mlp_width: int, context: int, vocab: int
    ) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(vocab, width))
        self.blocks = nn.ModuleList(Block(width, heads, kv_heads, mlp_width) for _ in range(layers))
        self.norm = nn.RMSNorm(width, 1e-5)
        pairs = width // heads // 2
        angles = torch.arange(context)[:, None, None] * 1e4 ** (-torch.arange(pairs) / pairs)
        self.cos, self.sin = angles.cos(), angles.sin()
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def stream(self, ids: Tensor) -> Tensor:
        x = functional.embedding(ids, self.tokens).bfloat16()
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return x

    def logits(self, stream: Tensor) -> Tensor:
        return functional.linear(self.norm(stream), self.tokens)
