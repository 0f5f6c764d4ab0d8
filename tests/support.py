"""Helpers that compare two layers' outputs, final states and gradients."""

import os

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves, tree_map_only

from gatework.backends.batch_layout import make_padded_layout
from gatework.compiler.frontend.flat_step import get_specs
from gatework.runtime.cell import TraceRequest, find_trace

IS_FULL_RUN = bool(os.environ.get("GATEWORK_FULL"))
full_run_only = pytest.mark.skipif(not IS_FULL_RUN, reason="slow; set GATEWORK_FULL=1 to run it")


def trace_layer(layer, input_size, has_resets=False):
    """Return the program of a layer's first direction, and the weights that it takes."""
    layout = make_padded_layout(1, 1)
    direction, *_ = layer._create_call(False).get_directions(0, torch.zeros(1, 1, input_size), layout)
    trace, weights = find_trace(
        direction, layout, TraceRequest(get_specs(direction.inputs, 2), (), has_resets)
    )
    return trace.result, weights


def compute_outputs_and_gradients(layer, x, state=None, seed=1, **options):
    """Return the outputs, final states and gradients under a random cotangent, in `layer`'s dtype."""
    dtype = next(layer.parameters()).dtype

    def make_leaf(tensor):
        return tensor.detach().to(dtype).clone().requires_grad_()

    data, state = make_leaf(x.data), tree_map_only(torch.Tensor, make_leaf, state)
    packed = isinstance(x, PackedSequence)
    output, final_state = layer(PackedSequence(data, *x[1:]) if packed else data, state, **options)
    results = {"output": output.data if packed else output}
    results |= {f"final {i}": tensor for i, tensor in enumerate(tree_leaves(final_state))}
    generator = torch.Generator().manual_seed(seed)
    loss = sum((t * torch.randn(t.shape, generator=generator)).sum() for t in results.values())
    sources = {"input": data, **{n: p for n, p in layer.named_parameters() if p.requires_grad}}
    sources |= {f"initial {i}": t for i, t in enumerate(tree_leaves(state)) if t is not None}
    grads = torch.autograd.grad(loss, list(sources.values()), materialize_grads=True)
    return results | {f"gradient of {name}": grad for name, grad in zip(sources, grads)}


def assert_close_by_norm(actual, expected, tolerance=2e-5):
    """Assert that `norm(actual[name] - expected[name]) <= tolerance * norm(expected[name])` for each name."""
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].shape == expected[name].shape, name
        error, norm = (actual[name].double() - expected[name].double()).norm(), expected[name].double().norm()
        assert error <= tolerance * norm, f"{name}: relative error {error / norm:.1e} exceeds {tolerance:.1e}"


def assert_within_float32_error(actual, expected, baseline):
    """Assert that `actual` is about as close to the float64 `expected` as the float32 `baseline` is.

    Cancellation loses digits in any float32 code, so the bound scales with the error of torch's own loop.
    """
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        error_bound = 2e-5 * expected[name].norm() + 4 * (baseline[name] - expected[name]).norm() + 2e-6
        assert value.shape == expected[name].shape and (value - expected[name]).norm() <= error_bound, name
