"""Starts `mantissa` and other programs, and reads what they leave."""

import json
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MANTISSA = str(ROOT / "build" / "mantissa")


@dataclass(frozen=True)
class Finished:
    stdout: str
    seconds: float
    peak_resident_bytes: int


@dataclass(frozen=True)
class Training:
    steps: list[dict[str, Any]]
    summary: dict[str, Any]
    process: Finished


def run(command: list[str]) -> Finished:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode != 0:
            raise SystemExit(f"{' '.join(command)} failed:\n{stderr.read()}")
        return Finished(stdout.read(), seconds, usage.ru_maxrss * 1024)


def options_for(flags: dict[str, object]) -> list[str]:
    """`eval_tokens=0` stands for `--eval-tokens 0`, and `recompute=True` for `--recompute`."""
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in flags.items()]


def train(ranks: int = 1, **flags: object) -> Training:
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(ranks)] if ranks > 1 else []
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(str(flags.setdefault("out", scratch)))
        process = run([*launcher, MANTISSA, "train", "--json", *options_for(flags)])
        lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return Training([line for line in lines if "loss" in line], json.loads(process.stdout), process)
