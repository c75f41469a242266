"""Intervals and a report for runs that the user's own loop trained."""

import json
import math
import warnings
from collections.abc import Iterable, Mapping, Set
from os import PathLike
from pathlib import Path
from typing import Any

from mantissa._cast import checked_text
from mantissa._native import Error, core
from mantissa._result import Result

RUN_KEYS = ("val_loss", "losses", "step_ms")


def _number(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def _is_list(values: object) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, Mapping | Set | str | bytes)


def _record(name: str, run: Any) -> Any:
    given = run if isinstance(run, Mapping) else {"val_loss": run}
    fields = {key: value for key, value in given.items() if value is not None}
    if "val_loss" not in fields or fields.keys() - RUN_KEYS:
        raise Error(
            f"a run of {name} has {list(fields) or None}, but takes val_loss, and optionally losses and step_ms"
        )
    if -math.inf < (loss := _number(f"a validation loss of {name}", fields["val_loss"])) <= 0:
        raise Error(f"gaps are percentages of a loss, which must be positive, unlike {loss} in {name}")
    if not _is_list(fields.get("losses", ())):
        raise TypeError(f"the losses of a run of {name} must be a list, with one for each step")
    losses = [_number(f"a training loss of {name}", one) for one in fields.get("losses", ())]
    return core.Run(loss, losses, _number("step_ms", fields.get("step_ms", math.nan)))


def compare_runs(
    runs: Mapping[str, Iterable[Any]], *, within: float | None = None, out: str | PathLike[str] | None = None
) -> Result:
    """Gives each precision's gap to the first, with its interval, as `mantissa compare` does.

    `runs` maps each precision's name to its runs, in the same order of seeds. A run is its validation loss, or a
    mapping with `val_loss` and optionally `losses`, one for each step, and `step_ms`. A run whose validation loss
    is not finite has diverged. `within` is the largest acceptable gap, in percent. The folder `out` receives
    report.html and compare.json.
    """
    if not isinstance(runs, Mapping) or not all(map(_is_list, runs.values())):
        raise TypeError("runs must map each precision's name to a list of its runs, in the order of their seeds")
    records = {checked_text("a precision's name", name): [_record(name, run) for run in runs[name]] for name in runs}
    counts = {name: len(seeds) for name, seeds in records.items()}
    if len(counts) < 2 or len(set(counts.values())) > 1 or 0 in counts.values():
        raise Error(
            f"runs are paired, so give two or more precisions with a run for each seed; the counts are {counts}"
        )
    if within is not None and not 0 <= (within := _number("within", within)) < math.inf:
        raise Error(f"within must be a percentage of 0 or more, not {within}")
    text, notes, page = core.compare(list(records.items()), within)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    folder = None if out is None else Path(out)
    if folder is not None:
        if (folder / "config.textproto").exists():
            raise Error(f"{folder} holds a run or a comparison of Mantissa's own; name another out")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "report.html").write_text(page, encoding="utf-8")
        (folder / "compare.json").write_text(text, encoding="utf-8")
    return Result(json.loads(text), folder, page)
