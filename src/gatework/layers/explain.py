"""Describe how a call runs."""

import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from gatework.runtime.dispatch import dispatch_state
from gatework.runtime.module_cell import ModuleCell
from gatework.runtime.scan_cell import ScanCell
from gatework.torch_internals import MODULE_CALL_CODE, tree_leaves


def explain(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """Call `layer(*args, **kwargs)` and describe how each recurrent layer and `scan` in it ran.

    Args:
        layer: A Gatework layer, `scan`, or a model or function that calls some.

    Returns:
        For each layer, its backend and schedule, or the reason for a fallback; and each cell that the model
        calls in a Python loop.
    """
    notes: list[list[str]] = []
    tensors = tree_leaves((args, kwargs, [*layer.parameters()] if isinstance(layer, nn.Module) else ()))
    detector, profiler = _LoopDetector(), sys.getprofile()
    dispatch_state.notes = notes
    try:
        with torch.random.fork_rng({t.get_device() for t in tensors if isinstance(t, Tensor) and t.is_cuda}):
            sys.setprofile(profiler or detector.observe_event)  # a module hook would prevent fusion
            layer(*args, **kwargs)
    finally:
        sys.setprofile(profiler)
        dispatch_state.notes = None
    lines = [f"Layer {index}: " + "\n  ".join(note) for index, note in enumerate(notes)]
    lines += [
        f"`{type(cell).__name__}` is called {count} times in a Python loop. To fuse the loop, write its body "
        "as `step(x, state) -> (y, state)` and call `gw.scan(step, xs, state)`."
        for cell, count in detector.list_cells()
    ]
    text = "\n".join(lines)
    return text or "No Gatework layer ran. `gatework.accelerate(model)` converts torch's recurrent layers."


class _LoopDetector:
    """Finds the modules that are called repeatedly, and are named as cells or receive their own result."""

    def __init__(self) -> None:
        self.call_counts: Counter[nn.Module] = Counter()
        self.results: dict[nn.Module, list[Any]] = {}  # of the latest call
        self.cells: set[nn.Module] = set()

    def observe_event(self, frame: FrameType, event: str, result: Any) -> None:
        if event != "return" or frame.f_code is not MODULE_CALL_CODE or _is_inside_step(frame):
            return
        variables = frame.f_locals
        module = variables["self"]
        leaves = tree_leaves((variables["args"], variables["kwargs"]))
        argument_ids = {id(leaf) for leaf in leaves if isinstance(leaf, Tensor)}
        has_feedback = len(argument_ids) > 1 and any(
            id(t) in argument_ids for t in self.results.get(module, ())
        )
        if has_feedback or isinstance(module, nn.RNNCellBase) or type(module).__name__.endswith("Cell"):
            self.cells.add(module)
        self.call_counts[module] += 1
        self.results[module] = tree_leaves(result)

    def list_cells(self) -> list[tuple[nn.Module, int]]:
        """Return the outermost cells and their call counts."""
        cells = {cell: count for cell, count in self.call_counts.items() if count > 1 and cell in self.cells}
        nested = {part for cell in cells for part in cell.modules() if part is not cell}
        return [(cell, count) for cell, count in cells.items() if cell not in nested]


def _is_inside_step(frame: FrameType | None) -> bool:
    """Whether Gatework made the call, in a replay or the reference loop."""
    while frame and frame.f_code not in (ModuleCell.__call__.__code__, ScanCell.__call__.__code__):
        frame = frame.f_back
    return frame is not None
