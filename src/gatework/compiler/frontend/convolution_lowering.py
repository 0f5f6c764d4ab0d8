"""Lower a convolution to a view of its windows and a matmul."""

import itertools
import math
from operator import mul
from typing import Any

import torch
from torch import Tensor

from gatework.compiler.frontend.cost_limits import validate_count, validate_feature_count
from gatework.compiler.frontend.view_tracking import BATCH_SIZE, ViewTracker
from gatework.compiler.ir.graph import create_scatter, create_view
from gatework.compiler.ir.index_map import IndexMap

aten = torch.ops.aten


def lower_convolution(
    tracker: ViewTracker, ids: Tensor, arguments: dict[str, Any], output_shape: torch.Size
) -> Tensor:
    """Return IDs for `aten.convolution` of `ids` (batch, channels, ...), without the bias."""
    weight, group_count, operands = arguments["weight"], arguments["groups"], tracker.operands
    (_, channel_count, *sizes), (_, filter_count, *positions) = ids.shape, output_shape
    stride, padding, dilation = (
        arguments[name] * (len(sizes) // len(arguments[name])) for name in ("stride", "padding", "dilation")
    )
    # Channels go last, so that each window reads contiguous runs.
    padded_sizes = [size + 2 * pad for size, pad in zip(sizes, padding)]
    *strides, padded_width = itertools.accumulate(padded_sizes[::-1], mul, initial=channel_count)
    strides.reverse()
    interior = IndexMap((channel_count, *sizes), (1, *strides), sum(map(mul, padding, strides)))
    padded = create_scatter("view_sum", tracker.resolve_node(ids), interior, padded_width)
    window_shape = (*positions, *weight.shape[2:])
    window_strides = (*map(mul, stride, strides), *map(mul, dilation, strides))

    (weight,) = operands.derive_tensors(aten.permute.default, weight, [*range(2, weight.dim()), 1, 0])
    (matrix,) = operands.derive_tensors(aten.reshape.default, weight, [-1, filter_count])
    position_count = math.prod(positions)
    validate_count("multiply-adds per batch row in one convolution", position_count * matrix.numel())
    if group_count == 1:
        validate_feature_count(position_count * len(matrix))
        windows = create_view(padded, IndexMap((*window_shape, channel_count), (*window_strides, 1)))
        result = operands.multiply_matrix(windows, matrix, False, position_count)
    else:  # few channels per group: multiply pointwise, over (positions, window, inputs, groups, outputs)
        inputs, outputs = channel_count // group_count, filter_count // group_count
        shape = (*window_shape, inputs, group_count, outputs)
        windows = create_view(padded, IndexMap(shape, (*window_strides, 1, inputs, 0)))
        weights = create_view(
            operands.load_vector(matrix), IndexMap((position_count, matrix.numel()), (0, 1))
        )
        reduction = IndexMap((position_count, len(matrix), filter_count), (filter_count, 0, 1))
        result = create_scatter("view_sum", windows * weights, reduction, position_count * filter_count)
    return tracker.assign_row_ids(result).view(BATCH_SIZE, *positions, filter_count).movedim(-1, 1)
