"""Finds a model's linear layers."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import Tensor, nn

from mantissa._cast import checked_text
from mantissa._native import Error

PRODUCTS_BY_WEIGHT = (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase, nn.Bilinear)


def _linear_class_of(module: nn.Module) -> type | None:
    for base in type(module).__mro__:
        if base is nn.Linear or (base.__name__ == "Conv1D" and base.__module__.startswith("transformers.")):
            return base
    return None


def is_transposed(module: nn.Module) -> bool:
    """The Conv1D of `transformers` keeps its weight as inputs by outputs."""
    return not isinstance(module, nn.Linear)


def matrix_of(module: nn.Module) -> Tensor:
    """The weight, as outputs by inputs."""
    return module.weight.t() if is_transposed(module) else module.weight


def _obstacle(module: nn.Module, parent: nn.Module | None) -> str | None:
    if isinstance(module, PRODUCTS_BY_WEIGHT) or isinstance(parent, PRODUCTS_BY_WEIGHT):
        return f"{type(module if isinstance(module, PRODUCTS_BY_WEIGHT) else parent).__name__} multiplies by itself"
    if any(p.dim() == 3 and "proj" in name for name, p in module.named_parameters(recurse=False)):
        return "its experts are stacked in one parameter"
    if (linear := _linear_class_of(module)) is None:
        return None
    if type(module).forward is not vars(linear)["forward"]:
        return f"{type(module).__name__} has a forward of its own"
    if not getattr(vars(module).get("forward"), "__module__", __name__).startswith("mantissa."):
        return "another library has replaced its forward"
    return "it has no size yet" if nn.parameter.is_lazy(module.weight) else None


def _matching(names: list[str], pattern: str) -> set[str]:
    """The names that match, or that lie below a module which does."""
    return {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}


def find_layers(model: nn.Module, exclude: str | Iterable[str]) -> tuple[dict[str, nn.Module], list[str]]:
    """The layers to convert, by name and in order, and a description of each that cannot be."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    given = exclude if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
    patterns = [checked_text("each pattern of exclude", pattern) for pattern in given if pattern is not None]
    modules = dict(model.named_modules())
    obstacles = {name: _obstacle(module, modules.get(name.rpartition(".")[0])) for name, module in modules.items()}
    names = [name for name, module in modules.items() if obstacles[name] or _linear_class_of(module)]

    excluded = set()
    for pattern in patterns:
        # A wrapper, such as PEFT's, puts its own names in front of the model's.
        matched = _matching(names, pattern) or _matching(names, f"*.{pattern}")
        if not matched:
            raise Error(f"exclude {pattern!r} matches no linear layer; the first ones are {names[:6]}")
        excluded |= matched
    names = [name for name in names if name not in excluded]
    layers = {name: modules[name] for name in names if not obstacles[name] and modules[name].weight.numel() > 0}
    return layers, [f"{name or 'the model'} ({obstacles[name]})" for name in names if obstacles[name]]
