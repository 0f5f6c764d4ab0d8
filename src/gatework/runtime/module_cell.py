"""A user's module as a cell."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, nn

from gatework.backends.batch_layout import BatchLayout
from gatework.compiler.frontend.flat_step import get_specs
from gatework.compiler.frontend.tracer import Tensors, UnsupportedCellError, tracing_state
from gatework.runtime.cell import Cell, CellTrace, Direction, TraceRequest, find_trace
from gatework.runtime.compilation_cache import CompilationCache
from gatework.runtime.inspector import get_definition_line
from gatework.runtime.module_trace import ModuleTrace


class ModuleCell(Cell):
    """Calls a module, which finds its own weights. An instance serves one call of a layer."""

    # Whether a trace may append the tensors that the step assigns to attributes to its outputs. It then sets
    # the step's own output count, and the namespace and name of each attribute.
    allows_assignments = False
    output_count = 0
    assigned_attributes: Sequence[tuple[dict[str, Any], str]] = ()

    def __init__(self, module: Any, cache: CompilationCache, config: Any, state_type: Any) -> None:
        self.module, self.cache = module, cache
        self.config = config  # whether all states are outputs
        self.state_type = state_type  # as passed to the layer, and after a step as returned by the module
        self.variant: Hashable = config, state_type

    def get_function(self) -> Any:
        return self.module.forward

    @property
    def name(self) -> str:  # type: ignore[override]
        return type(self.module).__name__

    def __call__(
        self, weights: Sequence[Tensor], inputs: Sequence[Tensor], states: Tensors | None
    ) -> tuple[Tensors, Tensors]:
        try:
            state = self.module(inputs[0], states and unflatten_state(states, self.state_type))
        except (TypeError, AttributeError) as error:
            if states is None and "NoneType" in str(error):
                error.add_note(
                    f"Cell `{self.name}` was called with state=None, which requests its initial state. Pass "
                    "a state to the layer, or create one in the cell; `resets` and streams need the latter."
                )
            raise
        states, state_type = flatten_state(state, self.module)
        if state_type is not self.state_type:  # the body of torch's scan may not assign to an attribute
            self.state_type = state_type
        return states if self.config else states[:1], states

    def trace(self, weights: Sequence[Tensor], request: TraceRequest) -> CellTrace:
        return ModuleTrace(self, request)

    def get_initial_states(self, direction: Direction, layout: BatchLayout) -> list[Tensor] | None:
        if tracing_state.is_tracing:
            return None
        request = TraceRequest(get_specs(direction.inputs, len(layout.shape)), initial_only=True)
        trace, weights = find_trace(direction, layout, request)
        x = direction.inputs[0]
        if isinstance(trace.result, str):
            return None
        return match_precision(trace.result(weights, x.device), x)

    def format_fallback_message(self, error: Exception) -> str:
        if isinstance(error, UnsupportedCellError) and not (error.line and error.line[0]):
            error.line = get_definition_line(self.get_function())
        return super().format_fallback_message(error)


def match_precision(states: Sequence[Tensor], x: Tensor) -> list[Tensor]:
    return [s.to(x.dtype) if s.is_floating_point() and x.is_floating_point() else s for s in states]


def flatten_state(state: Any, module: nn.Module) -> tuple[Tensors, type]:
    """Return the tensors of a state, and its type for `unflatten_state`."""
    if isinstance(state, Tensor):
        return (state,), Tensor
    if not isinstance(state, tuple | list) or not state or not all(isinstance(t, Tensor) for t in state):
        raise TypeError(
            f"The state of cell `{type(module).__name__}` must be a tensor, or a flat tuple of tensors whose "
            f"first item is the output, got {type(state).__name__}."
        )
    return tuple(state), type(state)


def unflatten_state(states: Sequence[Tensor], state_type: type) -> Any:
    if state_type is Tensor:
        return states[0] if len(states) == 1 else tuple(states)
    return state_type(*states) if hasattr(state_type, "_fields") else state_type(states)
