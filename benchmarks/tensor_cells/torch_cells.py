"""Step functions in PyTorch. `w` holds the weights, and the first axis of every other tensor is the batch."""

import torch
import torch.nn.functional as F


def step_mlstm(w, x, state):
    """Matrix-memory LSTM with exponential gates and the stabilizer `m` (Beck et al., 2024)."""
    c, n, m = state  # (batch, heads, size, size), (batch, heads, size), (batch, heads)
    q, k, v, o = (x @ w.qkvo).unflatten(1, (4, *n.shape[1:])).unbind(1)
    k = k * n.shape[2] ** -0.5
    log_i, f = (x @ w.gates + w.gate_bias).chunk(2, 1)
    log_f = F.logsigmoid(f) + m
    m = torch.maximum(log_f, log_i)
    i, f = torch.exp(log_i - m)[..., None], torch.exp(log_f - m)[..., None]
    c = f[..., None] * c + (i * v)[..., None] * k[:, :, None]
    n = f * n + i * k
    normalizer = torch.maximum((n * q).sum(-1).abs(), torch.exp(-m))
    h = o.sigmoid() * (c @ q[..., None]).squeeze(-1) / normalizer[..., None]
    return h, (c, n, m)


def step_deltanet(w, x, s):  # s: (batch, heads, size, size)
    """The delta rule with normalized keys and queries (Schlag et al., 2021; Yang et al., 2024)."""
    q, k, v = (x @ w.qkv).unflatten(1, (3, *s.shape[1:3])).unbind(1)
    q, k = F.normalize(F.silu(q), dim=-1), F.normalize(F.silu(k), dim=-1)
    beta = torch.sigmoid(x @ w.beta)[..., None]
    error = beta * (v - torch.einsum("bhvk,bhk->bhv", s, k))
    s = s + torch.einsum("bhv,bhk->bhvk", error, k)
    return torch.einsum("bhvk,bhk->bhv", s, q), s


def step_mamba(w, x, h):  # h: (batch, channels, states)
    """The selective state-space model (Gu and Dao, 2023)."""
    delta, b, c = (x @ w.selection).split([len(w.delta), h.shape[2], h.shape[2]], 1)
    delta = F.softplus(delta @ w.delta + w.delta_bias)
    h = torch.exp(delta[..., None] * -w.log_a.exp()) * h + (delta * x)[..., None] * b[:, None]
    return (h * c[:, None]).sum(-1) + w.d * x, h


def step_lru(w, x, h):  # h: (batch, size), complex64
    """The linear recurrent unit (Orvieto et al., 2023)."""
    eigenvalues = torch.exp(torch.complex(-w.nu.exp(), w.theta.exp()))
    h = eigenvalues * h + w.gamma.exp() * torch.complex(x @ w.b_real, x @ w.b_imag)
    return (h @ torch.complex(w.c_real, w.c_imag)).real + w.d * x, h


def step_slstm(w, x, state):
    """Scalar-memory LSTM with exponential gates and block-diagonal recurrence (Beck et al., 2024)."""
    h, c, n, m = state  # each (batch, heads, size)
    gates = (x @ w.input + w.bias).unflatten(1, (h.shape[1], -1)) + torch.einsum("bhi,hio->bho", h, w.heads)
    log_i, f, z, o = gates.chunk(4, -1)
    log_f = F.logsigmoid(f) + m
    m = torch.maximum(log_f, log_i)
    i, f = torch.exp(log_i - m), torch.exp(log_f - m)
    c, n = f * c + i * z.tanh(), f * n + i
    h = o.sigmoid() * c / n
    return h, (h, c, n, m)


class Spike(torch.autograd.Function):
    """A Heaviside step with the fast-sigmoid surrogate gradient (Zenke and Ganguli, 2018)."""

    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, grad_output):
        (v,) = ctx.saved_tensors
        return grad_output / (1 + 10 * v.abs()) ** 2


def step_lif(w, x, state):
    """Recurrent leaky integrate-and-fire neurons with a detached reset (Neftci et al., 2019)."""
    spikes, current, v = state
    current = 0.8 * current + x @ w.input + spikes @ w.recurrent
    v = w.decay.sigmoid() * v + current - spikes.detach()
    spikes = Spike.apply(v - 1)
    return spikes, (spikes, current, v)


def step_ltc(w, x, v):
    """A liquid time-constant network, with six steps of the fused solver (Hasani et al., 2021)."""
    sensory = F.softplus(w.input_weight) * torch.sigmoid(w.input_slope * (x[..., None] - w.input_offset))
    leak, capacitance = F.softplus(w.leak), 6 * F.softplus(w.capacitance)
    drive, conductance = (sensory * w.input_reversal).sum(1) + leak * w.rest, sensory.sum(1) + leak
    for _ in range(6):
        synapses = F.softplus(w.weight) * torch.sigmoid(w.slope * (v[..., None] - w.offset))  # (batch, n, n)
        numerator = capacitance * v + drive + (synapses * w.reversal).sum(1)
        v = numerator / (capacitance + conductance + synapses.sum(1))
    return v, v


def step_decoder(w, x, h, context):
    """A GRU decoder with additive attention (Bahdanau et al., 2015)."""
    keys, values = context  # each (batch, positions, size)
    attention = (torch.tanh(keys + (h @ w.query)[:, None]) @ w.score).softmax(1)
    summary = torch.bmm(attention[:, None], values).squeeze(1)
    z, r, n = (x @ w.input + summary @ w.summary + w.bias).chunk(3, 1)
    z, r = torch.sigmoid(torch.cat([z, r], 1) + h @ w.gates).chunk(2, 1)
    h = (1 - z) * h + z * torch.tanh(n + (r * h) @ w.candidate)
    return h, h


def step_convlstm(w, x, state):
    """A convolutional LSTM without peepholes (Shi et al., 2015)."""
    h, c = state  # each (batch, channels, height, width)
    i, f, g, o = F.conv2d(torch.cat([x, h], 1), w.kernel, w.bias, padding=1).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    h = o.sigmoid() * c.tanh()
    return h, (h, c)


def step_kalman(w, x, state):
    """A Kalman filter (Kalman, 1960). Its measurement noise is diagonal, so each update is scalar."""
    mean, covariance = state  # (batch, size), (batch, size, size)
    mean = mean @ w.transition.T
    covariance = w.transition @ covariance @ w.transition.T + torch.diag(w.log_q.exp())
    for measurement, h, log_r in zip(x.unbind(1), w.observation, w.log_r):
        cross_covariance = covariance @ h
        gain = cross_covariance / (cross_covariance @ h + log_r.exp())[:, None]
        mean = mean + gain * (measurement - mean @ h)[:, None]
        covariance = covariance - gain[:, :, None] * cross_covariance[:, None]
    return mean, (mean, covariance)
