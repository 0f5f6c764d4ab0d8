"""The sequence of torch function calls that a step makes, as a value that can be compared.

It is recorded above the dispatcher, where it does not depend on how torch decomposes a call for a given
shape or device. Two steps with equal signatures compute the same function of their tensors.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gatework.compiler.frontend.decompositions import call_decomposed
from gatework.runtime.monitor import Abort

Signature = list[tuple[Any, ...]]  # for each call, the function and the tokens of its arguments


class SignatureRecorder(TorchFunctionMode):
    """Records a signature. Tensors are numbered in the order of their first appearance."""

    def __init__(self, arguments: Iterable[Tensor], on_call: Callable[[tuple[Any, ...]], None]) -> None:
        super().__init__()
        self.on_call = on_call  # runs before the function does
        self.external_tensors: list[Tensor] = []  # those that no recorded call has returned
        self._tensors = list(arguments)  # keeps their IDs unique
        self._labels = {id(tensor): str(index) for index, tensor in enumerate(self._tensors)}
        self.convert_external: Callable[[Tensor], Tensor] | None = None  # applied at each use
        self._external_ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.record_call(func, args, kwargs)
        if self.convert_external:
            args, kwargs = (
                self._convert_value(args),
                kwargs and {k: self._convert_value(v) for k, v in kwargs.items()},
            )
            # A replay runs on zeros, for which a function such as `inverse` itself would raise.
            result = call_decomposed(func, args, kwargs or {})
        else:
            result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and id(result) in self._labels:
            # `x.contiguous()` returns `x` for some shapes only; an alias makes the numbering uniform.
            result = (
                result
                if func.__name__.endswith("_") or kwargs and "out" in kwargs
                else result.view_as(result)
            )
        for item in result if isinstance(result, list | tuple) else (result,):
            if isinstance(item, Tensor) and id(item) not in self._labels:
                self._add_tensor(item)
        return result

    def record_call(self, func: Any, args: Any, kwargs: Any = None) -> None:
        tokens = [func]
        self._append_tokens((*args, *kwargs.items()) if kwargs else args, tokens)
        self.on_call(tuple(tokens))

    def _convert_value(self, value: Any) -> Any:
        if type(value) is tuple or type(value) is list:
            return type(value)([self._convert_value(item) for item in value])
        return (
            self.convert_external(value)
            if self.convert_external and id(value) in self._external_ids
            else value
        )

    def _add_tensor(self, tensor: Tensor) -> None:
        self._labels[id(tensor)] = str(len(self._tensors))
        self._tensors.append(tensor)

    def _append_tokens(self, values: Iterable[Any], tokens: list[Any]) -> None:
        """Only an integer argument gives an `int` token, so only those scale with the batch size."""
        for value in values:
            if isinstance(value, Tensor):
                if id(value) not in self._labels:
                    self._add_tensor(value)
                    self.external_tensors.append(value)
                    self._external_ids.add(id(value))
                tokens.append((self._labels[id(value)],))
            elif isinstance(value, list | tuple | slice):
                tokens.append(
                    "list" if isinstance(value, list) else "slice" if type(value) is slice else "tuple"
                )
                self._append_tokens(
                    (value.start, value.stop, value.step) if type(value) is slice else value, tokens
                )
                tokens.append("end")
            elif isinstance(value, np.ndarray):
                tokens.append((value.shape, value.dtype, value.tobytes()))
            elif isinstance(value, float):
                tokens.append(float.hex(value))
            elif isinstance(value, int) and not isinstance(value, bool):
                tokens.append(int(value))
            else:
                tokens.append("device" if isinstance(value, torch.device) else repr(value))


def scale_signature(
    signatures: Sequence[Signature], batch_sizes: Sequence[int], batch_size: int
) -> Signature:
    """Return the signature at `batch_size` of a step that uses the batch size only as a factor of sizes.

    `signatures` were recorded at the two `batch_sizes`.
    """

    def scale_token(token: Any, other: Any) -> Any:
        is_size = type(token) is type(other) is int and token * batch_sizes[1] == other * batch_sizes[0]
        return token // batch_sizes[0] * batch_size if is_size else token

    return [tuple(map(scale_token, *calls)) for calls in zip(*signatures)]


def match_signature(expected: Signature) -> Callable[[tuple[Any, ...]], None]:
    """Return an `on_call` that aborts the step before its first call that differs from `expected`."""
    remaining = iter(expected)

    def match_call(tokens: tuple[Any, ...]) -> None:
        if tokens != next(remaining, None):
            raise Abort

    return match_call
