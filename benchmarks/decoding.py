"""Decoding speed on SmolLM2-135M: beside llama.cpp, by batch and format, with shared prompts and packed caches."""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from runs import MANTISSA, run
from served import Server

GROUPS = ["--group-size", "32"]
BYTE_INPUTS = ["--activations", "int8", "--activation-scale", "group"]
FOLDERS = {
    "int8": ["--format", "int8", "--head", "int8"],
    "int8, int8 inputs": ["--format", "int8", "--head", "int8", *BYTE_INPUTS],
    "int4": ["--format", "int4", "--head", "int4", *GROUPS],
    "int4, int8 inputs": ["--format", "int4", "--head", "int4", *GROUPS, *BYTE_INPUTS],
}
# GGUF's q4_0 keeps the head in eight bits.
AS_Q4_0 = {"int4, int8 inputs and head": ["--format", "int4", "--head", "int8", *GROUPS, *BYTE_INPUTS]}
Measure = Callable[[], float]


def in_turns(measures: dict[str, Measure], rounds: int) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = {name: [] for name in measures}
    for _ in range(rounds):
        for name, measure in measures.items():
            figures[name].append(measure())
    return figures


def ratio(over: list[float], under: list[float]) -> str:
    each = [a / b for a, b in zip(over, under, strict=True)]
    return f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})"


def report(figures: dict[str, list[float]]) -> None:
    """Each median, and its ratio to the first."""
    first = next(iter(figures.values()))
    for name, each in figures.items():
        print(f"  {name}: {statistics.median(each):.4g}, {ratio(each, first)}", flush=True)


def generate(model: Path, prompts: list[str], tokens: int, *flags: object, temperature: float = 0) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        file.writelines(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
        file.flush()
        words = ["--model", model, "--prompts", file.name, "--tokens", tokens, "--temperature", temperature, *flags]
        command = [MANTISSA, "generate", "--json", "--ignore-end", "--device", "cpu", *map(str, words)]
        result: dict[str, Any] = json.loads(run(command).stdout)
        return result


class Bench:
    def __init__(self, model: Path, text: Path, scratch: Path, rounds: int) -> None:
        from tokenizers import Tokenizer

        self.model, self.scratch, self.rounds = model, scratch, rounds
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self.ids: list[int] = self.tokenizer.encode(text.read_text()[:400_000]).ids

    def prompts(self, count: int, length: int) -> list[str]:
        return [self.tokenizer.decode(self.ids[index * length :][:length]) for index in range(count)]

    def packed(self, name: str) -> Path:
        folder = self.scratch / name
        if not folder.exists():
            run([MANTISSA, "quantize", "--model", str(self.model), *(FOLDERS | AS_Q4_0)[name], "--out", str(folder)])
        return folder

    def rate(self, folder: Path, batch: int, length: int, tokens: int, *flags: object) -> Measure:
        # All prompts take one pass, so that only decoding is timed.
        whole = ["--pass-tokens", batch * (length + 8)]
        return lambda: float(generate(folder, self.prompts(batch, length), tokens, *whole, *flags)["tokens_per_s"])

    def peer(self, program: Path) -> None:
        gguf = self.scratch / "q4_0.gguf"
        ours = {name: self.packed(name) for name in ("int4, int8 inputs", *AS_Q4_0)}
        run([MANTISSA, "export", "--model", str(self.model), "--gguf", "q4_0", "--out", str(gguf)])

        def theirs(batch: int, length: int, tokens: int, key: str) -> Measure:
            words = ["-m", gguf, "-c", 8192, "-t", 2, "-npp", length, "-ntg", tokens, "-npl", batch]
            command = [str(program), *map(str, words), "--output-format", "jsonl"]
            return lambda: float(json.loads(run(command).stdout.strip().splitlines()[-1])[key])

        for batch, length in ((1, 16), (1, 512), (8, 16)):
            print(f"tokens a second, {batch} at once, after prompts of {length}")
            measures = {name: self.rate(folder, batch, length, 128, "--threads", 2) for name, folder in ours.items()}
            report(in_turns({"llama.cpp": theirs(batch, length, 128, "speed_tg")} | measures, self.rounds))

        def prefill(folder: Path) -> float:
            result = generate(folder, self.prompts(1, 512), 1, "--threads", 2, "--pass-tokens", 1024)
            return len(result["results"][0]["prompt_ids"]) / float(result["first_token_s"])

        print("tokens a second of a prompt of 512")
        measures = {name: partial(prefill, folder) for name, folder in ours.items()}
        report(in_turns({"llama.cpp": theirs(1, 512, 1, "speed_pp")} | measures, self.rounds))

    def batch(self) -> None:
        print("tokens a second in FP32")
        report(in_turns({f"{batch} at once": self.rate(self.model, batch, 16, 48) for batch in (1, 8)}, self.rounds))

    def prefix(self) -> None:
        print("seconds to the first token of a prompt of 2,000, in FP32")
        ends = (self.ids[first : first + 200] for first in range(2000, len(self.ids), 200))
        with Server(self.model) as server:

            def seconds(prompt: list[int]) -> float:
                return server.timed({"prompt": prompt, "max_tokens": 1})

            seconds(self.ids[:1800])
            measures: dict[str, Measure] = {
                "90% shared": lambda: seconds(self.ids[:1800] + next(ends)),
                "cold": lambda: seconds(next(ends) + self.ids[:1800]),
            }
            report(in_turns(measures, self.rounds))

    def caches(self) -> None:
        print("tokens a second after a prompt of 2,000, with int4 weights and int8 inputs")
        folder, formats = self.packed("int4, int8 inputs"), ("bf16", "fp8", "int8", "fp4", "kivi4", "kivi2")
        report(in_turns({name: self.rate(folder, 1, 2000, 64, "--kv-cache", name) for name in formats}, self.rounds))

    def copying(self) -> None:
        passage = self.prompts(1, 200)[0]
        prompt = [f"{passage}\n\nHere is the same passage again:\n\n{passage[:60]}"]
        for name, folder in (("fp32", self.model), ("int4, int8 inputs", self.packed("int4, int8 inputs"))):
            lookup = generate(folder, prompt, 150, "--draft", "lookup")
            print(f"tokens a second when {name} copies its prompt; {lookup['tokens_per_pass']:.2f} tokens a pass")

            def rate(*flags: str, own: Path = folder) -> Measure:
                return lambda: float(generate(own, prompt, 150, *flags)["tokens_per_s"])

            report(in_turns({"plain": rate(), "lookup": rate("--draft", "lookup")}, self.rounds))

    def crossover(self, plot: Path) -> None:
        from matplotlib import pyplot

        batches = [1, 2, 4, 8, 16, 32, 64]
        formats = {"fp32": (self.model, "fp32"), "bf16": (self.model, "bf16")}
        formats |= {name: (self.packed(name), "fp32") for name in FOLDERS}
        measures = {
            f"{name}/{batch}": self.rate(folder, batch, 4, 16, "--precision", precision)
            for batch in batches
            for name, (folder, precision) in formats.items()
        }
        figures = in_turns(measures, self.rounds)
        pyplot.rcParams["svg.fonttype"] = "none"
        figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
        for name in formats:
            rates = [statistics.median(figures[f"{name}/{batch}"]) for batch in batches]
            print(name, *(f"{rate:.0f}" for rate in rates))
            axes.loglog(batches, rates, marker="o", label=name)
        axes.set(xlabel="Sequences at once", ylabel="Tokens a second, over all")
        axes.set_xticks(batches, map(str, batches))
        axes.set_yticks([50, 100, 200, 500, 1000], ["50", "100", "200", "500", "1,000"])
        axes.minorticks_off()
        axes.legend(title="Weights", frameon=False)
        figure.savefig(plot, metadata={"Date": None, "Creator": None})


def main() -> None:
    parts = ["peer", "batch", "prefix", "caches", "copying", "crossover"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the folder of SmolLM2-135M, or another Llama")
    parser.add_argument("text", type=Path, help="some hundred kB of UTF-8 prose")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--llama-batched-bench", type=Path, help="llama.cpp's program, built for this processor")
    parser.add_argument("--plot", type=Path, default=Path("crossover.svg"))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if "peer" in args.only and args.llama_batched_bench is None:
        parser.error("the part peer needs --llama-batched-bench")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.model, args.text, Path(scratch), args.rounds)
        arguments = {"peer": [args.llama_batched_bench], "crossover": [args.plot]}
        for part in args.only:
            getattr(bench, part)(*arguments.get(part, []))


if __name__ == "__main__":
    main()
