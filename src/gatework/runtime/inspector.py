"""Translate the instructions that a traced step executes into guards, and reject what cannot be repeated."""

import contextlib
import importlib.util
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from dis import Instruction
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gatework.compiler.frontend.tracer import (
    SourceLine,
    UnsupportedCellError,
    find_user_line,
)
from gatework.runtime import purity
from gatework.runtime.custom_functions import validate_attribute_read
from gatework.runtime.guards import GuardBuilder
from gatework.runtime.monitor import Abort, decode_instructions, is_part_of_step
from gatework.runtime.side_effects import Assignment, write_variable
from gatework.torch_internals import (
    GLOBAL_HOOK_TABLES,
    get_computed_weight_name,
    list_hooks,
)

_SIMPLE_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_FAST_BORROW")


def get_definition_line(function: Any) -> SourceLine | None:
    code = getattr(function, "__code__", None)
    return code and (code.co_filename, code.co_firstlineno)


class StepInspector:
    """An observer for `run_monitored`. If not `strict`, it rejects only effects that cannot be undone."""

    def __init__(self, module: nn.Module, strict: bool) -> None:
        self.strict = strict
        self.error: UnsupportedCellError | None = None
        self.executed: dict[tuple[int, int], CodeType] = {}  # by code ID and bytecode offset
        self.name_lines: dict[str, SourceLine | None] = {}  # where each name is assigned, or else first read
        self.assignments: list[Assignment] | None = None  # of the last step, by `collect_assignments`
        self._assigned_names: set[str] = set()
        self._computed_weights: set[str | None] = set()
        self._local_codes: set[int] = set()  # of the functions that the step defines
        self._executed_codes: dict[int, CodeType] = {}
        self._indirect_reflection: set[Any] = set()  # `getattr` and the like, loaded and not yet called
        self.guards = GuardBuilder(module)

    def on_instruction(self, frame: FrameType, offset: int) -> None:
        code = frame.f_code
        if (id(code), offset) in self.executed or not is_part_of_step(frame):
            return
        self.executed[id(code), offset] = code
        instructions, indices = decode_instructions(code)
        with self._abort_on_error(frame):
            self._inspect_instruction(frame, instructions, indices[offset])

    def on_call(self, frame: FrameType, function: Any, first_argument: Any) -> None:
        # By name, because Dynamo replaces `nn.Module.__init__` with a wrapper.
        if (
            frame.f_code.co_qualname == "Module.__init__"
            and frame.f_globals["__name__"] == nn.Module.__module__
        ):
            self.guards.local_modules[id(frame.f_locals["self"])] = frame.f_locals["self"]
        with self._abort_on_error(frame):
            if any(function is reflection for reflection in purity.REFLECTION_FUNCTIONS):
                self._inspect_reflection(frame, function, first_argument)
            elif function is str.format and re.search(r"{\w*\.", first_argument):  # "{0.name}"
                self.guards.add_reflection()
            elif not self.strict or not purity.is_user_module(frame.f_globals.get("__name__")):
                return
            elif any(function is query for query in purity.MODE_QUERIES):
                raise UnsupportedCellError(
                    f"it calls `torch.{function.__name__}`", hint="Read `self.training`."
                )

    def on_module_call(self, module: nn.Module) -> None:
        with self._abort_on_error(None):
            self.guards.add_module_call(module)
            for hook in (*list_hooks(module), *(h for table in GLOBAL_HOOK_TABLES for h in table.values())):
                self._computed_weights.add(name := get_computed_weight_name(hook))
                if name is None and self.strict:
                    reason = "it has a hook, which a kernel would not call"
                    raise UnsupportedCellError(
                        reason, get_definition_line(hook), "Put the hook on the layer."
                    )

    def on_torch_call(self) -> None:
        """A memoized function would keep a tensor that was computed from example weights."""
        frame: FrameType | None = sys._getframe() if self.guards.memoized_codes else None
        while frame:
            if id(frame.f_code) in self.guards.memoized_codes:
                with self._abort_on_error(None):
                    hint = "Register the tensor as a buffer."
                    raise UnsupportedCellError(f"it memoizes a tensor in `{frame.f_code.co_name}`", hint=hint)
            frame = frame.f_back

    def repeat_assignments(self) -> None:
        """Start a step with the attributes that the previous one left, to expose any read of them."""
        for namespace, name, value, _ in self.assignments or ():
            namespace[name] = value

    def collect_assignments(self, batch_size: int, external_tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the per-row tensors that the step has assigned to attributes, and undo those assignments.

        Such an attribute is an output, unless the step reads its earlier value. In that case, or if two
        steps assign different attributes, the assignments remain, and `finish_step` rejects them.
        """
        assignments = [
            assignment
            for assignment in self.guards.snapshot.list_assignments()
            if type(assignment.value) is Tensor
            and assignment.value.shape[:1] == (batch_size,)
            and assignment.name not in self._computed_weights
            and self.guards.is_namespace_reachable(assignment.namespace)
        ]
        previous = assignments if self.assignments is None else self.assignments
        earlier_ids = {id(a.previous_value) for a in assignments} | {
            id(a.value) for a in self.assignments or ()
        }
        keys, previous_keys = (
            [(id(a.namespace), a.name) for a in group] for group in (assignments, previous)
        )
        if keys != previous_keys or not earlier_ids.isdisjoint(map(id, external_tensors)):
            if not assignments:
                raise UnsupportedCellError("the attributes that it assigns change from call to call")
            return []
        self.assignments = assignments
        for namespace, name, _, previous_value in assignments:
            write_variable(namespace, name, previous_value)
        return [assignment.value for assignment in assignments]

    def undo_changes(self) -> list[str]:
        """Undo the step's effects on Python objects, and return the names that had changed."""
        return self.guards.snapshot.restore(self._assigned_names)

    def finish_step(self) -> None:
        """Undo the step's effects on Python objects, and raise if it had any or if it was aborted."""
        changed = [name for name in self.undo_changes() if name not in self._computed_weights]
        if changed and self.strict:
            hint = "Return the value as an output of `gw.scan`, or as a state with `return_steps=True`."
            raise UnsupportedCellError(f"it changes `{changed[0]}`", self.name_lines.get(changed[0]), hint)
        if self.error:
            raise self.error
        for code_id, code in self._executed_codes.items():
            if code_id not in self.guards.function_codes and code_id not in self._local_codes:
                self.guards.mark_unguarded(f"the function `{code.co_name}`")
        if self._indirect_reflection:
            self.guards.mark_unguarded("an attribute with a computed name")

    @contextlib.contextmanager
    def _abort_on_error(self, frame: FrameType | None) -> Iterator[None]:
        try:
            yield
        except UnsupportedCellError as error:
            error.line = error.line or find_user_line(frame)
            self.error = self.error or error
            raise Abort from None

    def _inspect_instruction(self, frame: FrameType, instructions: Sequence[Instruction], index: int) -> None:
        code, opname, name = frame.f_code, instructions[index].opname, instructions[index].argval
        is_user_code = purity.is_user_module(frame.f_globals.get("__name__"))
        if is_user_code and id(code) not in self._executed_codes:
            self._executed_codes[id(code)] = code
            self.guards.add_attribute_name(code.co_name)  # an operator or a protocol calls it without a name
        if instructions[index - 1].opname == "IMPORT_NAME":
            level, target = instructions[index - 3].argval, instructions[index - 1].argval
            self.guards.add_import(
                importlib.util.resolve_name("." * level + target, frame.f_globals.get("__package__"))
            )

        if opname == "LOAD_ATTR" and is_user_code and self.strict:
            validate_attribute_read(code.co_name, instructions[index:])
        if opname.endswith(("_ATTR", "_DEREF", "_GLOBAL", "_NAME")) or opname == "IMPORT_FROM":
            if opname.startswith(("STORE", "DELETE")):
                self._assigned_names.add(name)
                self.name_lines[name] = find_user_line(frame)
            self.name_lines.setdefault(name, find_user_line(frame))
            if not opname.endswith(("_GLOBAL", "_NAME")):
                self.guards.add_attribute_name(name)
                previous = instructions[index - 1]
                owner = frame.f_globals.get(previous.argval) if previous.opname == "LOAD_GLOBAL" else None
                if is_user_code and not name.startswith("__") and not isinstance(owner, ModuleType):
                    self.guards.add_library_function(torch.Tensor, name)
            elif opname != "IMPORT_NAME":
                loads = itertools.takewhile(lambda i: i.opname == "LOAD_ATTR", instructions[index + 1 :])
                self._inspect_global(frame.f_globals, name, [load.argval for load in loads], is_user_code)
        elif opname == "LOAD_CONST" and isinstance(name, CodeType):
            self._local_codes.add(id(name))
        elif opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(name) is int:
            self.guards.integers.add(name)
        elif opname == "PUSH_EXC_INFO":
            self.guards.add_failed_lookup()
        elif opname == "MATCH_CLASS":
            self.guards.add_reflection()

    def _inspect_global(
        self, namespace: dict[str, Any], name: str, attributes: Sequence[str], is_user_code: bool
    ) -> None:
        if is_user_code:
            self.guards.add_global(namespace, name, attributes)
            self._indirect_reflection.update(f for f in purity.REFLECTION_FUNCTIONS if f.__name__ == name)
        elif attributes and type(namespace.get(name)) is ModuleType:  # `F.linear` in `nn.Linear.forward`
            self.guards.add_library_function(namespace[name], attributes[0])

    def _inspect_reflection(self, frame: FrameType, function: Any, owner: Any) -> None:
        self._indirect_reflection.discard(function)
        instructions, indices = decode_instructions(frame.f_code)
        index = indices[frame.f_lasti]
        argument_count = instructions[index].arg if instructions[index].opname == "CALL" else 0
        loads = instructions[index - (argument_count or 1) + 1 : index]  # the arguments after the first
        is_literal = (
            loads and loads[0].opname == "LOAD_CONST" and all(i.opname in _SIMPLE_LOADS for i in loads)
        )
        if is_literal and not any(i.is_jump_target for i in (*loads[1:], instructions[index])):
            names = [loads[0].argval]
            self.guards.add_attribute_name(names[0])
            self.guards.add_failed_lookup()
        else:
            names = list(vars(owner)) if isinstance(owner, type | ModuleType) else []
            self.guards.add_reflection(owner)
        if function in (setattr, delattr):
            self._assigned_names.update(names)


class PathChecker:
    """An observer that aborts a step before any instruction that tracing did not execute."""

    def __init__(self, executed: dict[tuple[int, int], CodeType]) -> None:
        self.executed = executed
        # The namespace, name and previous value of each weight that a hook has recomputed.
        self.computed_weights: list[tuple[dict[str, Any], str, Any]] = []

    def on_instruction(self, frame: FrameType, offset: int) -> None:
        if (id(frame.f_code), offset) not in self.executed and is_part_of_step(frame):
            raise Abort

    def on_call(self, frame: FrameType, function: Any, first_argument: Any) -> None:
        pass

    def on_module_call(self, module: nn.Module) -> None:
        for name in map(get_computed_weight_name, list_hooks(module)):
            if not name:
                raise Abort
            if name in vars(module):
                self.computed_weights.append((vars(module), name, vars(module)[name]))
