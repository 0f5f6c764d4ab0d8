"""Converting an exception that the user can correct into one message."""

import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

from gatework.errors import InputError, StoreError, is_out_of_memory


def format_error(error: BaseException, cells: Sequence[str]) -> str | None:
    """Return the message for `error`, or None if it is a bug in Gatework.

    `cells` are the "module:Class" arguments of the command.
    """
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    in_cell = [(cause, where) for cause in chain if cells and (where := _find_user_frame(cause, cells))]
    if any(map(is_out_of_memory, chain)):
        location = f"{in_cell[0][1]}: " if in_cell else ""
        return f"{location}out of memory. Use a smaller model or batch, or fewer or shorter texts."
    if in_cell:
        cause, location = in_cell[0]
        return f"{location}: {_describe_exception(cause)}. Correct the cell's code."
    if isinstance(error, InputError | StoreError):
        return str(error)
    if isinstance(error, OSError):
        remedy = "Check the path and its permissions." if error.filename else "Check the disk."
        return f"{error.filename or 'Input or output failed'}: {error.strerror or error}. {remedy}"
    # A backward pass, or a use of what the cell returned, fails with no frame of the cell on the stack.
    if locations := list(filter(None, map(_find_forward_method, cells))):
        return (
            f"{' or '.join(locations)}: {_describe_exception(error)}. Check that forward returns a state of "
            "constant shape and dtype, is differentiable, and modifies no tensor in place."
        )
    return None


def _describe_exception(error: BaseException) -> str:
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    first_line = str(message).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


def _find_user_frame(error: BaseException, cells: Sequence[str]) -> str | None:
    """Return the innermost location of `error` in a cell's package or in code that is not installed."""
    if isinstance(error, SyntaxError) and error.filename and os.path.isfile(error.filename):
        return f"{error.filename}, line {error.lineno}"
    packages = {cell.partition(":")[0].partition(".")[0] for cell in cells} - {"gatework", "torch"}
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        path, package = frame.f_code.co_filename, frame.f_globals.get("__name__", "").partition(".")[0]
        is_library = (
            package == "gatework" or "-packages" in path or path.startswith(sysconfig.get_path("stdlib"))
        )
        if os.path.isfile(path) and (package in packages or not is_library):
            return f"{path}, line {line}, in {frame.f_code.co_qualname}"
    return None


def _find_forward_method(cell: str) -> str | None:
    """Return the location of the cell's `forward`, or None if the cell has not been imported."""
    module, _, name = cell.partition(":")
    with suppress(KeyError, AttributeError):
        code = inspect.unwrap(reduce(getattr, name.split("."), sys.modules[module]).forward).__code__
        return f"{code.co_filename}, line {code.co_firstlineno}, after {name}.forward"
    return None
