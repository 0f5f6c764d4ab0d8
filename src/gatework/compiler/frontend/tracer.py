"""Run a step once on example tensors and record the ATen operators that it calls."""

import contextlib
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from gatework import torch_internals
from gatework.compiler.frontend.decompositions import call_decomposed
from gatework.torch_internals import EagerDispatchMode, get_schema, get_storage_id, tree_map_only

Tensors = tuple[Tensor, ...]
# (weights, inputs, states) -> (outputs, next states). States of None request the cell's initial states.
Step = Callable[[Sequence[Tensor], Sequence[Tensor], Tensors | None], tuple[Tensors, Tensors]]
SourceLine = tuple[str, int]

LIBRARY_DIRECTORIES = tuple(os.path.dirname(m.__file__ or "") + os.sep for m in (torch, torch_internals))
_VALUE_READS = {
    *("item", "tolist", "numpy", "data_ptr", "__array__", "__dlpack__", "__repr__", "__format__"),
    *("__bool__", "__int__", "__float__", "__complex__", "__index__"),
}
_TENSOR_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_AUTOGRAD_METHODS = {"register_hook", "retain_grad", "backward", "grad"}
_AUTOGRAD_ATTRIBUTES = {"requires_grad", "grad", "grad_fn", "is_leaf"}  # differ on example tensors
# `Function.apply` asks these of a tensor subclass, such as a fake weight, where raising aborts the process.
_METADATA_QUERIES = {"device", "layout", "dim", "size", "sym_size", "stride", "sym_stride", "sym_numel"}
_IN_PLACE_HINT = "Use the out-of-place form, such as `a = a + b` for `a += b`, or `clone` the tensor first."
_WITH_COEFFICIENTS = {"add", "sub", "rsub", "addmm", "addmv", "baddbmm"}  # take `alpha` or `beta`


class UnsupportedCellError(Exception):
    """The step does something that a kernel cannot reproduce."""

    def __init__(self, reason: str, line: SourceLine | None = None, hint: str = "") -> None:
        super().__init__(reason)
        self.reason, self.line, self.hint = reason, line, hint


class Call(NamedTuple):
    """One recorded operator call."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor]
    shapes: list[torch.Size]  # of the results when they were returned; `squeeze_` changes them later
    with_grad: bool
    line: SourceLine
    random_sample: Tensor | None = None  # a copy of the result of a random operator
    value_read_count: int = 0  # how often the step had read a tensor into Python before this call
    in_custom_function: bool = False  # whose backward a replay of this call would omit

    @property
    def name(self) -> str:
        """The operator's name, without the underscore of an in-place variant."""
        return self.op.overloadpacket.__name__.removesuffix("_")

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments by name. Those left at their defaults are absent."""
        return {a.name: value for a, value in zip(get_schema(self.op).arguments, self.args)} | self.kwargs

    @property
    def reads(self) -> list[Tensor]:
        return filter_tensors([*self.args, *self.kwargs.values()])

    @property
    def writes(self) -> list[Tensor]:
        schema = get_schema(self.op)
        if not schema.is_mutable:
            return []
        names = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        return filter_tensors([self.arguments.get(name) for name in names])


@dataclass(frozen=True)
class Backward:
    """One recorded call of the backward of a custom `autograd.Function`."""

    name: str
    line: SourceLine
    context: Any
    grad_outputs: list[Tensor]
    results: tuple[Any, ...]
    start: int  # the range of its operator calls, which follow the step's own
    end: int


class Trace(NamedTuple):
    calls: list[Call]
    weights: Tensors
    inputs: Tensors
    states: Tensors
    outputs: Tensors
    next_states: Tensors
    value_read_count: int = 0
    backwards: Sequence[Backward] = ()  # if there are any, `calls` needs `insert_backwards`


class _TracingState(threading.local):
    is_tracing = False  # a layer that the traced step calls runs as a loop
    recorder: "_Recorder | None" = None


tracing_state = _TracingState()


class ExampleWeights:
    """CPU substitutes for the tensors that a step reads besides its inputs and states."""

    def __init__(self, weights: Iterable[Tensor] = (), copies: bool = False) -> None:
        self.originals: list[Tensor] = []
        self.examples: list[Tensor] = []
        self.indices: dict[int, int] = {}  # by the ID of the original
        # Copies keep their dtype. Other examples are float32, and share memory with a float32 CPU original.
        self.copies = copies
        for weight in weights:
            self.add_weight(weight)

    def add_weight(self, weight: Tensor) -> None:
        if type(weight) in (Tensor, Parameter) and not weight.is_meta:
            example = weight.detach().to("cpu", copy=self.copies or weight.is_inference())
        else:  # it has no readable values, as under export
            generator = torch.Generator().manual_seed(0)
            example = torch.rand([int(size) for size in weight.shape], generator=generator) * 0.2 + 0.05
            is_integer = not weight.dtype.is_floating_point and not weight.dtype.is_complex
            example = (example.long() if is_integer else example).to(weight.dtype)
        if example.is_floating_point() or example.is_complex():
            if not self.copies:
                example = example.to(torch.complex64 if example.is_complex() else torch.float32)
            # Batch norm rejects statistics that require a gradient.
            example.requires_grad_(isinstance(weight, Parameter) or weight.requires_grad)
        self.indices[id(weight)] = len(self.examples)
        self.originals.append(weight)
        self.examples.append(example)


def record_step(
    step: Step, weights: ExampleWeights, inputs: Tensors, states: Tensors | None, strict: bool = True
) -> Trace:
    """Record one call of `step`. Each other tensor that it uses is added to `weights` and substituted.

    Raises:
        UnsupportedCellError: If `strict` and the step reads values into Python or mutates its arguments.
    """
    recorder = _Recorder(weights, [*inputs, *(states or ())], strict)
    try:
        tracing_state.recorder = recorder
        with _WeightSubstitution(recorder), recorder:
            outputs, next_states = step(tuple(weights.examples), inputs, states)
    except RuntimeError as error:
        if not strict or "leaf Variable" not in str(
            error
        ):  # autograd raises before the recorder sees the call
            raise
        reason = "it changes its input, its state or a weight in place"
        raise UnsupportedCellError(reason, find_error_line(error), _IN_PLACE_HINT) from None
    finally:
        tracing_state.recorder = None
        if recorder.rng_state is not None:
            torch.set_rng_state(recorder.rng_state)
        if recorder.errors:  # even if the step has caught it
            raise recorder.errors[0]
    calls = recorder.calls
    if not strict or not any(call.in_custom_function for call in calls):
        calls = eliminate_dead_code(calls, outputs + next_states)
    tensors = tuple(weights.examples), inputs, states or (), outputs, next_states
    return Trace(calls, *tensors, recorder.value_read_count, recorder.backwards)


def record_backward(context: Any, function: Any, run: Callable[[Any], tuple[Any, Any]]) -> tuple[Any, ...]:
    """Call `run(context)`, which returns the arguments and results of a backward, and return the results."""
    recorder = tracing_state.recorder
    start = len(recorder.calls) if recorder else 0
    grad_outputs, results = run(context)
    if recorder:
        method = function.vjp if function.backward is torch.autograd.Function.backward else function.backward
        code = inspect.unwrap(method).__code__
        line, end = (code.co_filename, code.co_firstlineno), len(recorder.calls)
        substitutes = tree_map_only(Tensor, recorder.substitute_weight, results)
        recorder.backwards.append(
            Backward(function.__name__, line, context, grad_outputs, substitutes, start, end)
        )
    return results


def eliminate_dead_code(calls: Sequence[Call], targets: Iterable[Tensor]) -> list[Call]:
    """Return the calls that `targets` depend on, through arguments or through writes to a view."""
    live = {id(tensor): get_storage_id(tensor) for tensor in targets}
    live_calls = []
    for call in reversed(calls):
        writes_live = any(get_storage_id(tensor) in live.values() for tensor in call.writes)
        if writes_live or any(id(tensor) in live for tensor in call.results):
            live_calls.append(call)
            live.update({id(tensor): get_storage_id(tensor) for tensor in call.reads})
    return live_calls[::-1]


def find_user_line(frame: FrameType | None = None) -> SourceLine | None:
    """Return the step's innermost line outside torch, Gatework and the standard library."""
    frame = frame or sys._getframe()
    while frame and frame.f_code is not record_step.__code__:
        if _is_user_frame(frame):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def find_error_line(error: BaseException) -> SourceLine | None:
    """Return the innermost line of the step in the traceback of `error`."""
    lines = [
        (frame.f_code.co_filename, line_number)
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if _is_user_frame(frame)
    ]
    return lines[-1] if lines else None


def _is_user_frame(frame: FrameType) -> bool:
    is_stdlib = str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names
    return not is_stdlib and not frame.f_code.co_filename.startswith(LIBRARY_DIRECTORIES)


def filter_tensors(values: Iterable[Any]) -> list[Tensor]:
    """An operator's arguments and results nest at most one level."""
    items = [item for value in values for item in (value if isinstance(value, list | tuple) else (value,))]
    return [item for item in items if isinstance(item, Tensor)]


def _contains_tensor(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(v, Tensor) or _contains_tensor(v) for v in value
    )


def _make_value_read_error(name: str) -> UnsupportedCellError:
    hint = "A cell is traced before it sees data. Keep values in tensors and select with `torch.where`."
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(LIBRARY_DIRECTORIES):
        if frame.f_globals["__name__"].startswith("torch.distributions."):
            hint = "`torch.distributions` checks its arguments. Pass `validate_args=False`."
        frame = frame.f_back
    action = "branches on a tensor" if name == "__bool__" else f"reads a tensor into Python with `{name}`"
    return UnsupportedCellError(f"it {action}", hint=hint)


def _is_called_by_torch() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARY_DIRECTORIES[1]):
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(LIBRARY_DIRECTORIES[0])


class _WeightSubstitution(TorchFunctionMode):
    """Substitutes example weights at each use, so the cell, which other threads may run, is unchanged."""

    def __init__(self, recorder: "_Recorder") -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, recorder = getattr(func, "__name__", ""), kwargs or {}, self.recorder
        attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else ""
        recorder.value_read_count += name in _VALUE_READS
        with recorder.collect_errors():
            if recorder.strict:
                self._validate_call(name, attribute, [*args, *kwargs.values()])
            args, kwargs = tree_map_only(Tensor, recorder.substitute_weight, (args, kwargs))
        if name == "cuda":  # the trace runs on the CPU, whichever device the step names
            func, args, kwargs = Tensor.cpu, args[:1], {}
        elif name == "to":
            args = [
                "cpu" if isinstance(arg, str | torch.device | int) and index == 1 else arg
                for index, arg in enumerate(args)
            ]
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        if attribute == "data":
            func = Tensor.detach  # equivalent, and visible to the recorder
        if name == "detach_":  # autograd implements it without reaching the dispatch mode
            return recorder.__torch_dispatch__(torch.ops.aten.detach_.default, (), args)
        result = call_decomposed(func, args, kwargs) if recorder.strict else func(*args, **kwargs)
        if name.removesuffix("_") in _WITH_COEFFICIENTS:
            # The dispatcher drops an explicit 1, which would give that value a graph of its own.
            recorder.calls[-1].kwargs.update({k: kwargs[k] for k in ("alpha", "beta") if k in kwargs})
        return result

    def _validate_call(self, name: str, attribute: str, arguments: list[Any]) -> None:
        if name in _TENSOR_CONSTRUCTORS and any(map(_contains_tensor, arguments)):
            hint = "That copies their values once. Use `torch.stack`."
            raise UnsupportedCellError(f"it calls `{name}` on a list of tensors", hint=hint)
        if name in _VALUE_READS:
            raise _make_value_read_error(name)
        if name in _AUTOGRAD_METHODS:
            raise UnsupportedCellError(f"it calls `{name}`")
        if name == "__set__":
            raise UnsupportedCellError("it assigns to an attribute of a tensor, such as `.data`")
        if attribute == "requires_grad" and not torch_internals.is_forward_grad_enabled():
            return  # in the forward of a Function, whose bytecode shows what depends on it
        if attribute in _AUTOGRAD_ATTRIBUTES and not _is_called_by_torch():
            raise UnsupportedCellError(f"it reads a tensor's `{attribute}`")


class _Recorder(EagerDispatchMode):
    def __init__(self, weights: ExampleWeights, arguments: Sequence[Tensor], strict: bool) -> None:
        super().__init__()
        self.weights, self.strict = weights, strict
        self.calls: list[Call] = []
        self.backwards: list[Backward] = []
        self.errors: list[UnsupportedCellError] = []
        self.known_ids = {id(tensor) for tensor in (*weights.examples, *arguments)}
        self.argument_storages = {get_storage_id(tensor) for tensor in arguments}
        self.intermediate_storages: set[int] = set()
        self.rng_state: Tensor | None = None
        self.is_paused = False
        self.value_read_count = 0

    @contextlib.contextmanager
    def collect_errors(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedCellError as error:
            error.line = error.line or find_user_line()
            self.errors.append(error)
            raise

    def protect_arguments(self, tensors: Iterable[Tensor]) -> None:
        """Reject in-place changes to `tensors`, which stand for the step's arguments."""
        self.argument_storages.update(map(get_storage_id, tensors))
        self.intermediate_storages -= self.argument_storages

    def substitute_weight(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self.known_ids:
            return tensor
        if id(tensor) not in self.weights.indices:
            if torch_internals.is_functorch_wrapped_tensor(tensor):
                raise UnsupportedCellError("it uses a `torch.func` transform")
            self.is_paused = True
            try:
                with torch.enable_grad():
                    self.weights.add_weight(tensor)
            finally:
                self.is_paused = False
            self.known_ids.add(id(self.weights.examples[-1]))
        return self.weights.examples[self.weights.indices[id(tensor)]]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A call that bypasses the Python API arrives with the function modes still active.
        with torch_internals.DisableTorchFunction():
            return (
                func(*args, **(kwargs or {}))
                if self.is_paused or func.overloadpacket.__name__ in _METADATA_QUERIES
                else self._record_call(func, args, kwargs or {})
            )

    def _record_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        line = find_user_line() or ("", 0)
        call = Call(op, args, kwargs, [], [], torch.is_grad_enabled(), line, None, self.value_read_count)
        self.value_read_count += torch.Tag.data_dependent_output in op.tags
        with self.collect_errors():
            if not torch_internals.is_forward_grad_enabled():  # `Function.apply` disables it
                # `apply` takes a view of an argument that `forward` returns, which can be a weight.
                args = tree_map_only(Tensor, self.substitute_weight, args) if call.name == "view" else args
                call = call._replace(args=args, in_custom_function=True)
            if self.strict:
                self._validate_call(call)
            if call.name != "lift_fresh" and not self.known_ids.issuperset(map(id, call.reads)):
                raise UnsupportedCellError(f"it calls `{call.name}` on a weight outside torch's Python API")
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if is_random and self.rng_state is None:
            self.rng_state = torch.get_rng_state()
        result = op(*args, **kwargs)
        call.results.extend(filter_tensors([result]))
        call.shapes.extend(tensor.shape for tensor in call.results)
        self.known_ids.update(map(id, call.results))
        if self.strict:
            read_storages = {*map(get_storage_id, call.reads)}
            self.intermediate_storages |= {*map(get_storage_id, call.results)} - read_storages
        self.calls.append(call._replace(random_sample=call.results[0].clone()) if is_random else call)
        return result

    def _validate_call(self, call: Call) -> None:
        """Reject a call before it can have an effect."""
        if torch.is_inference_mode_enabled():
            raise UnsupportedCellError("it enters inference mode", hint="Use `torch.no_grad()`.")
        if torch.Tag.data_dependent_output in call.op.tags:
            raise _make_value_read_error(call.name)
        has_mask = any(tensor.dtype in (torch.bool, torch.uint8) for tensor in call.reads[1:])
        # torch tags all indexing, although only a mask has this effect.
        if has_mask if call.name == "index" else torch.Tag.dynamic_output_shape in call.op.tags:
            raise UnsupportedCellError(
                f"it calls `{call.name}`, whose result's shape depends on values",
                hint="Select with `torch.where` instead of indexing with a mask." * has_mask,
            )
        if any(tensor.layout != torch.strided for tensor in call.reads):
            raise UnsupportedCellError(f"it calls `{call.name}` on a sparse tensor")
        if call.kwargs.get("generator") is not None:
            raise UnsupportedCellError(f"it calls `{call.name}` with its own generator")
        # Batch norm updates its statistics without declaring it in its schema.
        if "batch_norm" in call.name and call.arguments.get("training"):
            raise UnsupportedCellError("it calls `batch_norm` in training mode")
        for storage_id in map(get_storage_id, call.writes):
            if storage_id not in self.intermediate_storages:
                target = (
                    "its input or state" if storage_id in self.argument_storages else "a weight or buffer"
                )
                raise UnsupportedCellError(
                    f"it changes {target} in place with `{call.name}_`", hint=_IN_PLACE_HINT
                )
