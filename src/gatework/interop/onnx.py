"""The cells that ONNX has as operators: RNN, GRU and LSTM."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatework.cells import elman, gru, lstm
from gatework.cells.base import Equations, Weights
from gatework.torch_internals import is_legacy_onnx_export, mark_constant


@mark_constant
def is_exporting_onnx() -> bool:
    """Whether the exporter that is built on `torch.export` is running."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export() and not is_legacy_onnx_export()


def has_operator(equations: Any) -> bool:
    if type(equations) is lstm.LSTM:
        sizes, gates = equations.hidden_size, {"peephole": equations.peephole, "coupled": equations.coupled}
        return equations == lstm.LSTM(hidden_size=sizes, **gates)
    return type(equations) in (elman.Elman, gru.GRU)


def _reorder_gates(equations: Equations, rows: Tensor) -> Tensor:
    """ONNX's gates are z, r, n for a GRU and i, o, f, g for an LSTM."""
    gates = rows.split(equations.hidden_size)
    if isinstance(equations, gru.GRU):
        return torch.cat([gates[1], gates[0], gates[2]])
    if isinstance(equations, lstm.LSTM):
        # 1 - sigmoid(a) is sigmoid(-a), so coupled gates need no attribute that a runtime might ignore.
        return torch.cat([gates[0], gates[-1], -gates[0] if equations.coupled else gates[1], gates[-2]])
    return rows


def emit_operator(
    equations: Equations,
    weights: Sequence[Weights],  # for each direction
    x: Tensor,  # (steps, batch, input)
    states: Sequence[Tensor],  # each (directions, batch, hidden)
    lengths: Tensor | None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Return one layer's output and final states."""
    directions, (steps, batch), hidden = len(weights), x.shape[:2], equations.hidden_size

    def stack_weights(*names: str) -> Tensor:
        return torch.stack(
            [torch.cat([_reorder_gates(equations, getattr(w, n)) for n in names]) for w in weights]
        )

    inputs = [x, stack_weights("weight_ih"), stack_weights("weight_hh")]
    bias = None if weights[0].bias_ih is None else stack_weights("bias_ih", "bias_hh")
    initial: Sequence[Any] = states or [None] * len(equations.state_names)
    optional = [bias, None if lengths is None else lengths.int(), *initial]
    attributes: dict[str, Any] = {
        "hidden_size": hidden,
        "direction": "forward" if directions == 1 else "bidirectional",
    }
    if isinstance(equations, elman.Elman):
        name, attributes["activations"] = "RNN", [equations.nonlinearity.capitalize()] * directions
    elif isinstance(equations, gru.GRU):
        name, attributes["linear_before_reset"] = "GRU", int(equations.reset_after)
    else:
        name = "LSTM"
        if isinstance(equations, lstm.LSTM) and equations.peephole:
            forget = [-w.peephole_i if equations.coupled else w.peephole_f for w in weights]
            rows = [torch.cat([w.peephole_i, w.peephole_o, f]) for w, f in zip(weights, forget)]
            optional.append(torch.stack(rows))

    shapes = [(steps, directions, batch, hidden), *[(directions, batch, hidden)] * len(equations.state_names)]
    y, *final = torch.onnx.ops.symbolic_multi_out(
        name, [*inputs, *optional], attributes, dtypes=[x.dtype] * len(shapes), shapes=shapes
    )
    if lengths is not None:  # ONNX leaves the final state of an empty row unspecified
        is_nonempty = (lengths > 0)[:, None]
        final = [new.where(is_nonempty, 0 if old is None else old) for new, old in zip(final, initial)]
    return [y.transpose(1, 2).flatten(2)], final
