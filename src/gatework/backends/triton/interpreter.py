"""Run kernels on CPU tensors, in Triton's interpreter. That is slow, and meant for tests."""

import threading
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

from gatework.compiler.ir.ops import OPS

_interpreter_lock = threading.Lock()  # the interpreter patches `triton.language` while it runs


class InterpretedKernel(InterpretedFunction):
    def run(self, *args: Any, **kwargs: Any) -> None:
        with _interpreter_lock, np.errstate(all="ignore"):
            super().run(*args, **kwargs)


class _Libdevice:
    """Implements libdevice, which the interpreter lacks, with torch's functions."""

    def __getattr__(self, name: str) -> Any:
        torch_function = OPS["round" if name == "rint" else name].torch_function

        def function(*tiles: Any) -> Any:
            result = torch_function(*(torch.from_numpy(tile.handle.data.copy()) for tile in tiles)).numpy()
            return tl.tensor(TensorHandle(result, tl.float32), tl.block_type(tl.float32, [*result.shape]))

        return function


libdevice = _Libdevice()


def dot(left: Any, right: Any, accumulator: Any, input_precision: str) -> Any:
    """The interpreter would multiply the bits of bfloat16 as integers."""
    return tl.dot(left.to(tl.float32), right.to(tl.float32), accumulator, input_precision=input_precision)
