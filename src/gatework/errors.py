"""Errors that the user can correct: invalid input, unusable files, missing extras and exhausted memory."""

import errno
import re
from importlib import import_module
from types import ModuleType

# torch, safetensors, ONNX Runtime and the CUDA libraries report allocation failures only in the message.
_ALLOCATION_FAILURE = re.compile(
    r"out of memory|(can't|cannot|could not|failed to|unable to) allocate|not enough memory"
    r"|bad_alloc|STATUS_ALLOC_FAILED|failed to map segment",
    re.IGNORECASE,
)


class InputError(ValueError):
    """Invalid input. The message gives the location, the cause and the remedy."""


class CellError(InputError):
    """A `cell` argument that does not identify a usable cell."""


class StoreError(ValueError):
    """A file that cannot be read or written. The message gives the path, the cause and the remedy."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation of host or device memory."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    may_quote_input = isinstance(error, ValueError | LookupError) or getattr(error, "filename", None)
    return not may_quote_input and bool(_ALLOCATION_FAILURE.search(str(error)))


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency.

    Args:
        module: The module's dotted name.
        extra: The Gatework extra that provides it.

    Returns:
        The module.

    Raises:
        InputError: The module is not installed.
    """
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise InputError(
            f"This needs {package}, from Gatework's extra '{extra}'. Run: pip install {package}"
        ) from error
