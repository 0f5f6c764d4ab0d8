"""Trace and lower a function of one (batch, width) tensor, without compiling it."""

import torch

from gatework.compiler.frontend.lowering import TRACE_BATCH_SIZES, Lowering
from gatework.compiler.frontend.tracer import ExampleWeights, record_step


def trace_function(function, width, batch_size=TRACE_BATCH_SIZES[0]):
    x = torch.rand(batch_size, width, requires_grad=True)
    return record_step(
        lambda weights, inputs, states: ((function(*inputs),),) * 2, ExampleWeights(), (x,), None
    )


def lower_function(function, width, **options):
    """Return the `Lowering` of `function` and the node of its result."""
    traces = [trace_function(function, width, batch_size) for batch_size in TRACE_BATCH_SIZES]
    lowering = Lowering(*traces, **options)
    return lowering, lowering.get_node(traces[0].outputs[0])
