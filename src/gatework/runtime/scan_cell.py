"""The step function of `gatework.scan` as a cell."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gatework.compiler.frontend.initial_state import select_rows
from gatework.compiler.frontend.tracer import Tensors, tracing_state
from gatework.runtime.compilation_cache import CompilationCache
from gatework.runtime.module_cell import ModuleCell
from gatework.runtime.pytree import Structure, flatten_tree, match_tree, unflatten_tree
from gatework.torch_internals import tree_map_only

# The structures of `xs` and `context`, and the number of states that resets restore. Those are the last
# states, after the leaves of `state` and `context`. If there are any, the last input is the reset mask.
ScanConfig = tuple[Structure, Structure, int]


def get_step_function(step: Any) -> Any:
    """Return the function that a call of `step` runs, which fresh partials and bound methods share."""
    while isinstance(step, functools.partial):
        step = step.func
    if isinstance(step, nn.Module):
        step = step.forward
    step = getattr(step, "__func__", step)
    return step if hasattr(step, "__code__") else type(step).__call__


class ScanCell(ModuleCell):
    """Its `state_type` holds the structures of the step's state and output."""

    def __init__(
        self, step: Callable[..., Any], cache: CompilationCache, config: ScanConfig, state_type: Any
    ) -> None:
        super().__init__(step, cache, config, state_type)
        self.autocast: tuple[str, torch.dtype] | None = None  # the caller's, for the reference loop

    def get_function(self) -> Any:
        return get_step_function(self.module)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.get_function().__qualname__.rpartition("<locals>.")[2]

    def __call__(
        self, weights: Sequence[Tensor], inputs: Sequence[Tensor], states: Tensors | None
    ) -> tuple[Tensors, Tensors]:
        xs_structure, context_structure, restored_count = self.config
        if restored_count:
            assert states is not None
            restored = select_rows(inputs[-1] > 0.5, states[-restored_count:], states[:restored_count])
            states = restored + states[restored_count:]
        structure, leaves = self.state_type[0] if states else None, iter(states or ())
        # Steps remove size-1 axes with `squeeze_`, which autograd forbids on a slice of the sequence.
        inputs = [x.clone() if x.dim() > 2 and 1 in x.shape[1:] else x for x in inputs]
        arguments = [unflatten_tree(xs_structure, iter(inputs)), unflatten_tree(structure, leaves)]
        constants = tuple(leaves)
        if context_structure is not None:
            arguments.append(unflatten_tree(context_structure, iter(constants)))
        if self.autocast and (is_dynamo_compiling() or not tracing_state.is_tracing):
            with torch.autocast(*self.autocast):  # tensors that the step closes over are not converted
                result = self.module(*arguments)
        else:
            result = self.module(*arguments)

        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"Expected `step` to return a pair (y, state), got {_describe_tree(result)}")
        outputs: list[Tensor] = []
        next_states: list[Tensor] = []
        output_structure = flatten_tree(result[0], outputs, "the output of `step`")
        if not states:
            structure = flatten_tree(result[1], next_states, "the state that `step` returns")
        elif not match_tree(result[1], structure, next_states):
            raise TypeError(
                f"Expected `step` to return a state with the structure of `state`, "
                f"{_describe_tree(arguments[1])}, got {_describe_tree(result[1])}"
            )
        for tensor in outputs + next_states:
            if tensor.dim() == 0 or tensor.shape[0] != inputs[0].shape[0]:
                raise ValueError(
                    f"Expected `step` to return tensors shaped ({inputs[0].shape[0]}, ...), with the batch "
                    f"axis first, got {_describe_tree(result)}"
                )
        if self.state_type != (structure, output_structure):  # torch's scan forbids assignment in its body
            self.state_type = structure, output_structure
        all_states = (*next_states, *constants)
        return tuple(outputs) or _create_placeholder(inputs[0]), all_states or _create_placeholder(inputs[0])

    def format_fallback_message(self, error: Exception) -> str:
        message = super().format_fallback_message(error)
        hint = "Pass per-sequence tensors as `context`, and read the batch size from the step's arguments."
        return f"{message}\n{hint}" if isinstance(error, RuntimeError) else message


def _create_placeholder(x: Tensor) -> Tensors:
    """Kernels and loops need at least one output and one state."""
    return (torch.zeros(x.shape[0], 1, dtype=torch.float32, device=x.device),)


def _describe_tree(tree: Any) -> str:
    return str(tree_map_only(Tensor, lambda tensor: f"Tensor{list(tensor.shape)}", tree)).replace("'", "")
