"""Large matmuls outside autograd."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gatework.runtime import allocate_buffer
from gatework.torch_internals import run_mkldnn_linear

_MIN_LARGE_WEIGHT_SIZE = 1 << 19  # from here, oneDNN's speed repays its call overhead even for one row


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(x, weight, bias)`, without gradients, using the fastest available kernel."""
    is_small = min(x.shape) < 64 and (x.shape[1] < 64 or weight.numel() < _MIN_LARGE_WEIGHT_SIZE)
    if not x.is_cpu or is_small:
        return F.linear(x, weight, bias)
    # torch dispatches float32 to MKL, which on AMD has half the throughput of oneDNN.
    if x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        if bias is None and len(x) > len(weight) and not x.is_contiguous():  # avoids a copy of x
            return apply_linear(weight, x).T
        return run_mkldnn_linear(x, weight, bias)
    out = _allocate_tensor((len(x), len(weight)), x.dtype, x.device)
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def cast_contiguous(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (
        x if x.dtype == dtype and x.is_contiguous() else _allocate_tensor(x.shape, dtype, x.device).copy_(x)
    )


def _allocate_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """CPU tensors are pooled: page faults on new memory would take a third of a training step."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    storage = allocate_buffer((math.prod(shape) * dtype.itemsize // 4 + 1,)).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(storage).resize_(shape)
