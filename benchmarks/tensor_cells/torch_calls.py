"""Inference and training calls of a case, with `gw.scan` or a Python loop."""

from functools import partial

import torch

import gatework as gw
from benchmarks.tensor_cells import torch_cells


def scan_fused(step, xs, state, context):
    with gw.backend("cpu"):  # a fallback raises an error, so that it is not timed as a kernel
        return gw.scan(step, xs, state, context=context)[0]


def scan_eagerly(step, xs, state, context):
    ys = []
    for x in xs:
        y, state = step(x, state) if context is None else step(x, state, context)
        ys.append(y)
    return torch.stack(ys)


SCANS = {"Gatework": scan_fused, "loop": scan_eagerly}


def make_torch_calls(implementation, cell, arguments):
    """Return `infer()`, and `train(grad_output)`, which gives the gradients of weights, xs and context."""
    weights, xs, state, context = arguments
    step = partial(getattr(torch_cells, f"step_{cell}"), weights)
    forward = partial(SCANS[implementation], step, xs, state, context)
    sources = [*weights, xs, *(context or ())]
    return torch.no_grad()(forward), lambda grad_output: torch.autograd.grad(forward(), sources, grad_output)


def sample_grad_output(cell, arguments):
    """Return a random gradient of the outputs, whose shape comes from one eager step."""
    infer, _ = make_torch_calls("loop", cell, arguments._replace(xs=arguments.xs[:1]))
    return torch.randn(len(arguments.xs), *infer().shape[1:])
