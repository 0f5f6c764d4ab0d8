"""The operations that depend on weights alone. They run once per call, in torch and under autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatework.compiler.frontend.tracer import Trace, eliminate_dead_code, filter_tensors
from gatework.torch_internals import tree_leaves, tree_map_only


class _ValueRef(NamedTuple):
    """Refers to a weight, or to a result of an earlier operation."""

    value_index: int


class WeightPrologue:
    """Recomputes `targets`, which are tensors of `trace`, from the current weights."""

    def __init__(self, trace: Trace, targets: Sequence[Tensor]) -> None:
        indices = {id(weight): index for index, weight in enumerate(trace.weights)}
        self.weight_count = value_count = len(trace.weights)
        # Example inputs and tensors backed by NumPy arrays are copied; other constants are the compiler's.
        lifted = [call.args[0] for call in trace.calls if call.name == "lift_fresh"]
        copied_ids = {id(tensor) for tensor in (*trace.inputs, *lifted)}

        def make_reference(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [make_reference(item) for item in value]
            if isinstance(value, Tensor) and id(value) in indices:
                return _ValueRef(indices[id(value)])
            return value.detach().clone() if id(value) in copied_ids else value

        calls = []
        for call in eliminate_dead_code(trace.calls, targets):
            kwargs = {name: make_reference(value) for name, value in call.kwargs.items()}
            calls.append((call.op, make_reference(call.args), kwargs, call.with_grad))
            indices.update({id(result): value_count + i for i, result in enumerate(call.results)})
            value_count += len(call.results)
        self._by_device = {torch.device("cpu"): (calls, make_reference(targets))}

    def __call__(self, weights: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        calls, targets = self._by_device.get(device) or self._move_constants(device)
        if calls:
            weights = _run_calls(calls, list(weights[: self.weight_count]))
        return [weights[target[0]] if type(target) is _ValueRef else target for target in targets]

    def get_selection(self, device: torch.device) -> list[int | Tensor] | None:
        """If no operation is needed, return each target as the index of a weight or as a constant."""
        calls, targets = self._by_device.get(device) or self._move_constants(device)
        return None if calls else [t.value_index if type(t) is _ValueRef else t for t in targets]

    def _move_constants(self, device: torch.device) -> Any:
        """The step was traced on the CPU."""

        def move_value(value: Any) -> Any:
            return value.to(device) if isinstance(value, Tensor) else device

        with torch.inference_mode(False):
            moved = tree_map_only((Tensor, torch.device), move_value, self._by_device[torch.device("cpu")])
        if all(
            type(leaf) is Tensor for leaf in tree_leaves(moved) if isinstance(leaf, Tensor)
        ):  # none is fake
            self._by_device[device] = moved
        return moved


def _run_calls(calls: Sequence[Any], values: list[Tensor]) -> list[Tensor]:
    def resolve_reference(value: Any) -> Any:
        if type(value) is _ValueRef:
            return values[value.value_index]
        return [resolve_reference(item) for item in value] if type(value) is list else value

    for op, args, kwargs, with_grad in calls:
        args = resolve_reference(args)
        args = args if with_grad else tree_map_only(Tensor, torch.detach, args)
        result = op(*args, **{name: resolve_reference(value) for name, value in kwargs.items()})
        values += filter_tensors([result])
    return values
