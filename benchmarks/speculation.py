"""Tokens a pass and speed-up of each draft, on prompts from the last tenth of a text, one sequence at a time."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from decoding import generate, in_turns, ratio


def compare(args: argparse.Namespace, prompts: list[str], temperature: float) -> None:
    results: dict[str, dict[str, Any]] = {}

    def rate(draft: str) -> float:
        flags = ["--max-running", 1, *(["--draft", draft] if draft else [])]
        results[draft] = generate(args.model, prompts, args.tokens, *flags, temperature=temperature)
        return float(results[draft]["tokens_per_s"])

    rates = in_turns({draft: partial(rate, draft) for draft in ["", *args.drafts]}, args.rounds)
    for draft in args.drafts:
        if [each["ids"] for each in results[draft]["results"]] != [each["ids"] for each in results[""]["results"]]:
            raise SystemExit(f"{draft} changed the text")
        passes = results[draft]["tokens_per_pass"]
        print(f"temperature {temperature}, {draft}: {passes:.2f} tokens a pass, {ratio(rates[draft], rates[''])}")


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
