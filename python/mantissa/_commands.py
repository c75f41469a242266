"""The commands as functions."""

import difflib
import json
import numbers
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mantissa._native import Error, core
from mantissa._recipe import Recipe, definitions
from mantissa._result import Result

VERDICT_STATUSES = (2, 3)


@dataclass(frozen=True)
class Step:
    """One optimiser step, counted from 1. In a comparison, `precision` and `seed` name its run."""

    step: int
    loss: float
    lr: float
    grad_norm: float
    loss_scale: float
    skipped: bool
    precision: str | None
    seed: int | None


OnStep = Callable[[Step], object]


def train(*, on_step: OnStep | None = None, **flags: Any) -> Result:
    """Runs `mantissa train`. Ctrl-C, or an exception in `on_step`, saves a checkpoint and is then raised."""
    return _run("train", flags, on_step)


def compare(*, on_step: OnStep | None = None, **flags: Any) -> Result:
    """Runs `mantissa compare`. Verdicts are in the result, and raise nothing."""
    return _run("compare", flags, on_step)


def probe(**flags: Any) -> Result:
    """Runs `mantissa probe`. For a PyTorch model, see `mantissa.torch.probe`."""
    return _run("probe", flags)


def evaluate(**flags: Any) -> Result:
    """Runs `mantissa eval`."""
    return _run("eval", flags)


def quantize(**flags: Any) -> Result:
    """Runs `mantissa quantize`."""
    return _run("quantize", flags)


def generate(**flags: Any) -> Result:
    """Runs `mantissa generate`."""
    return _run("generate", flags)


def _text_of(keyword: str, value: object) -> bytes:
    if isinstance(value, Recipe):
        value = value.name
    elif isinstance(value, numbers.Real | np.bool_):
        value = str(value)
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{keyword} takes a string, a number or a path, not {value!r}")
    if b"\0" in (text := os.fsencode(value)):
        raise Error(f"{keyword} holds a null character")
    return text


def _arguments(command: str, flags: Mapping[str, Any]) -> tuple[list[bytes], list[Recipe]]:
    known = {flag[2:].replace("-", "_"): (flag.encode(), takes) for flag, takes in core.flags_of(command).items()}
    arguments, recipes = [command.encode(), b"--json"], []
    for keyword, value in flags.items():
        if keyword not in known:
            hints = "".join(f"; did you mean {near!r}?" for near in difflib.get_close_matches(keyword, known, 1))
            raise TypeError(f"`mantissa {command}` takes no {keyword!r}{hints}")
        flag, takes = known[keyword]
        if value is None:
            continue
        if takes == core.Takes.NOTHING:
            if not isinstance(value, numbers.Integral | np.bool_) or value not in (True, False):
                raise TypeError(f"{keyword} takes True or False, not {value!r}")
            arguments += [flag] if value else []
            continue
        if keyword == "vary" and isinstance(value, Mapping):
            value = [_varied(*item) for item in value.items()]
        values = _items_of(value) if takes == core.Takes.MANY else [value]
        arguments += [flag + b"=" + _text_of(keyword, one) for one in values]
        recipes += [one for one in values if isinstance(one, Recipe)]
    if recipes and "config" not in known:
        raise Error(f"`mantissa {command}` takes presets, but no recipes")
    return arguments, recipes


def _items_of(value: object) -> list[object]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else [value]


def _varied(flag: object, values: object) -> bytes:
    return _text_of("vary", flag) + b"=" + b",".join(_text_of("vary", one) for one in _items_of(values))


@contextmanager
def _config_flag(recipes: str, config: Any) -> Iterator[list[bytes]]:
    """The flag for a copy of the user's config, if there is one, with these recipes at its end."""
    if not recipes:
        yield []
        return
    with tempfile.NamedTemporaryFile(suffix=".textproto") as file:
        file.write((Path(os.fsdecode(config)).read_bytes() if config else b"") + b"\n" + recipes.encode())
        file.flush()
        try:
            yield [b"--config=" + os.fsencode(file.name)]
        except Error as error:
            raise Error(str(error).replace(file.name, os.fsdecode(config or "the recipes"))) from None


def _show(text: bytes) -> None:
    print(text.decode(errors="replace"), end="", file=sys.stderr, flush=True)


def _show_in_notebook(text: bytes) -> None:
    # A notebook obeys a carriage return, but not the code that erases a line.
    _show(text.replace(b"\r\x1b[K", b"\r" + b" " * 100 + b"\r").replace(b"\x1b[K", b"    "))


def _run_here(arguments: list[bytes], quantizers: Mapping[str, Any], on_step: OnStep | None) -> tuple[str, Any]:
    def report(*values: Any) -> None:
        if on_step:
            on_step(Step(*values[:-2], *(values[-2:] if values[-2] else (None, None))))

    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    show = _show_in_notebook if in_notebook else _show
    text, folder = core.run(arguments, quantizers, show, in_notebook or sys.stderr.isatty(), on_step and report)
    return text, folder


def _run_apart(arguments: list[bytes]) -> tuple[str, Any]:
    """Runs a comparison whose jobs are forks, which only a fresh process can make."""
    last_line = b""
    with tempfile.TemporaryFile() as output:
        # In a session of its own, Ctrl-C reaches it as the SIGTERM below, on which it saves.
        command = [sys.executable, "-m", "mantissa", *map(os.fsdecode, arguments)]
        with subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, start_new_session=True) as process:
            try:
                for last_line in process.stderr or ():
                    _show(last_line)
            except BaseException:
                process.terminate()
                process.communicate()
                raise
        if process.returncode not in (0, *VERDICT_STATUSES):
            raise Error(last_line.decode(errors="replace").removeprefix("mantissa: ").strip())
        output.seek(0)
        return output.read().decode(), Path(os.fsdecode(last_line.removeprefix(b"report").strip())).parent


def _run(command: str, flags: Mapping[str, Any], on_step: OnStep | None = None) -> Result:
    if on_step is not None and not callable(on_step):
        raise TypeError(f"on_step must be a function, not {on_step!r}")
    arguments, recipes = _arguments(command, flags)
    recipe_text, quantizers = definitions(recipes)
    forks = str(flags.get("jobs") or 1) != "1" and not core.under_launcher()
    if forks and (on_step or quantizers):
        raise Error("jobs run in other processes, which cannot call on_step or a Python quantiser; leave jobs out")
    with _config_flag(recipe_text, flags.get("config")) as config:
        text, folder = _run_apart(arguments + config) if forks else _run_here(arguments + config, quantizers, on_step)
    # Under a launcher, only the first rank has results.
    return Result(json.loads(text or "{}"), folder and folder.absolute())
