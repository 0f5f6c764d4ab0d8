"""Inference and training calls of a case, with `jax.lax.scan` under `jit`."""

from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.tensor_cells import jax_cells


def make_jax_calls(cell, arguments, grad_output):
    """Return calls for the outputs, and for the gradients of the weights, inputs and context."""
    step = getattr(jax_cells, f"step_{cell}")
    (weights, xs, state, context), grad_output = jax.tree.map(
        lambda tensor: jnp.array(tensor.detach().numpy()), (arguments, grad_output)
    )

    @jax.jit
    def forward(state, weights, xs, context):
        batched_step, extra = jax.vmap(partial(step, weights)), () if context is None else (context,)
        return jax.lax.scan(lambda state, x: batched_step(x, state, *extra)[::-1], state, xs)[1]

    @jax.jit
    def compute_gradients(grad_output, state, *sources):
        return jax.tree.leaves(jax.vjp(partial(forward, state), *sources)[1](grad_output))

    return (
        lambda: forward(state, weights, xs, context).block_until_ready(),
        lambda: jax.block_until_ready(compute_gradients(grad_output, state, weights, xs, context)),
    )
