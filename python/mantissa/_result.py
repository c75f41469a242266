"""What a command returns, and how a notebook shows it."""

import html
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mantissa._native import core

MOST_ITEMS = 12  # of a list of numbers in a table's cell


class Result(dict[str, Any]):
    """What the command prints with --json. A notebook shows its report, or else a table."""

    def __init__(self, values: Mapping[str, Any], folder: Path | None = None, page: str | None = None) -> None:
        super().__init__(values)
        self.folder = folder
        """Where the run or the comparison is, if there is one."""
        self._page = page

    def html(self) -> str:
        """The report of a run or a comparison, and otherwise these values, as a page."""
        if self._page is not None:
            return self._page
        if self.folder is None:
            return _shown(self)
        if not (report := self.folder / "report.html").exists():
            core.write_report(self.folder)
        return report.read_text(encoding="utf-8")

    def _repr_html_(self) -> str:
        if self._page is None and self.folder is None:
            return self.html()
        # The frame keeps the report's styles out of the notebook.
        return f'<iframe srcdoc="{html.escape(self.html())}" sandbox style="width:100%;height:48em;border:0"></iframe>'


def _shown(value: Any) -> str:
    if isinstance(value, Mapping):
        rows = (f"<tr><th>{_shown(key)}</th><td>{_shown(item)}</td></tr>" for key, item in value.items())
        return f"<table>{''.join(rows)}</table>"
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        keys = list(dict.fromkeys(key for row in value for key in row))
        head = "".join(f"<th>{_shown(key)}</th>" for key in keys)
        rows = ("".join(f"<td>{_cell(row.get(key, ''))}</td>" for key in keys) for row in value)
        return f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
    if isinstance(value, list):
        is_cut = len(value) > MOST_ITEMS and not isinstance(value[0], str)
        return ", ".join(map(_shown, value[:MOST_ITEMS] + ["…"] if is_cut else value))
    return f"{value:.6g}" if isinstance(value, float) else html.escape(str(value))


def _cell(value: Any) -> str:
    is_table = isinstance(value, list) and value and isinstance(value[0], Mapping)
    return f"<details><summary>{len(value)} rows</summary>{_shown(value)}</details>" if is_table else _shown(value)
