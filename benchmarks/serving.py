"""Checks `mantissa serve` with the real openai client and lm-evaluation-harness, and under load."""

import argparse
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from runs import MANTISSA, run
from served import Server


def check(claim: str, holds: bool) -> None:
    print(f"{'passed' if holds else 'FAILED'}: {claim}", flush=True)
    if not holds:
        raise SystemExit(1)


def with_openai(model: Path) -> None:
    import openai

    question = "What is the capital of France?"
    flags = ["--chat", "--prompt", question, "--temperature", "0", "--tokens", "24", "--device", "cpu"]
    expected = run([MANTISSA, "generate", "--model", str(model), *flags]).stdout
    with Server(model, "--api-key", "sesame") as server:
        client = openai.OpenAI(base_url=server.url, api_key="sesame", _strict_response_validation=True)
        name = client.models.list().data[0].id
        chat: dict[str, Any] = {"model": name, "messages": [{"role": "user", "content": question}], "temperature": 0}
        whole = client.chat.completions.create(**chat, max_tokens=24, logprobs=True, top_logprobs=2)
        check(f"a chat answers {expected!r}, as generate does", whole.choices[0].message.content == expected)
        with client.chat.completions.stream(**chat, max_tokens=24, stream_options={"include_usage": True}) as stream:
            check("its stream gives the same", stream.get_final_completion().choices[0].message.content == expected)
        many = client.completions.create(model=name, prompt=["One,", "A,"], n=2, stop=".", logprobs=1)
        check("two prompts give four choices", [choice.index for choice in many.choices] == [0, 1, 2, 3])
        try:
            client.completions.create(model=name, prompt="a", logit_bias={"1": 5})
        except openai.BadRequestError as error:
            check("logit_bias is refused by name", error.param == "logit_bias")
        else:
            check("logit_bias is refused", False)


def with_harness(model: Path, text: str) -> None:
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    lines = [line for line in text.splitlines() if len(line) > 40][:20]
    records = [
        {"start": line[:24], "ends": [line[24:], other[24:]]} for line, other in zip(lines, lines[::-1], strict=True)
    ]
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file, Server(model) as server:
        file.writelines(json.dumps(record) + "\n" for record in records)
        file.flush()
        common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": file.name}}, "test_split": "test"}
        common |= {"doc_to_text": "start", "target_delimiter": ""}
        choosing = {"task": "choosing", "output_type": "multiple_choice", "doc_to_choice": "ends", "doc_to_target": 0}
        writing: dict[str, Any] = {"task": "writing", "output_type": "generate_until", "doc_to_target": "{{ends[0]}}"}
        writing |= {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 12, "do_sample": False}}

        def answers(kind: str, settings: str) -> dict[str, list[Any]]:
            tasks = [common | choosing, common | json.loads(json.dumps(writing))]
            result = simple_evaluate(
                kind, settings, tasks, device="cpu", task_manager=TaskManager(include_defaults=False)
            )
            return {task: [sample["filtered_resps"] for sample in each] for task, each in result["samples"].items()}

        ours = answers("local-completions", f"model={model},base_url={server.url}/completions,num_concurrent=4")
        theirs = answers("hf", f"pretrained={model},dtype=float32")
    pairs = [pair for a, b in zip(ours["choosing"], theirs["choosing"], strict=True) for pair in zip(a, b, strict=True)]
    worst = max(abs(a[0] - b[0]) for a, b in pairs)
    check(f"the harness's log-likelihoods are within {worst:.1e} of those through transformers", worst < 1e-3)
    check("its generated texts are the same", ours["writing"] == theirs["writing"])


def under_load(text_file: Path, count: int) -> None:
    text = text_file.read_text()
    bodies = [
        {"prompt": text[300 * (index % 8) :][: 10 + index], "max_tokens": 80 - index, "seed": index}
        for index in range(70)
    ]
    with tempfile.TemporaryDirectory() as out:
        shape = ["--arch", "llama", "--context", "128", "--steps", "50", "--eval-tokens", "128", "--device", "cpu"]
        run([MANTISSA, "train", "--data", str(text_file), *shape, "--out", out])
        with Server(Path(out) / "model", "--cache-tokens", 192, "--draft", "lookup") as server:
            expected = [json.loads(server.ask(body))["choices"][0]["text"] for body in bodies]

            def is_right(seed: int) -> bool:
                chance = random.Random(seed)
                index, streams = chance.randrange(len(bodies)), chance.random() < 0.5
                body = bodies[index] | {"stream": streams}
                if chance.random() < 0.2:
                    connection = server.send(body)
                    time.sleep(chance.random() / 3)
                    connection.close()
                    return True
                answer = server.ask(body)
                parts = [event.removeprefix("data: ") for event in answer.split("\n\n")[:-2]] if streams else [answer]
                return bool("".join(json.loads(part)["choices"][0]["text"] for part in parts) == expected[index])

            resident, wrong = [], 0
            with ThreadPoolExecutor(64) as clients:
                for fifth in range(5):
                    wrong += list(clients.map(is_right, range(fifth, count, 5))).count(False)
                    resident.append(server.resident_bytes())
            time.sleep(1)
            metrics = server.metrics()
    troubles = metrics["disconnects_total"], metrics["preemptions_total"]
    check("the load had {:.0f} disconnects and {:.0f} pre-emptions".format(*troubles), min(troubles) > count / 100)
    check(f"every answer to {count} requests from 64 clients is right", wrong == 0)
    check("every block is returned", metrics["blocks_free"] + metrics["blocks_cached"] == metrics["blocks"])
    megabytes = ", ".join(f"{each / 1e6:.1f}" for each in resident)
    check(f"memory is flat: {megabytes} MB after each fifth", resident[-1] < 1.05 * resident[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a chat model's folder, such as SmolLM2-135M-Instruct's")
    parser.add_argument("text", type=Path, help="some hundred kB of UTF-8 prose")
    parser.add_argument("--requests", type=int, default=10_000)
    args = parser.parse_args()
    with_openai(args.model)
    with_harness(args.model, args.text.read_text())
    under_load(args.text, args.requests)


if __name__ == "__main__":
    main()
