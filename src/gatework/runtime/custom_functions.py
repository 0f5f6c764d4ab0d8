"""Find the custom `autograd.Function`s that a step applies, so that their backward can run as part of it."""

import itertools
from collections.abc import Callable, Sequence
from dis import Instruction
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gatework.compiler.frontend.tracer import SourceLine, UnsupportedCellError, record_backward
from gatework.runtime.monitor import Observer
from gatework.torch_internals import get_function_class, get_gradient_metadata, is_forward_grad_enabled

_CONDITION_OPCODES = ("TO_BOOL", "LOAD_CONST", "LOAD_SMALL_INT", "BINARY_OP", "BINARY_SUBSCR")
_SAVING_OPCODES = ("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "STORE_ATTR", "CALL", "POP_TOP", "NOT_TAKEN")


def validate_attribute_read(function_name: str, instructions: Sequence[Instruction]) -> None:
    """Check an attribute load, the first of `instructions`: a trace requires gradients, a call may not.

    A forward may test that only in an `if` statement that does nothing but save values for the backward.
    """
    name = instructions[0].argval
    if name not in ("requires_grad", "needs_input_grad") or function_name == "setup_context":
        return
    if is_forward_grad_enabled():  # outside a forward
        return
    jump, *rest = itertools.dropwhile(lambda i: i.opname in _CONDITION_OPCODES, instructions[1:])
    if jump.opname != "POP_JUMP_IF_FALSE" or not all(
        i.opname.startswith(_SAVING_OPCODES) or (i.opname, i.argval) == ("LOAD_ATTR", "save_for_backward")
        for i in rest
        if i.offset < jump.argval
    ):
        reason = f"the forward of its custom `autograd.Function` depends on `{name}`"
        raise UnsupportedCellError(reason, hint="Test it only to skip `ctx.save_for_backward`.")


class FunctionObserver:
    """Wraps an observer. `apply` runs no Python code, so a Function shows as a frame that takes `ctx`."""

    def __init__(self, observer: Observer, lines: dict[SourceLine, str]) -> None:
        self.on_call, self.on_module_call = observer.on_call, observer.on_module_call
        self.contexts: list[Any] = []
        self._observer, self._lines = observer, lines  # receives the method that executes each line
        self._frame: FrameType | None = None
        self._method: str | None = None  # the backward that is running

    def on_instruction(self, frame: FrameType, offset: int) -> None:
        if self._method:
            code = frame.f_code
            for line in (frame.f_lineno, code.co_firstlineno):
                self._lines.setdefault((code.co_filename, line), self._method)
        elif frame is not self._frame and frame.f_code.co_argcount:
            self._frame, first = frame, frame.f_locals.get(frame.f_code.co_varnames[0])
            if issubclass(type(first), BackwardCFunction) and first not in self.contexts:
                self.contexts.append(first)
        self._observer.on_instruction(frame, offset)

    def run_backwards(self, record_call: Callable[[Any, Any], None], device: torch.device) -> None:
        """Call the backward of each Function that autograd recorded, with gradients of zero."""
        self._frame = None
        for context in self.contexts:
            if any(context.needs_input_grad) and context.next_functions:
                function = get_function_class(context)
                self._method = f"the backward of the `autograd.Function` `{function.__name__}`"
                try:
                    record_call(function, record_backward(context, function, partial(_call_backward, device)))
                except UnsupportedCellError:
                    raise
                except Exception as error:
                    raise UnsupportedCellError(f"{self._method} raised {error!r}") from error


def _call_backward(device: torch.device, context: Any) -> tuple[list[Tensor], tuple[Any, ...]]:
    with torch.no_grad():
        grads = [torch.zeros(m.shape, dtype=m.dtype, device=device) for m in get_gradient_metadata(context)]
        results = context.apply(*grads)
    return grads, results if isinstance(results, tuple) else (results,)
