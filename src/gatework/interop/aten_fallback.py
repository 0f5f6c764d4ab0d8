"""torch's own recurrent operators, for the cells that torch.nn has: cuDNN, and dtypes without kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from gatework.backends.batch_layout import SymbolicLayout
from gatework.cells import elman, gru, lstm
from gatework.cells.base import Equations
from gatework.interop.onnx import is_exporting_onnx
from gatework.runtime.dispatch import dispatch_state, get_fallback_reason, get_requested_backend
from gatework.runtime.reset_masks import Layout
from gatework.torch_internals import is_legacy_onnx_export, is_transform_active

# torch.nn's modes, as families of cells with their options.
TORCH_MODES: dict[str, tuple[type[Equations], tuple[tuple[str, Any], ...]]] = {
    "RNN_TANH": (elman.Elman, (("nonlinearity", "tanh"),)),
    "RNN_RELU": (elman.Elman, (("nonlinearity", "relu"),)),
    "GRU": (gru.GRU, ()),
    "LSTM": (lstm.LSTM, ()),
}


def get_torch_mode(equations: Equations) -> str | None:
    """Return torch.nn's name for the cell, if it has the cell."""
    sizes = {name: value for name, value in vars(equations).items() if name in ("hidden_size", "proj_size")}
    for mode, (family, options) in TORCH_MODES.items():
        if type(equations) is family and equations == family(**sizes, **dict(options)):
            return mode
    return None


def get_preference_reason(module: Any, x: Tensor, weight: Tensor, layout: Layout) -> str | None:
    """Return why torch's operator should run a call that it supports, or None if Gatework should."""
    is_symbolic = isinstance(layout, SymbolicLayout)
    if (
        not is_symbolic
        and weight.is_cpu
        and weight.dtype is torch.float32
        and type(weight) is torch.nn.Parameter
        and type(x) is Tensor
    ):
        return None  # the common case, decided without the cost of a full check
    if is_symbolic and not is_dynamo_compiling() and is_legacy_onnx_export():
        return "the exporter knows no other"
    if is_transform_active() or (
        dispatch_state.backend_name if is_symbolic else get_requested_backend(module)
    ):
        return None
    if isinstance(layout, SymbolicLayout):  # packing has to read the lengths, and ONNX has its own operators
        is_supported = layout.lengths is None and not is_exporting_onnx()
        return get_fallback_reason(None, [weight], is_symbolic=True) if is_supported else None
    if weight.is_cuda and torch.backends.cudnn.is_acceptable(weight):
        return "cuDNN supports this cell"
    is_opaque = type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__  # a quantized or sharded tensor
    return get_fallback_reason(None, [weight], [x] * is_opaque)


def run_operator(
    mode: str,
    module: Any,
    x: Tensor,  # (steps, batch, input); unused if the call is `packed`
    states: Sequence[Tensor],
    weights: list[Tensor],
    layout: Layout,
    packed: PackedSequence | None,
) -> tuple[Tensor, Sequence[Tensor]]:
    """Return the last layer's output and all final states."""
    operator = getattr(torch, mode.lower())
    # cuDNN has a backward pass only in training mode, which without dropout changes nothing else.
    training = module.training or (x.is_cuda and torch.is_grad_enabled())
    dropout = module.dropout if module.training else 0.0
    options = module.bias, module.num_layers, dropout, training, bool(module.bidirectional)

    def run_packed(sequence: PackedSequence) -> tuple[Tensor, list[Tensor]]:
        data, batch_sizes, order, inverse = sequence
        initial = states if order is None else [state.index_select(1, order) for state in states]
        y, *final = operator(data, batch_sizes, initial if mode == "LSTM" else initial[0], weights, *options)
        return y, final if inverse is None else [state.index_select(1, inverse) for state in final]

    if packed is not None:
        return run_packed(packed)
    lengths = _get_lengths(layout)
    if lengths is None:
        y, *final = operator(x, states if mode == "LSTM" else states[0], weights, *options, False)
        return y, final
    # Packing rejects empty rows, so they take one step, whose results are discarded.
    is_nonempty = (lengths > 0).to(x.device)[:, None]
    sequence = pack_padded_sequence(x.where(is_nonempty, 0), lengths.clamp(min=1).cpu(), enforce_sorted=False)
    y, final = run_packed(sequence)
    y = pad_packed_sequence(PackedSequence(y, *sequence[1:]))[0]
    y = torch.nn.functional.pad(y, (0, 0, 0, 0, 0, x.shape[0] - y.shape[0]))
    return y.where(is_nonempty, 0), [new.where(is_nonempty, old) for new, old in zip(final, states)]


def _get_lengths(layout: Layout) -> Tensor | None:
    if isinstance(layout, SymbolicLayout):
        return layout.lengths
    if not layout.has_padding:
        return None
    return torch.bincount(torch.from_numpy(layout.get_token_rows()), minlength=layout.batch_size)
