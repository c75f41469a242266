"""The peer of `mantissa_step`, under torch.compile and BF16 autocast. Prints tokens a second and peak bytes.

Its residual stream is in BF16, as in our fast presets, because that is faster than autocast's FP32 stream.
"""

import argparse
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pytorch_llama import Llama
from pytorch_step import Gpt, adamw

Loss = Callable[[Tensor, Tensor], Tensor]


class Size(NamedTuple):
    build: Callable[[int, int], Gpt | Llama]  # from the context and the vocabulary
    context: int
    vocab: int  # padded for the tensor cores, as ours is
    step_tokens: int
    timed_steps: int


MODELS = {
    "tiny": Size(lambda *ends: Gpt(1, 2, 32, *ends), 16, 264, 16, 5),
    "gpt2-124m": Size(lambda *ends: Gpt(12, 12, 768, *ends), 1024, 50304, 524288, 3),
    "llama-1.5b": Size(lambda *ends: Llama(28, 12, 2, 1536, 8960, *ends), 1024, 151936, 524288, 1),
}


def compiled_loss(model: Gpt | Llama) -> Loss:
    if isinstance(model, Gpt):
        model.body.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
        loss: Loss = torch.compile(lambda x, y: functional.cross_entropy(model(x).flatten(0, 1), y.flatten()))
        return loss
    # Block by block, as torchtitan does, since the whole model takes minutes to compile.
    for block in model.blocks:
        block.compile()
    head = torch.compile(lambda x, targets: functional.cross_entropy(model.logits(x).flatten(0, 1), targets.flatten()))
    return lambda ids, targets: head(model.stream(ids), targets)


class Trainer:
    def __init__(self, size: Size, micro_batch: int, fp8: bool, device: str) -> None:
        with torch.device(device):
            self.model = size.build(size.context, size.vocab)
        if fp8:
            from torchao.float8 import convert_to_float8_training

            convert_to_float8_training(self.model)
        self.optimizer = adamw(self.model)
        self.loss = compiled_loss(self.model)
        passes = math.ceil(size.step_tokens / (micro_batch * size.context))
        self.batch = torch.randint(size.vocab, (passes, 2, micro_batch, size.context), device=device)

    def tokens_per_second(self, steps: int, passes: int | None = None) -> float:
        batch = self.batch[:passes]
        start = time.perf_counter()
        for _ in range(steps):
            self.optimizer.zero_grad()
            for inputs, targets in batch:
                with torch.autocast(batch.device.type, torch.bfloat16):
                    loss = self.loss(inputs, targets)
                torch.autograd.backward(loss / len(batch))
            norm = nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
        if not norm.isfinite():
            raise SystemExit("the gradient is not finite, and such values take less time")
        return int(batch[:, 0].numel()) * steps / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("micro_batch", type=int)
    parser.add_argument("--fp8", action="store_true", help="use torchao's FP8 in the blocks' linear layers")
    parser.add_argument("--passes", type=int, help="shorten each step to this many passes")
    args = parser.parse_args()
    size = MODELS[args.model]
    device = "cuda" if torch.cuda.is_available() or args.model != "tiny" else "cpu"
    trainer = Trainer(size, args.micro_batch, args.fp8, device)
    trainer.tokens_per_second(steps=3, passes=2)  # compiles
    print(round(trainer.tokens_per_second(size.timed_steps, args.passes)), torch.cuda.max_memory_allocated())


if __name__ == "__main__":
    main()
