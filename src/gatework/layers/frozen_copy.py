"""Copy a layer for inference, so that it shares no state with the original."""

import copy
import functools
import types
from typing import Any

import torch
from torch import Tensor, nn

from gatework.torch_internals import get_computed_weight_name, list_hooks, tree_leaves


def create_frozen_copy[M: nn.Module](layer: M) -> M:
    """Return a copy in eval mode and without gradients, with the weights that the next call would use."""
    # `deepcopy` rejects computed weights, such as those of weight norm and weight drop.
    values = tree_leaves([[*vars(module).values()] for module in layer.modules()])
    memo: dict[int, Any] = {
        id(t): t.detach().clone() for t in values if isinstance(t, Tensor) and not t.is_leaf
    }
    with torch.inference_mode(False):
        frozen = copy.deepcopy(layer, memo)
        _copy_closures(memo)
        for module in [value for value in memo.values() if isinstance(value, nn.Module)]:
            module.training = False
        for hook in filter(get_computed_weight_name, list_hooks(frozen.eval().requires_grad_(False))):
            hook(frozen, ())
    return frozen


def _copy_closures(memo: dict[int, Any]) -> None:
    """`deepcopy` shares functions, so a lambda that closes over `self` would still read the original."""
    functions: dict[int, Any] = {}

    def copy_value(value: Any) -> Any:
        try:
            return rebind_value(copy.deepcopy(value, memo))
        except (TypeError, RuntimeError, copy.Error):  # a Python module, a lock or a computed tensor
            return value

    def rebind_value(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(rebind_value, value))
        if type(value) is functools.partial:
            keywords = {name: rebind_value(item) for name, item in value.keywords.items()}
            return functools.partial(rebind_value(value.func), *rebind_value(value.args), **keywords)
        if type(value) is types.MethodType:
            return types.MethodType(rebind_value(value.__func__), value.__self__)
        if type(value) is not types.FunctionType or "<locals>" not in value.__code__.co_qualname:
            return value
        if id(value) not in functions:
            cells = tuple(types.CellType() for _ in value.__closure__ or ())
            function = types.FunctionType(value.__code__, value.__globals__, closure=cells)
            functions[id(value)] = functions[id(function)] = functools.update_wrapper(function, value)
            function.__defaults__, function.__kwdefaults__ = map(
                copy_value, (value.__defaults__, value.__kwdefaults__)
            )
            for cell, original in zip(cells, value.__closure__ or ()):
                if original != types.CellType():  # an unbound variable
                    cell.cell_contents = copy_value(original.cell_contents)
        return functions[id(value)]

    visited_ids = {id(memo)}  # `deepcopy` keeps the originals alive under this key
    while pending := [key for key in memo if key not in visited_ids]:
        visited_ids.update(pending)
        for value in map(memo.get, pending):
            container = value if isinstance(value, dict | list) else getattr(value, "__dict__", None)
            if isinstance(container, dict | list):
                for key in [*container] if isinstance(container, dict) else range(len(container)):
                    container[key] = rebind_value(container[key])
