"""The same layer as `jax.lax.scan` under `jit`. Its step is the cell's traced graph, in JAX's operations."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from gatework.backends.batch_layout import make_padded_layout
from gatework.compiler.frontend.flat_step import get_specs
from gatework.compiler.ir.graph import topological_sort
from gatework.runtime.cell import TraceRequest, find_trace

_JAX_OPS = {"sub": jnp.subtract, "mul": jnp.multiply, "div": jnp.divide, "neg": jnp.negative}
_JAX_OPS |= {"sigmoid": jax.nn.sigmoid, "detach": jax.lax.stop_gradient}
_JAX_OPS |= {"relu": jax.nn.relu, "softplus": jax.nn.softplus, "erf": jax.lax.erf}
_JAX_OPS |= {
    name: lambda a, b, compare=compare: compare(a, b).astype(a.dtype)
    for name, compare in {"lt": jnp.less, "le": jnp.less_equal, "eq": jnp.equal}.items()
}
_JAX_OPS |= dict.fromkeys(("custom_gradient", "linearize"), lambda value, _: value)


def _evaluate_step(graph, operands, x, states):
    values = {}
    for node in topological_sort(graph.next_states):
        args = [values[arg] for arg in node.args]
        match node.op:
            case "input" | "state":
                value = x if node.op == "input" else states[node.attr]
            case "vector" | "const":
                value = jnp.reshape(operands[node.attr] if node.op == "vector" else node.attr, (1, -1))
            case "dot":
                value = args[0] @ (operands[node.attr[0]].T if node.attr[1] else operands[node.attr[0]])
            case "slice":
                value = args[0][:, node.attr : node.attr + node.width]
            case "cat":
                value = jnp.concatenate(args, 1)
            case "spread":
                value = jnp.broadcast_to(args[0], (len(x), node.width))
            case "sum" | "amax":
                value = getattr(jnp, node.op)(args[0], 1, keepdims=True)
            case _:
                value = (_JAX_OPS.get(node.op) or getattr(jnp, node.op))(*args)
        values[node] = value
    return [values[node] for node in graph.next_states]


def _scan_direction(graph, operands, x, length_mask, keep_mask, reverse):
    def step(states, step_inputs):
        x, length_mask, keep_mask = step_inputs
        if keep_mask is not None and not reverse:
            states = [keep_mask * state for state in states]
        next_states = _evaluate_step(graph, operands, x, states)
        y = next_states[0] if length_mask is None else length_mask * next_states[0]
        next_states = (
            next_states
            if length_mask is None
            else [jnp.where(length_mask, a, b) for a, b in zip(next_states, states)]
        )
        return (
            [keep_mask * state for state in next_states] if keep_mask is not None and reverse else next_states
        ), y

    zeros = [jnp.zeros((x.shape[1], state.width)) for state in graph.next_states]
    return jax.lax.scan(step, zeros, (x, length_mask, keep_mask), reverse=reverse)[1]


def make_jax_call(case, layer, x, lengths, resets, training):
    graphs, weights, sample = [], [], x
    layout = make_padded_layout(case.step_count, case.batch_size)
    for index in range(case.layer_count):
        directions = layer._create_call(False).get_directions(index, sample, layout)
        request = TraceRequest(get_specs([sample], 2))
        traces = [find_trace(direction, layout, request) for direction in directions]
        graphs.append(traces[0][0].result.graph)
        operands = [trace.result.prologue(trace_weights, x.device) for trace, trace_weights in traces]
        weights.append(
            [[jnp.array(t.detach().numpy()) for t in direction_operands] for direction_operands in operands]
        )
        sample = x.new_empty(1, 1, len(directions) * graphs[-1].outputs[0].width)
    length_mask = (
        None if lengths is None else jnp.arange(case.step_count)[:, None, None] < lengths.numpy()[:, None]
    )
    keep_mask = None if resets is None else jnp.array(~resets.numpy()[..., None])

    @jax.jit
    def forward(weights, y):
        for graph, directions in zip(graphs, weights):
            y = jnp.concatenate(
                [
                    _scan_direction(graph, direction_operands, y, length_mask, keep_mask, d == 1)
                    for d, direction_operands in enumerate(directions)
                ],
                -1,
            )
        return y

    jax_input = jnp.array(x.numpy())
    if training:
        grad_output = jnp.array(
            np.random.randn(case.step_count, case.batch_size, sample.shape[-1]).astype("f")
        )
        compute_gradients = jax.jit(
            lambda weights, x, grad_output: jax.vjp(forward, weights, x)[1](grad_output)
        )
        return lambda: jax.block_until_ready(compute_gradients(weights, jax_input, grad_output))
    with torch.no_grad():  # check that both compute the same function
        expected = layer(x, lengths=lengths, resets=resets)[0].numpy()
    np.testing.assert_allclose(
        forward(weights, jax_input)[case.step_count // 2, :, :8][:1],
        expected[case.step_count // 2, :1, :8],
        atol=2e-2,
    )
    return lambda: forward(weights, jax_input).block_until_ready()
