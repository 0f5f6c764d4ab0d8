"""Classify library code and objects: which are pure, which are inspected, and which have hidden state."""

import builtins
import functools
import os
import queue
import random
import types
from typing import Any

import numpy as np
import torch

from gatework.torch_internals import PURE_PRIVATE_OBJECTS, PURE_PRIVATE_PACKAGES, is_operator_binding

# The attributes that this code reads are guarded like those of the user's code. Its globals are not.
_LAYER_PACKAGES = ("torch.nn.modules.", "torch.nn.utils.", "torch.distributions.")
_UNINSPECTED_PACKAGES = ("torch.", "gatework.", "numpy.", "einops.", "abc.", "typing.", "enum.")
_PURE_PACKAGES = (
    *("builtins.", "math.", "cmath.", "_operator.", "itertools.", "_functools.", "collections."),
    *("abc.", "typing.", "enum.", "einops.", "torch.nn.", "torch.functional.", "torch.autograd.grad_mode."),
    *("torch.distributions.", "torch.amp.autocast_mode.", "torch.cuda.amp.autocast_mode."),
    *("torch.autograd.function.", *PURE_PRIVATE_PACKAGES),
)
_PURE_OBJECTS = (
    *(torch.Tensor, torch.Size, torch.device, torch.dtype, torch.finfo, torch.iinfo, torch.is_tensor),
    *(torch.autograd.Variable, torch.FloatTensor, np.array, np.asarray, np.ndarray, types.SimpleNamespace),
    *PURE_PRIVATE_OBJECTS,
    *(np.arange, np.zeros, np.ones, np.full, np.eye),
    *(torch.compiler.is_compiling, torch.compiler.is_exporting),  # a capture does not use cached traces
)
_IMPURE_BUILTINS = {"open", "eval", "exec", "compile", "globals", "locals", "id", "__import__", "breakpoint"}
_STATEFUL_TYPES = (
    random.Random,
    np.random.RandomState,
    np.random.Generator,
    torch.Generator,
    queue.SimpleQueue,
)
_NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)

NUMPY_FUNCTION_TYPES: tuple[type, ...] = (np.ufunc, type(np.sum))
# A call of one of these on an object of an unknown native class is taken to change that object.
MUTATING_METHODS = frozenset({"set", "put", "write", "send", "recv", "execute", "update", "append", "pop"})
# The result of these in a traced step would not be that in the real call.
MODE_QUERIES = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.is_autocast_enabled,
    torch.get_autocast_dtype,
)
REFLECTION_FUNCTIONS = (getattr, hasattr, setattr, delattr, vars, dir)


def is_layer_module(module_name: str | None) -> bool:
    return f"{module_name}.".startswith(_LAYER_PACKAGES)


def is_user_module(module_name: str | None) -> bool:
    """Whether the code of that Python module is fully inspected: attributes, globals and closures."""
    return not f"{module_name}.".startswith(_UNINSPECTED_PACKAGES)


def is_pure_module(module_name: str | None) -> bool:
    return f"{module_name}.".startswith(_PURE_PACKAGES)


def is_native_class(cls: type) -> bool:
    return any(
        isinstance(value, _NATIVE_METHODS) and value.__objclass__ is cls for value in vars(cls).values()
    )


def is_pure(value: Any) -> bool:
    """Whether a function or class that is not inspected depends on its arguments alone."""
    if isinstance(value, NUMPY_FUNCTION_TYPES):
        return not getattr(value, "__name__", "").startswith("save")
    if isinstance(value, _NATIVE_METHODS) or any(value is pure for pure in _PURE_OBJECTS):
        return True
    if isinstance(value, type) and issubclass(value, np.generic | functools.partial):
        return True
    name = getattr(value, "__qualname__", "")
    if name in _IMPURE_BUILTINS and value is getattr(builtins, name):
        return False
    # A decorator's wrapper copies `__module__` from the function that it wraps.
    module_name = (
        value.__globals__.get("__name__") if isinstance(value, types.FunctionType) else value.__module__
    )
    return is_operator_binding(value) or is_pure_module(module_name)


def is_stateful(value: Any) -> bool:
    """Whether using `value` has an effect that cannot be undone: an iterator, a generator or a stream."""
    is_io = value is print or value is input or value is os.urandom
    return is_io or isinstance(value, _STATEFUL_TYPES) or hasattr(type(value), "__next__")
