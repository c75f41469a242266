"""Precisions of the user's own."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from mantissa._cast import as_float32, checked_text
from mantissa._native import Error, core

Quantizer = Callable[[Any, int, Any], Any]


def presets() -> list[str]:
    """The names of the built-in precisions."""
    return list(core.Precision.presets())


class Recipe:
    """A precision with the fields of a config's `recipe`. A mapping stands for a message, a list for a repeated field.

    An operand's `quantizer` is a function `(x, axis, rng)`. It gets a float32 NumPy matrix, the axis that the GEMM
    sums over and a seeded `numpy.random.Generator`, and returns the matrix rounded.
    """

    def __init__(self, name: str, base: "str | Recipe" = "bf16", **fields: Any) -> None:
        self.name = checked_text("name", name)
        self._quantizers: dict[str, Quantizer] = {}
        own = self._message({"name": name, "base": base, **fields})
        self._bases = _with_bases(value for value in _leaves([base, fields]) if isinstance(value, Recipe))
        self._text = f"recipe {own}"
        resolve(self)

    def __repr__(self) -> str:
        return self._text

    def _message(self, fields: Mapping[str, Any]) -> str:
        parts = []
        for key, value in fields.items():
            if not checked_text("a field's name", key).isidentifier():
                raise Error(f"a recipe has no field {key!r}")
            values = value if isinstance(value, list | tuple) else [value]
            parts += [f"{key}: {self._value(key, one)}" for one in values if one is not None]
        return "{ " + " ".join(parts) + " }"

    def _value(self, key: str, value: Any) -> str:
        if isinstance(value, Mapping):
            return self._message(value)
        if isinstance(value, numbers.Real):
            return str(value)
        if isinstance(value, Recipe):
            value = value.name
        elif key == "quantizer" and callable(value):
            function, value = value, getattr(value, "__name__", type(value).__name__)
            _add_once(self._quantizers, value, function, "quantisers")
        escaped = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in checked_text(key, value))
        return '"' + "".join(escaped) + '"'


def _leaves(value: object) -> Iterable[object]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def _add_once(known: dict[str, Any], name: str, item: object, kind: str) -> None:
    if known.setdefault(name, item) != item:
        raise Error(f"two different {kind} are called {name!r}; runs know them by name, so give each its own")


def _with_bases(recipes: Iterable[Recipe]) -> list[Recipe]:
    return [one for recipe in recipes for one in [*recipe._bases, recipe]]


def _adapted(name: str, quantizer: Quantizer) -> Quantizer:
    def round_matrix(x: Any, axis: int, seed: list[int]) -> Any:
        matrix = np.asarray(x)
        origin = f"the result of the quantiser {name}"
        rounded = as_float32(origin, quantizer(matrix, axis, np.random.default_rng(seed)))
        if rounded.shape != matrix.shape:
            raise Error(f"{origin} has the shape {rounded.shape}, not {matrix.shape}")
        return rounded

    return round_matrix


def definitions(recipes: Iterable[Recipe]) -> tuple[str, dict[str, Quantizer]]:
    """The config text of these recipes and their bases, and the quantisers that it names."""
    texts: dict[str, str] = {}
    quantizers: dict[str, Quantizer] = {}
    for recipe in _with_bases(recipes):
        _add_once(texts, recipe.name, recipe._text, "recipes")
        for name, quantizer in recipe._quantizers.items():
            _add_once(quantizers, name, quantizer, "quantisers")
    return "\n".join(texts.values()), {name: _adapted(name, quantizer) for name, quantizer in quantizers.items()}


def resolve(precision: str | Recipe) -> Any:
    """The library's precision for a preset's name or a recipe."""
    if isinstance(precision, Recipe):
        return core.Precision(precision.name, *definitions([precision]))
    return core.Precision(checked_text("precision", precision), "", {})
