"""Replacements for torch functions whose own operators have no lowering, in terms of functions that do.

Each takes the arguments of the function that it replaces, and returns None if it does not cover them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_SYSTEM_SIZE = 6  # elimination is unrolled into a number of operations that is quadratic in the size


def _encode_one_hot(input: Tensor, num_classes: int = -1) -> Tensor | None:
    """`F.one_hot` without its range check, which reads the indices into Python."""
    if num_classes == -1:
        return None
    return input.new_zeros(*input.shape, num_classes).scatter(-1, input[..., None], 1)


def _select_top_entry(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, **options: Any
) -> Any:
    """`topk(1)`. Of equal entries it selects the first, whereas torch leaves that unspecified."""
    if k != 1 or options:
        return None
    values, indices = (torch.max if largest else torch.min)(input, dim, keepdim=True)
    return torch.return_types.topk((values, indices))


def _is_small_system(a: Tensor) -> bool:
    return a.dim() > 2 and a.dtype == torch.float32 and 0 < a.shape[-1] == a.shape[-2] <= _MAX_SYSTEM_SIZE


def _eliminate_rows(a: Tensor, b: Tensor) -> Tensor:
    """Solve `a @ x = b` by Gauss-Jordan elimination with partial pivoting. Singular rows are not finite."""
    batch_shape = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows = list(torch.cat([t.expand(*batch_shape, -1, -1) for t in (a, b)], -1).unbind(-2))
    for pivot in range(len(rows)):  # each round drops the column that it eliminates
        for index in range(pivot + 1, len(rows)):
            upper, lower = rows[pivot], rows[index]
            is_larger = lower[..., :1].abs() > upper[..., :1].abs()
            rows[pivot], rows[index] = lower.where(is_larger, upper), upper.where(is_larger, lower)
        scaled = rows[pivot][..., 1:] / rows[pivot][..., :1]
        rows = [scaled if i == pivot else row[..., 1:] - row[..., :1] * scaled for i, row in enumerate(rows)]
    return torch.stack(rows, -2)


def _invert_matrices(*args: Tensor, **options: Any) -> Tensor | None:
    if options or not _is_small_system(a := args[0]):
        return None
    return _eliminate_rows(a, torch.eye(a.shape[-1], dtype=a.dtype, device=a.device))


def _solve_systems(A: Tensor, B: Tensor, left: bool = True, **options: Any) -> Tensor | None:
    if options or not left or not _is_small_system(A) or B.dtype != A.dtype:
        return None
    if B.dim() == 1 or B.shape == A.shape[:-1]:  # torch's rule for vector right-hand sides
        return _eliminate_rows(A, B[..., None])[..., 0]
    return _eliminate_rows(A, B)


def _unroll_lstm(input: Tensor, hx: Any, parameters: Sequence[Tensor], *options: Any) -> Any:
    """`nn.LSTM`, which decoders call on one step, and which torch passes to oneDNN as one operator."""
    if isinstance(hx, Tensor) or len(options) != 6:  # packed input
        return None
    has_biases, layer_count, dropout, is_training, _, batch_first = options
    group_size, time_axis = 4 if has_biases else 2, int(batch_first)
    if len(parameters) != layer_count * group_size or input.shape[time_axis] != 1:
        return None  # bidirectional, projected, or several steps
    x, states = input.select(time_axis, 0), []
    for layer in range(layer_count):
        x = F.dropout(x, dropout, is_training) if layer and dropout else x
        weights = parameters[layer * group_size : (layer + 1) * group_size]
        states.append(torch.lstm_cell(x, [hx[0][layer], hx[1][layer]], *weights))
        x = states[-1][0]
    return x.unsqueeze(time_axis), *(torch.stack(group) for group in zip(*states))


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    F.one_hot: _encode_one_hot,
    **dict.fromkeys((torch.topk, Tensor.topk), _select_top_entry),
    **dict.fromkeys((torch.linalg.inv, torch.inverse, Tensor.inverse), _invert_matrices),
    torch.linalg.solve: _solve_systems,
    torch.lstm: _unroll_lstm,
}


def call_decomposed(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call the replacement of `function` if one covers the arguments, and otherwise `function`."""
    decomposition = _DECOMPOSITIONS.get(function)
    result = decomposition(*args, **kwargs) if decomposition else None
    return function(*args, **kwargs) if result is None else result
