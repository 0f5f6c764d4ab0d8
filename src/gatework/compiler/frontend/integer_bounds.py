"""Bound the integers that a step computes. Kernels hold them in float32, which is exact up to 2**24."""

import math
from typing import Any

import torch
from torch import Tensor

from gatework.compiler.frontend.tracer import Call, UnsupportedCellError
from gatework.torch_internals import get_storage_id

INTEGER_LIMIT = 2**20  # checked at run time on inputs, outputs and states; the rest is left for arithmetic
_MAX_EXACT_INTEGER = 2**24


class IntegerBounds:
    """Upper bounds on the magnitudes of a trace's integer tensors."""

    def __init__(self) -> None:
        self._bounds: dict[int, float] = {}  # by storage, so that views and writes share a bound

    def validate_call(self, call: Call) -> None:
        """Record the bounds of the integer results of `call`, and reject a bound that float32 rounds."""
        for result in call.results:
            if result.dtype in (torch.int32, torch.int64):
                if (bound := self._compute_bound(call)) > _MAX_EXACT_INTEGER:
                    raise UnsupportedCellError(
                        "computes integers that could exceed 2**24, and kernels compute in float32",
                        hint="Convert the integers with `.float()` if rounding is acceptable.",
                    )
                storage_id = get_storage_id(result)
                self._bounds[storage_id] = max(bound, self._bounds.get(storage_id, 0))

    def _compute_bound(self, call: Call) -> float:
        name, source = call.name, call.args[0]
        if name in ("argmax", "argmin", "max", "min") and source.is_floating_point():
            return source.numel()
        if name == "sum":
            return self._get_bound(source) * source.numel() / max(call.results[0].numel(), 1)
        if name in ("add", "sub", "rsub", "mul", "remainder"):
            bounds = [self._get_bound(value) for value in call.args[:2]]
            if name == "mul":
                return math.prod(bounds)
            scale = max(abs(call.arguments.get("alpha", 1)), 1)
            return bounds[1] if name == "remainder" else sum(bounds) * scale
        scalars = [call.arguments.get(key) for key in ("value", "fill_value", "min", "max")]
        return max(self._get_bound(value) for value in (0, *call.reads, *scalars) if value is not None)

    def _get_bound(self, value: Any) -> float:
        if not isinstance(value, Tensor):
            return abs(value)
        return 1 if value.dtype is torch.bool else self._bounds.get(get_storage_id(value), INTEGER_LIMIT)
