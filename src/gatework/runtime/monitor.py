"""Report the bytecode instructions that a step executes, through `sys.monitoring`."""

import contextlib
import dis
import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Protocol

from gatework.compiler.frontend.tracer import UnsupportedCellError
from gatework.runtime.purity import is_layer_module, is_user_module
from gatework.torch_internals import MODULE_CALL_CODE, MODULE_INTERNAL_CODES

_events = sys.monitoring.events
_UNRESERVED_TOOL_IDS = (4, 3)
# Code that runs below these frames is not part of the step.
_BOUNDARY_FUNCTIONS = ("__torch_function__", "__torch_dispatch__", "_find_and_load")


class Abort(BaseException):
    """Stops a step before its next instruction. `except Exception` in the step does not catch it."""


class Observer(Protocol):
    def on_instruction(self, frame: FrameType, offset: int) -> None:
        """Called before each instruction of inspected code."""

    def on_call(self, frame: FrameType, function: Any, first_argument: Any) -> None:
        """Called before inspected code calls `function`."""

    def on_module_call(self, module: Any) -> None:
        """Called before the hooks and `forward` of an `nn.Module` run."""


@functools.lru_cache(maxsize=256)
def decode_instructions(code: CodeType) -> tuple[list[dis.Instruction], dict[int, int]]:
    """Return the instructions of `code`, and the index of the instruction at each bytecode offset."""
    instructions: list[dis.Instruction] = []
    indices = {}
    for instruction in dis.get_instructions(code):
        indices[instruction.offset] = len(instructions)
        if instruction.opname != "EXTENDED_ARG":
            instructions.append(instruction)
    return instructions, indices


def _is_inspected(module_name: str | None) -> bool:
    return is_user_module(module_name) or is_layer_module(module_name)


def is_part_of_step(frame: FrameType | None) -> bool:
    """The standard library counts only where inspected code calls it, and not where torch itself does."""
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
        if frame.f_code.co_name in _BOUNDARY_FUNCTIONS:
            return False
        frame = frame.f_back
    if frame and not _is_inspected(frame.f_globals.get("__name__")):
        return False
    while frame and frame.f_code.co_name not in _BOUNDARY_FUNCTIONS:
        if frame.f_code is run_monitored.__code__:
            return True
        frame = frame.f_back
    return False


def run_monitored[T](function: Callable[[], T], observer: Observer) -> T:
    """Call `function`, and report the code that it executes on this thread to `observer`.

    Callers hold the trace lock, because `sys.monitoring` is process-wide.
    """
    thread_id, instrumented = threading.get_ident(), {}

    def on_start(code: CodeType, offset: int) -> Any:
        if threading.get_ident() != thread_id:
            return None
        frame = sys._getframe(1)
        module_name = frame.f_globals.get("__name__")
        if code is MODULE_CALL_CODE:
            return observer.on_module_call(frame.f_locals["self"])
        if code in MODULE_INTERNAL_CODES or not _is_inspected(module_name):
            return sys.monitoring.DISABLE
        if id(code) not in instrumented and is_part_of_step(frame):
            instrumented[id(code)] = code
            sys.monitoring.set_local_events(tool_id, code, _events.INSTRUCTION | _events.CALL)
        return None

    def on_instruction(code: CodeType, offset: int) -> None:
        if threading.get_ident() == thread_id:
            observer.on_instruction(sys._getframe(1), offset)

    def on_call(code: CodeType, offset: int, function: Any, first_argument: Any) -> None:
        if threading.get_ident() == thread_id:
            observer.on_call(sys._getframe(1), function, first_argument)

    callbacks = {_events.PY_START: on_start, _events.INSTRUCTION: on_instruction, _events.CALL: on_call}
    with _acquire_tool_id(callbacks) as tool_id:
        try:
            sys.monitoring.set_events(tool_id, _events.PY_START)
            return function()
        finally:
            sys.monitoring.set_events(tool_id, 0)
            for code in instrumented.values():
                sys.monitoring.set_local_events(tool_id, code, 0)


@contextlib.contextmanager
def _acquire_tool_id(callbacks: dict[int, Any]) -> Iterator[int]:
    tool_id = next((i for i in _UNRESERVED_TOOL_IDS if sys.monitoring.get_tool(i) is None), None)
    if tool_id is None:
        raise UnsupportedCellError(f"other tools use the `sys.monitoring` IDs {_UNRESERVED_TOOL_IDS}")
    sys.monitoring.use_tool_id(tool_id, "gatework")
    for event, callback in callbacks.items():
        sys.monitoring.register_callback(tool_id, event, callback)
    was_gc_enabled = gc.isenabled()
    gc.disable()  # finalizers of unrelated objects would count as part of the step
    try:
        yield tool_id
    finally:
        if was_gc_enabled:
            gc.enable()
        for event in callbacks:
            sys.monitoring.register_callback(tool_id, event, None)
        sys.monitoring.free_tool_id(tool_id)
