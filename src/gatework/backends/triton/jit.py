"""Compile Triton source to a kernel that is launched as `kernel[grid](*arguments)`."""

import functools
import hashlib
import linecache
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.language.extra import libdevice

Signature = tuple[tuple[str, str], ...]

# Without FMA contraction, a value that the backward pass recomputes is bit-identical to the original.
_OPTIONS = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": False}


def _define_function(text: str, **names: Any) -> Callable[..., None]:
    """Triton reads a function's source with `inspect`, which finds it in `linecache`."""
    file = f"<gatework kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    names |= {"__name__": __name__, "tl": tl}
    exec(compile(text, file, "exec"), names)
    return names["kernel"]


def compile_kernel(text: str, signature: Signature, target: Any = None) -> Any:
    """Compile for `target`, or for the current GPU. Nothing is specialized on the arguments' values."""
    function = triton.JITFunction(_define_function(text, libdevice=libdevice, dot=tl.dot))
    return triton.compile(ASTSource(function, dict(signature)), target, _OPTIONS)


@functools.cache  # never dropped: a CUDA graph may hold it
def get_kernel(text: str, signature: Signature, device: torch.device) -> Any:
    """Return the compiled and loaded kernel. `device` must be the current device."""
    if device.type == "cpu":
        from gatework.backends.triton import interpreter

        return interpreter.InterpretedKernel(
            _define_function(text, libdevice=interpreter.libdevice, dot=interpreter.dot)
        )
    compiled = compile_kernel(text, signature)
    compiled[1, 1, 1]  # loads the module, which is not allowed during graph capture
    return compiled
