"""User-defined cells in common coding styles. All of them must fuse."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

I, H = 10, 24


def make_parameter(*shape, scale=0.3):
    return nn.Parameter(scale * torch.randn(shape))


def get_state_or_zeros(state, x, *widths):
    zeros = tuple(torch.zeros(x.size(0), width) for width in widths or (H,))
    return state if state is not None else zeros if widths else zeros[0]


class ConfigurableLSTM(nn.Module):
    """An LSTM cell with a configurable gate `split`, candidate `activation` and recurrent `wrap`."""

    def __init__(self, split=lambda a: a.chunk(4, 1), activation=torch.tanh, wrap=lambda linear: linear):
        super().__init__()
        self.split, self.activation = split, activation
        self.ih, self.hh = nn.Linear(I, 4 * H), wrap(nn.Linear(H, 4 * H))

    def forward(self, x, state=None):
        h, c = get_state_or_zeros(state, x, H, H)
        i, f, g, o = self.split(self.ih(x) + self.hh(h))
        c = f.sigmoid() * c + i.sigmoid() * self.activation(g)
        return o.sigmoid() * c.tanh(), c


class ConfigurableElman(nn.Module):
    """An Elman cell whose recurrent term is `mix(h, *weights)`."""

    def __init__(self, mix, *shapes):
        super().__init__()
        self.mix, self.ih = mix, nn.Linear(I, H)
        self.weights = nn.ParameterList(make_parameter(*shape) for shape in shapes)
        self.register_buffer("permutation", torch.randperm(H))

    def forward(self, x, h=None):
        h = get_state_or_zeros(h, x)
        return torch.tanh(
            self.ih(x) + (self.mix(h, *self.weights) if self.weights else self.mix(h, self.permutation))
        )


class Concatenating(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates, self.candidate = nn.Linear(I + H, 2 * H), nn.Linear(I + H, H)

    def forward(self, x, h):
        if h is None:
            h = torch.autograd.Variable(x.data.new(x.size(0), H).zero_())
        r, z = torch.sigmoid(self.gates(torch.cat((x, h), dim=-1))).split(H, dim=1)
        return torch.lerp(h, torch.tanh(self.candidate(torch.cat([x, r * h], 1))), z)


class LSTMState(NamedTuple):
    h: torch.Tensor
    c: torch.Tensor


class NormedLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.u = make_parameter(4 * H, I), make_parameter(4 * H, H)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in (4 * H, 4 * H, H))

    def forward(self, x, state):
        state = state or LSTMState(*[x.new_ones(len(x), H)] * 2)
        a = self.norms[0](torch.mm(x, self.w.t())) + self.norms[1](torch.mm(state.h, self.u.t()))
        i, f, g, o = a.chunk(4, 1)
        c = self.norms[2](torch.sigmoid(f) * state.c + torch.sigmoid(i) * torch.tanh(g))
        return LSTMState(torch.sigmoid(o) * torch.tanh(c), c)


class LearnedInitialState(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.h0, self.c0 = nn.LSTMCell(I, H), make_parameter(H), make_parameter(1, H)

    def forward(self, x, state):
        if state is None:
            state = self.h0.tanh().expand(x.shape[0], -1), self.c0.repeat(x.shape[0], 1)
        return self.cell(x, state)


class FirstStepDiffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.value = nn.Linear(I, H), nn.Linear(I, H)

    def forward(self, x, h):
        z = torch.sigmoid(self.gate(x))
        return self.value(x) if h is None else (1 - z) * h + z * self.value(x)


class BroadcastInitialState(nn.Module):
    def __init__(self):
        super().__init__()
        self.initial, self.ih, self.hh = make_parameter(1, H), nn.Linear(I, H), nn.Linear(H, H)

    def forward(self, x, h):
        return torch.tanh(self.ih(x) + self.hh(self.initial if h is None else h))


class InputDependentInitialState(nn.Module):
    def __init__(self):
        super().__init__()
        self.initial, self.cell = nn.Linear(I, H), nn.GRUCell(I, H)

    def forward(self, x, h):
        return self.cell(x, self.initial(x) if h is None else h)


class SRU(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.v, self.b = make_parameter(I, 4 * H), make_parameter(2, H), make_parameter(2, H)

    def forward(self, x, state):
        _, c = get_state_or_zeros(state, x, H, H)
        u = (x @ self.w).view(-1, 4, H)
        f, r = torch.sigmoid(u[:, :2] + self.v * c[:, None] + self.b).unbind(1)
        c = f * c + (1 - f) * u[:, 2]
        return r * c + (1 - r) * u[:, 3] * math.sqrt(3), c


class JANET(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.u, self.b, self.beta = (
            make_parameter(2 * H, I),
            make_parameter(2 * H, H),
            make_parameter(2 * H),
            1.1,
        )

    def forward(self, x, h):
        h = get_state_or_zeros(h, x)
        a = torch.addmm(torch.addmm(self.b, x, self.w.T), h, self.u.T, alpha=0.7, beta=0.9)
        s, g = a[:, :H], a[..., H:]
        return torch.addcmul(s.sigmoid() * h, 1 - (s - self.beta).sigmoid(), g.tanh())


class OrderedNeurons(nn.Module):
    def __init__(self, chunk):
        super().__init__()
        self.chunk, self.levels = chunk, H // chunk
        self.ih, self.hh = (nn.Linear(size, 4 * H + 2 * self.levels) for size in (I, H))

    def forward(self, x, state):
        h, c = get_state_or_zeros(state, x, H, H)
        a = self.ih(x) + self.hh(h)
        masters = a[:, : 2 * self.levels].chunk(2, 1)
        master_forget, master_input = (torch.cumsum(F.softmax(m, -1), -1)[:, :, None] for m in masters)
        o, g, i, f = a[:, 2 * self.levels :].view(-1, 4 * self.levels, self.chunk).chunk(4, 1)
        overlap = master_forget * (1 - master_input)
        f, i = (
            f.sigmoid() * overlap + (master_forget - overlap),
            i.sigmoid() * overlap + (1 - master_input - overlap),
        )
        c = f * c.view(-1, self.levels, self.chunk) + i * g.tanh()
        return (o.sigmoid() * c.tanh()).view(-1, H), c.view(-1, H)


class Oscillator(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dt, self.gamma, self.damping = nn.Linear(I + 2 * H, H), 0.042, 2.7, make_parameter()

    def forward(self, x, state):
        y, z = get_state_or_zeros(state, x, H, H)
        z = z + self.dt * (
            torch.tanh(self.linear(torch.cat((x, z, y), 1))) - self.gamma * y - self.damping * z
        )
        return [y + self.dt * z, z]


class LegendreMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.e_x, self.e_h, self.e_m = make_parameter(1, I), make_parameter(H), make_parameter(1, 7)
        self.out = nn.Linear(I + H + 7, H, bias=False)
        self.register_buffer("a", torch.randn(7, 7) / 4)
        self.b = torch.randn(7, 1)

    def forward(self, x, state=None):
        h, m = get_state_or_zeros(state, x, H, 7)
        u = F.linear(x, self.e_x) + (h @ self.e_h).unsqueeze(1) + F.linear(m, self.e_m)
        m = F.linear(m, self.a) + F.linear(u, self.b.to(x))
        return torch.tanh(self.out(torch.hstack([x, h, m]))), m


class ClosedForm(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Linear(I + H, 17), nn.SiLU(), nn.Dropout(0.0), nn.Linear(17, 9), nn.GELU()
        )
        self.heads = nn.ModuleDict({name: nn.Linear(9, H) for name in "fgab"})

    def forward(self, x, h):
        shared = self.backbone(torch.cat([x, get_state_or_zeros(h, x)], 1))
        f, g, a, b = (head(shared) for head in self.heads.values())
        t = torch.sigmoid(a * x[:, -1:].abs() + b)
        return 1.7159 * torch.tanh(0.666 * f) * (1.0 - t) + t * g.tanh()


class Rotating(nn.Module):
    def __init__(self):
        super().__init__()
        self.angle, self.input, self.decay = nn.Linear(I, H), nn.Linear(I, H), make_parameter(H)

    def forward(self, x, state):
        re, im = get_state_or_zeros(state, x, H, H)
        angle, magnitude = self.angle(x), torch.exp(-torch.exp(self.decay))
        return magnitude * (re * angle.cos() - im * angle.sin()) + self.input(x), magnitude * (
            re * angle.sin() + im * angle.cos()
        )


class Spiking(nn.Module):
    def __init__(self):
        super().__init__()
        self.ih, self.hh = nn.Linear(I, H), nn.Linear(H, H)

    def forward(self, x, state):
        spikes, v = get_state_or_zeros(state, x, H, H)
        v = 0.9 * v * (1 - spikes.detach()) + self.ih(x) + self.hh(spikes)
        soft = torch.atan(math.pi * (v - 0.5)) / math.pi
        return soft + ((v > 0.5).to(v.dtype) - soft).detach(), v


class FastWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(I, 2 * 5 + H)

    def forward(self, x, state):
        _, memory = get_state_or_zeros(state, x, H, 5 * H)
        q, k, v = self.qkv(x).split([5, 5, H], 1)
        memory = 0.9 * memory.view(-1, 5, H) + torch.bmm(k.softmax(1).unsqueeze(2), v.unsqueeze(1))
        return torch.einsum("bk,bkv->bv", q, memory), memory.flatten(1)


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.lower, self.upper = nn.GRUCell(I, 13), nn.RNNCell(13, H, nonlinearity="relu")

    def forward(self, x, state):
        upper, lower = state or (None, None)
        lower = self.lower(x, lower)
        return self.upper(lower, upper), lower


class DelayLine(nn.Module):
    def __init__(self):
        super().__init__()
        self.read = nn.Linear(3 * I + H, H)

    def forward(self, x, state):
        h, input_history, count, previous_h = get_state_or_zeros(state, x, H, 2 * I, 1, H)
        new = self.read(torch.cat([x, input_history, previous_h], 1)).tanh()
        return h + (new - h) / (count * count + 1), torch.cat([x, input_history[:, :I]], 1), count + 1, h


def assign_slices(h, w):
    out = torch.zeros(h.size(0), H)
    out[:, :5] = h[:, -5:] * w[:5]
    out[:, 5:20] += h[:, :15]
    out[:, 20] = 0.5
    out[:, 21:] = w[:3]
    out[:, 3:8].mul_(2).neg_()
    out[out < -0.2] = 0
    return out


def apply_detached_ops(h, w):
    with torch.no_grad():
        scale, half = h.abs().amax(1, keepdim=True) + 1, h[:, :1]
        size = w.norm()
    return (h @ w) / scale / size + half + h.data * w.data[0]


def normalize_manually(a):
    var, mean = torch.var_mean(a, dim=-1, keepdim=True, unbiased=False)
    return (a - mean) / (var + 1e-5).sqrt() + a / (a.std(1, keepdim=True) + 1e-3)


def make_eval_batch_norm():
    norm = nn.BatchNorm1d(H)
    norm(torch.randn(9, H) * 2 + 1)
    return norm.eval()


def mix_by_softmax(h, w):
    choices = torch.stack([h, h.tanh(), h * h], 1)
    return (torch.softmax((h @ w).view(-1, 3, H), dim=1) * choices).sum(1)


def split_heads(h, count=4):
    return h.view(h.size(0), count, -1)


USER_CELLS = {
    "nn.LSTMCell": lambda: nn.LSTMCell(I, H),
    "nn.GRUCell": lambda: nn.GRUCell(I, H),
    "nn.GRUCell without bias": lambda: nn.GRUCell(I, H, bias=False),
    "nn.RNNCell": lambda: nn.RNNCell(I, H),
    **{
        cell_class.__name__: cell_class
        for cell_class in (
            *(
                ConfigurableLSTM,
                Concatenating,
                NormedLSTM,
                LearnedInitialState,
                FirstStepDiffers,
                InputDependentInitialState,
                SRU,
                JANET,
            ),
            BroadcastInitialState,
            *(Oscillator, LegendreMemory, ClosedForm, Rotating, Spiking, FastWeights, Deep, DelayLine),
        )
    },
    "ordered neurons": lambda: OrderedNeurons(4),
    "ordered neurons in pairs": lambda: OrderedNeurons(2),
    "gates by view": lambda: ConfigurableLSTM(lambda a: a.view(-1, 4, H).unbind(1)),
    "interleaved gates": lambda: ConfigurableLSTM(lambda a: a.view(-1, H, 4).unbind(2)),
    "gates by head": lambda: ConfigurableLSTM(
        lambda a: a.view(-1, 2, 4, H // 2).permute(2, 0, 1, 3).flatten(2)
    ),
    "rms norm": lambda: ConfigurableLSTM(activation=nn.RMSNorm(H, eps=1e-6)),
    "group norm": lambda: ConfigurableLSTM(activation=nn.GroupNorm(3, H)),
    "batch norm in eval mode": lambda: ConfigurableLSTM(activation=make_eval_batch_norm()),
    "manual norm": lambda: ConfigurableLSTM(activation=normalize_manually),
    "per-head norm": lambda: ConfigurableLSTM(
        activation=lambda a: F.layer_norm(split_heads(a), (6,)).flatten(1)
    ),
    "l2 normalization": lambda: ConfigurableLSTM(activation=F.normalize),
    "prelu": lambda: ConfigurableLSTM(activation=nn.PReLU(H)),
    "in-place relu": lambda: ConfigurableLSTM(
        activation=nn.Sequential(nn.Linear(H, H), nn.ReLU(inplace=True))
    ),
    "glu": lambda: ConfigurableLSTM(activation=nn.Sequential(nn.Linear(H, 2 * H), nn.GLU())),
    "weight norm": lambda: ConfigurableLSTM(wrap=parametrizations.weight_norm),
    "old weight norm": lambda: ConfigurableLSTM(wrap=nn.utils.weight_norm),
    "orthogonal": lambda: ConfigurableLSTM(wrap=parametrizations.orthogonal),
    "spectral norm in eval mode": lambda: ConfigurableLSTM(wrap=parametrizations.spectral_norm).eval(),
    "pruned": lambda: ConfigurableLSTM(wrap=lambda linear: prune.l1_unstructured(linear, "weight", 0.5)),
    "independent units": lambda: ConfigurableElman(lambda h, u: h * u.clamp(-0.4, 0.4), (H,)),
    "antisymmetric": lambda: ConfigurableElman(lambda h, w: h @ (w - w.T - 0.01 * torch.eye(H)), (H, H)),
    "matrix exponential": lambda: ConfigurableElman(
        lambda h, w: h @ torch.matrix_exp(w.triu(1) - w.triu(1).T), (H, H)
    ),
    "low rank": lambda: ConfigurableElman(lambda h, a, b: h @ a @ b + h @ (a @ b), (H, 3), (3, H)),
    "matmul of a matmul slice": lambda: ConfigurableElman(
        lambda h, a, b: (h @ a)[:, 2:7] @ b, (H, 9), (5, H)
    ),
    "tied weights": lambda: ConfigurableElman(lambda h, w: (h @ w).relu() @ w.T + w[:, 0], (H, 7)),
    "column vectors": lambda: ConfigurableElman(lambda h, w, b: (w @ h.t() + b).t(), (H, H), (H, 1)),
    "columns by matmul": lambda: ConfigurableElman(
        lambda h, w: torch.matmul(w, h.unsqueeze(-1)).squeeze(-1), (H, H)
    ),
    "expanded bmm": lambda: ConfigurableElman(
        lambda h, w: torch.bmm(h[:, None], w.expand(len(h), H, H))[:, 0], (H, H)
    ),
    "einsum": lambda: ConfigurableElman(lambda h, w: torch.einsum("bi,ji->bj", h, w), (H, H)),
    "einsum heads": lambda: ConfigurableElman(
        lambda h, w: torch.einsum("bhi,hij->bhj", split_heads(h), w).flatten(1), (4, 6, 6)
    ),
    "bmm heads": lambda: ConfigurableElman(
        lambda h, w: split_heads(h).transpose(0, 1).bmm(w).transpose(0, 1).flatten(1), (4, 6, 6)
    ),
    "matmul heads": lambda: ConfigurableElman(
        lambda h, w: (split_heads(h).unsqueeze(2) @ w).reshape(-1, H), (4, 6, 6)
    ),
    "block_diag heads": lambda: ConfigurableElman(lambda h, w: h @ torch.block_diag(*w), (4, 6, 6)),
    "heads that share a matrix": lambda: ConfigurableElman(
        lambda h, w, b: F.linear(split_heads(h), w, b).flatten(1), (6, 6), (6,)
    ),
    "heads in the batch axis": lambda: ConfigurableElman(
        lambda h, w: (h.reshape(-1, 6) @ w).tanh().view(-1, H), (6, 6)
    ),
    "per-head scale": lambda: ConfigurableElman(lambda h, s: (split_heads(h, 12) * s).flatten(1), (12, 1)),
    "attention among heads": lambda: ConfigurableElman(
        lambda h, s: ((split_heads(h, 3) @ split_heads(h, 3).mT * s).softmax(-1) @ split_heads(h, 3)).flatten(
            1
        ),
        (),
    ),
    "maxout": lambda: ConfigurableElman(lambda h, w: (h @ w).view(-1, H, 2).max(-1)[0], (H, 2 * H)),
    "softmax mixture": lambda: ConfigurableElman(mix_by_softmax, (H, 3 * H)),
    "slice assignment": lambda: ConfigurableElman(assign_slices, (H,)),
    "no_grad and .data": lambda: ConfigurableElman(apply_detached_ops, (H, H)),
    "shifts": lambda: ConfigurableElman(
        lambda h, w: h.roll(1, 1) * w + F.pad(h[:, :-2], (2, 0), value=0.3) + h.flip(1), (H,)
    ),
    "permutation buffer": lambda: ConfigurableElman(
        lambda h, permutation: h[:, permutation] - h.index_select(1, permutation.flip(0)) / 2
    ),
    "mask buffer": lambda: ConfigurableElman(
        lambda h, permutation: torch.where(permutation < 9, h, -h) * (permutation % 2 == 0)
    ),
    "index list": lambda: ConfigurableElman(lambda h, _: h[:, [0, 2, 2]].repeat_interleave(8, 1)),
    "quadratic form": lambda: ConfigurableElman(
        lambda h, w: torch.einsum("bi,ijk,bj->bk", h[:, :5], w, h), (5, H, H)
    ),
    "empty slice": lambda: ConfigurableElman(lambda h, w: torch.cat([h[:, :0].exp(), h * w], 1), (H,)),
    "in place": lambda: ConfigurableElman(
        lambda h, w: (h * 1).addmm_(h, w).add_(1, alpha=0.3).clamp_(-2, 2), (H, H)
    ),
    "squeeze without dim": lambda: ConfigurableElman(lambda h, w: (h.unsqueeze(1) @ w).squeeze(), (H, H)),
    "tensor literal": lambda: ConfigurableElman(
        lambda h, _: torch.max(h, torch.tensor(0.1)) * torch.linspace(0, 1, H)
    ),
}
