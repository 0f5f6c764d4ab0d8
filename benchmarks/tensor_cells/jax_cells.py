"""The cells of `torch_cells` in JAX. Each step takes one example; `jax.vmap` adds the batch axis."""

import jax
import jax.numpy as jnp
from jax import lax, nn


def _stabilize_gates(log_i, log_f, m):
    new_m = jnp.maximum(log_f + m, log_i)
    return jnp.exp(log_i - new_m), jnp.exp(log_f + m - new_m), new_m


def step_mlstm(w, x, state):
    def step_head(q, k, v, o, log_i, f, c, n, m):
        i, f, m = _stabilize_gates(log_i, nn.log_sigmoid(f), m)
        k = k / jnp.sqrt(len(k))
        c, n = f * c + jnp.outer(i * v, k), f * n + i * k
        return nn.sigmoid(o) * (c @ q) / jnp.maximum(jnp.abs(n @ q), jnp.exp(-m)), (c, n, m)

    projections, gates = (x @ w.qkvo).reshape(4, *state[1].shape), (x @ w.gates + w.gate_bias).reshape(2, -1)
    return jax.vmap(step_head)(*projections, *gates, *state)


def step_deltanet(w, x, s):
    def step_head(q, k, v, beta, s):
        q, k = (u / jnp.linalg.norm(u) for u in (nn.silu(q), nn.silu(k)))
        s = s + jnp.outer(beta * (v - s @ k), k)
        return s @ q, s

    return jax.vmap(step_head)(*(x @ w.qkv).reshape(3, *s.shape[:2]), nn.sigmoid(x @ w.beta), s)


def step_mamba(w, x, h):
    delta, b, c = jnp.split(x @ w.selection, [len(w.delta), len(w.delta) + h.shape[1]])
    delta = nn.softplus(delta @ w.delta + w.delta_bias)
    h = jnp.exp(-delta[:, None] * jnp.exp(w.log_a)) * h + jnp.outer(delta * x, b)
    return h @ c + w.d * x, h


def step_lru(w, x, h):
    eigenvalues = jnp.exp(-jnp.exp(w.nu) + 1j * jnp.exp(w.theta))
    h = eigenvalues * h + jnp.exp(w.gamma) * lax.complex(x @ w.b_real, x @ w.b_imag)
    return h.real @ w.c_real - h.imag @ w.c_imag + w.d * x, h


def step_slstm(w, x, state):
    h, c, n, m = state
    gates = (x @ w.input + w.bias).reshape(len(h), -1) + jax.vmap(jnp.dot)(h, w.heads)
    log_i, f, z, o = jnp.split(gates, 4, -1)
    i, f, m = _stabilize_gates(log_i, nn.log_sigmoid(f), m)
    c, n = f * c + i * jnp.tanh(z), f * n + i
    h = nn.sigmoid(o) * c / n
    return h, (h, c, n, m)


@jax.custom_jvp
def compute_spikes(v):
    return (v > 0).astype(v.dtype)


compute_spikes.defjvps(lambda tangent, _, v: tangent / (1 + 10 * jnp.abs(v)) ** 2)


def step_lif(w, x, state):
    spikes, current, v = state
    current = 0.8 * current + x @ w.input + spikes @ w.recurrent
    v = nn.sigmoid(w.decay) * v + current - lax.stop_gradient(spikes)
    spikes = compute_spikes(v - 1)
    return spikes, (spikes, current, v)


def step_ltc(w, x, v):
    def sum_synapses(source, weight, slope, offset, reversal):
        synapses = nn.softplus(weight) * nn.sigmoid(slope * (source[:, None] - offset))
        return (synapses * reversal).sum(0), synapses.sum(0)

    input_drive, input_total = sum_synapses(
        x, w.input_weight, w.input_slope, w.input_offset, w.input_reversal
    )
    leak, capacitance = nn.softplus(w.leak), 6 * nn.softplus(w.capacitance)
    for _ in range(6):
        drive, total = sum_synapses(v, w.weight, w.slope, w.offset, w.reversal)
        v = (capacitance * v + leak * w.rest + input_drive + drive) / (
            capacitance + leak + input_total + total
        )
    return v, v


def step_decoder(w, x, h, context):
    keys, values = context
    summary = nn.softmax(jnp.tanh(keys + h @ w.query) @ w.score) @ values
    gates, n = jnp.split(x @ w.input + summary @ w.summary + w.bias, [2 * len(h)])
    z, r = jnp.split(nn.sigmoid(gates + h @ w.gates), 2)
    h = (1 - z) * h + z * jnp.tanh(n + (r * h) @ w.candidate)
    return h, h


def step_convlstm(w, x, state):
    h, c = state
    gates = lax.conv(jnp.concatenate([x, h])[None], w.kernel, (1, 1), "SAME")[0] + w.bias[:, None, None]
    i, f, g, o = jnp.split(gates, 4)
    c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
    h = nn.sigmoid(o) * jnp.tanh(c)
    return h, (h, c)


def step_kalman(w, x, state):
    mean, covariance = state
    mean = w.transition @ mean
    covariance = w.transition @ covariance @ w.transition.T + jnp.diag(jnp.exp(w.log_q))
    for measurement, h, r in zip(x, w.observation, jnp.exp(w.log_r)):
        cross_covariance = covariance @ h
        gain = cross_covariance / (h @ cross_covariance + r)
        mean = mean + gain * (measurement - h @ mean)
        covariance = covariance - jnp.outer(gain, cross_covariance)
    return mean, (mean, covariance)
