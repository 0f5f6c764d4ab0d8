"""Trace a user's module, and decide on each call whether the trace still holds.

There are three tiers. If the guard covers everything that the step reads, it alone validates the trace.
Otherwise each call also replays one step and compares its signature. A step with side effects has no trace.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gatework.backends.batch_layout import BatchLayout
from gatework.compiler.frontend.flat_step import Specs, get_specs
from gatework.compiler.frontend.lowering import TRACE_BATCH_SIZES
from gatework.compiler.frontend.program import run_isolated, trace_initial_states
from gatework.compiler.frontend.tracer import (
    ExampleWeights,
    SourceLine,
    Tensors,
    UnsupportedCellError,
    tracing_state,
)
from gatework.runtime.cell import CellTrace, Direction, TraceRequest
from gatework.runtime.compilation_cache import trace_lock
from gatework.runtime.custom_functions import FunctionObserver
from gatework.runtime.inspector import PathChecker, StepInspector
from gatework.runtime.monitor import Abort, run_monitored
from gatework.runtime.side_effects import preserve_attributes
from gatework.runtime.signature import Signature, SignatureRecorder, match_signature, scale_signature
from gatework.torch_internals import (
    disable_dispatch_modes,
    disable_parametrization_cache,
)


@dataclass
class _Phase:
    """The recordings of the first step, or of the recurrent step."""

    state_specs: Specs
    state_type: Any
    signatures: dict[int, Signature] = field(default_factory=dict)  # by batch size
    # For each recording and each of its external tensors, the index of the weight that it became.
    weight_indices: list[list[int | None]] = field(default_factory=list)

    def get_signature(self, batch_size: int) -> Signature:
        return scale_signature(
            [self.signatures[size] for size in TRACE_BATCH_SIZES], TRACE_BATCH_SIZES, batch_size
        )


class ModuleTrace(CellTrace):
    """It holds no reference to the module or its weights, so it serves every module that passes its guard."""

    def __init__(self, cell: Any, request: TraceRequest) -> None:
        self.request, self.state_type = request, cell.state_type
        self.phases: dict[bool, _Phase] = {}
        self.verified_batch_sizes: set[int] = set()
        self.backward_lines: dict[SourceLine, str] = {}  # those of custom Functions, with a description
        self.output_count = 0  # not counting the assigned attributes
        weights, inspector = ExampleWeights(copies=request.initial_only), None
        try:
            inspector = StepInspector(cell.module, strict=not request.initial_only)
            result = run_isolated(lambda: self._compile(copy.copy(cell), weights, inspector))
        except Exception as error:
            if isinstance(error, UnsupportedCellError) and error.line in self.backward_lines:
                error.reason = f"in {self.backward_lines[error.line]}, {error.reason}"
            result, weights = cell.format_fallback_message(error), ExampleWeights()
        assignments = (inspector and not isinstance(result, str) and inspector.assignments) or []
        self.assigned_names = [assignment.name for assignment in assignments]
        namespaces = [assignment.namespace for assignment in assignments]
        self.guard = (
            inspector.guards.build_guard(weights.originals, namespaces) if inspector else lambda module: []
        )
        if inspector and not isinstance(result, str):
            self.unguarded_read = inspector.guards.unguarded_read
            self.executed, self.names = inspector.executed, set(inspector.name_lines)
            self.namespaces = inspector.guards.list_global_namespaces()
            self.integers = inspector.guards.integers  # possible thresholds on the batch size
            self.container_ids = inspector.guards.snapshot.get_container_ids()
            is_opaque = any(None in group for phase in self.phases.values() for group in phase.weight_indices)
            if self.unguarded_read and is_opaque and not request.initial_only:
                problem = UnsupportedCellError(
                    f"it reads {self.unguarded_read}, and builds a tensor outside torch's API"
                )
                result, self.unguarded_read = cell.format_fallback_message(problem), None
        # A replay of a step that may have side effects is unsafe, so such a trace is used only once.
        self.single_use_weights = weights.originals if self.unguarded_read and request.initial_only else None
        super().__init__(result, weights.originals if not isinstance(result, str) else ())

    def get_weights(self, direction: Direction, layout: BatchLayout) -> Sequence[Tensor] | None:
        cell: Any = direction.cell
        weights = self.guard(cell.module)
        if weights is None:
            return None
        if type(self.result) is str:
            return ()
        if cell.allows_assignments:
            cell.output_count, cell.assigned_attributes = (
                self.output_count,
                [*zip(weights, self.assigned_names)],
            )
            weights = weights[len(self.assigned_names) :]
        if self.unguarded_read and self.request.initial_only:
            weights, self.single_use_weights = self.single_use_weights, None
        elif self.unguarded_read:
            device, batch_size = direction.inputs[0].device, layout.batch_size or 1
            if (weights := self.replay(cell, batch_size, device)) is not None:
                # A threshold on the batch size may have moved, which shows at the smallest or largest size.
                self.verified_batch_sizes.discard(min(layout.distinct_batch_sizes, default=0))
                self.verified_batch_sizes.add(batch_size)
            else:  # the trace may still hold at other batch sizes
                self.verified_batch_sizes.clear()
                weights = self.replay(cell, TRACE_BATCH_SIZES[0], device)
        if weights is not None:
            cell.state_type = self.state_type
        return weights

    def check_batch_sizes(self, direction: Direction, layout: BatchLayout) -> str | None:
        if self.verified_batch_sizes >= layout.distinct_batch_sizes:
            return None
        return self.verify_batch_sizes(
            direction.cell, layout.distinct_batch_sizes, direction.inputs[0].device
        )

    def verify_batch_sizes(
        self, cell: Any, batch_sizes: Iterable[int], device: torch.device, convert: Callable = Tensor.detach
    ) -> str | None:
        """Replay the step at each batch size that is not yet verified; return a message if one differs."""
        for batch_size in sorted({*batch_sizes} - self.verified_batch_sizes, reverse=True):
            if self.replay(cell, batch_size, device, convert) is None:
                reason = f"its operations at batch size {batch_size} on {device} differ from the traced ones"
                return cell.format_fallback_message(UnsupportedCellError(reason))
            if device.type != "meta":
                self.verified_batch_sizes.add(batch_size)
        return None

    def replay(
        self, cell: Any, batch_size: int, device: torch.device, convert: Callable = Tensor.detach
    ) -> list[Tensor] | None:
        """Run each phase on zeros. Return the weights that it uses, or None if it differs from the trace.

        A step stops before its first unknown instruction or torch call, so it can have no new side effect.
        """
        run_phases = functools.partial(self._replay_phases, cell, batch_size, device, convert)
        with trace_lock:
            # Custom Functions save tensors, which must not reach the caller's activation checkpoint.
            return run_isolated(run_phases) if self.backward_lines else run_phases()

    def _replay_phases(
        self, cell: Any, batch_size: int, device: torch.device, convert: Callable
    ) -> list[Tensor] | None:
        weights: dict[int, Tensor] = {}
        checker = PathChecker(self.executed)
        cell, has_backward = copy.copy(cell), bool(self.backward_lines)
        if has_backward:  # autograd must record the same Functions as in the trace
            convert = functools.partial(_convert_to_leaf, convert)
        with (
            _enter_replay(checker, device, bool(self.result.random_inputs)),
            preserve_attributes(cell.assigned_attributes),
        ):
            for phase in self.phases.values():
                inputs, states = (
                    tuple(
                        [
                            torch.zeros(batch_size, *shape, dtype=dtype, device=device)
                            for shape, dtype in specs
                        ]
                    )
                    for specs in (self.request.input_specs, phase.state_specs)
                )
                for tensor in inputs + states if has_backward else ():
                    tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())
                observer: Any = FunctionObserver(checker, {}) if has_backward else checker
                recorder = SignatureRecorder(
                    inputs + states, match_signature(phase.get_signature(batch_size))
                )
                recorder.convert_external, cell.state_type = convert, phase.state_type
                try:
                    _run_step(cell, inputs, states or None, recorder, observer)
                except Abort:
                    return None
                except Exception:
                    if batch_size > 1 or self.unguarded_read:
                        return None
                    continue  # a bare `squeeze()` drops the batch axis, which a kernel keeps
                for indices in phase.weight_indices:
                    for index, tensor in zip(indices, recorder.external_tensors):
                        if index is not None and weights.setdefault(index, tensor) is not tensor:
                            return None
        return [weights[index] for index in sorted(weights)]

    def _compile(self, cell: Any, weights: ExampleWeights, inspector: StepInspector) -> Any:
        def run_inspected_step(
            _: Any, inputs: Sequence[Tensor], states: Tensors | None
        ) -> tuple[Tensors, Tensors]:
            signature: Signature = []
            batch_size, state_specs = len(inputs[0]), get_specs(states or (), 1)
            phase = self.phases.setdefault(states is None, _Phase(state_specs, cell.state_type))

            def append_call(tokens: tuple[Any, ...]) -> None:
                inspector.on_torch_call()
                signature.append(tokens)

            recorder = SignatureRecorder([*inputs, *(states or ())], append_call)
            observer = FunctionObserver(inspector, self.backward_lines) if inspector.strict else inspector
            try:
                inspector.repeat_assignments()
                with disable_parametrization_cache():
                    outputs, next_states = _run_step(cell, inputs, states, recorder, observer)
                self.output_count = len(outputs)
                if cell.allows_assignments and inspector.strict:
                    outputs += tuple(inspector.collect_assignments(batch_size, recorder.external_tensors))
            except Exception:
                if cell.allows_assignments and inspector.assignments is None:
                    inspector.undo_changes()  # the error is the reason, not the assignments before it
                raise
            finally:
                inspector.finish_step()
            if phase.signatures.setdefault(batch_size, signature) != signature:
                raise UnsupportedCellError("its operations change from call to call")
            phase.weight_indices.append([weights.indices.get(id(t)) for t in recorder.external_tensors])
            self.state_type = cell.state_type
            return outputs, next_states

        request = self.request
        if request.initial_only:
            return trace_initial_states(run_inspected_step, weights, request.input_specs)
        return request.compile(run_inspected_step, weights, False)


def _convert_to_leaf(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """As for an example weight, a frozen parameter requires a gradient too."""
    is_parameter = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()
    return convert(tensor).requires_grad_(is_parameter or tensor.requires_grad)


def _run_step(
    cell: Any, inputs: Sequence[Tensor], states: Tensors | None, recorder: SignatureRecorder, observer: Any
) -> tuple[Tensors, Tensors]:
    device = inputs[0].device

    def run_cell() -> tuple[Tensors, Tensors]:
        results = cell((), inputs, states)
        if isinstance(observer, FunctionObserver):
            observer.run_backwards(recorder.record_call, device)
        return results

    with recorder:
        results = run_monitored(run_cell, observer)
    recorder.record_call("return", results, {"type": cell.state_type})
    return results


@contextlib.contextmanager
def _enter_replay(checker: PathChecker, device: torch.device, is_random: bool) -> Any:
    """Hide a replay from the caller's modes and random generator, and undo what weight-norm hooks assign."""
    devices = [device] if device.type == "cuda" else []
    with disable_dispatch_modes(), disable_parametrization_cache(), torch.enable_grad():
        was_tracing, tracing_state.is_tracing = tracing_state.is_tracing, True
        try:
            with torch.random.fork_rng(devices, enabled=is_random):
                yield
        finally:
            tracing_state.is_tracing = was_tracing
            for owner, name, value in reversed(checker.computed_weights):
                owner[name] = value
