"""Tokens a pass and speed-up of each draft, on prompts from the last tenth of a text, one sequence at a time."""

import argparse
from itertools import product
from pathlib import Path

from decoding import generate, ratio


def compare(args: argparse.Namespace, prompts: list[str], temperature: float) -> None:
    drafts = ["", *args.drafts]
    seconds = {draft: [0.0] * args.rounds for draft in drafts}
    passes = dict.fromkeys(args.drafts, 0.0)
    # The drafts take turns on each prompt, since the machine's speed drifts. The seeds are far from those that a
    # head's training data may have had.
    for turn, (seed, prompt) in product(range(args.rounds), enumerate(prompts, 10**9)):
        for draft in drafts:
            flags = ["--seed", seed, *(["--draft", draft] if draft else [])]
            result = generate(args.model, [prompt], args.tokens, *flags, temperature=temperature)
            seconds[draft][turn] += (args.tokens - 1) / result["tokens_per_s"]
            if not draft:
                plain = result["results"][0]["ids"]
            elif result["results"][0]["ids"] == plain:
                passes[draft] += 1 / result["tokens_per_pass"]
            else:
                raise SystemExit(f"{draft} changed the text")
    for draft in args.drafts:
        tokens, speed_up = args.rounds * len(prompts) / passes[draft], ratio(seconds[""], seconds[draft])
        print(f"temperature {temperature}, {draft}: {tokens:.2f} tokens a pass, {speed_up}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("drafts", nargs="+", help="lookup, or folders")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    text = args.text.read_text()
    held_out = text[len(text) * 9 // 10 :]
    prompts = [held_out[len(held_out) * index // args.prompts :][:64] for index in range(args.prompts)]
    for temperature in (0, 0.8):
        compare(args, prompts, temperature)


if __name__ == "__main__":
    main()
