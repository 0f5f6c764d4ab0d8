"""Idioms of published recurrent cells, run through `gw.scan` and compared with a float64 loop."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import gatework as gw

STEP_COUNT, BATCH_SIZE, WIDTH = 5, 4, 3


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def create_sequence(*feature_shape):
    return torch.randn(STEP_COUNT, BATCH_SIZE, *feature_shape)


def create_state(*feature_shape, dtype=torch.float32):
    return torch.zeros(BATCH_SIZE, *feature_shape, dtype=dtype)


def run_loop(step, xs, state):
    outputs = []
    for index in range(STEP_COUNT):
        y, state = step(tree_map(lambda x, index=index: x[index].clone(), xs), state)
        outputs.append(y)
    return tree_map(lambda *ys: torch.stack(ys), *outputs), state


def compute_results(scan, step, module, xs, state, dtype):
    """Return the outputs, the final state, and the gradients of all arguments and parameters."""
    module = copy.deepcopy(module).to(dtype)
    xs, state = tree_map(
        lambda t: t.to(dtype, copy=True).requires_grad_() if t.is_floating_point() else t.clone(), (xs, state)
    )
    results = tree_leaves(scan(functools.partial(step, module), xs, state))
    leaves = [t for t in (*tree_leaves((xs, state)), *module.parameters()) if t.requires_grad]
    loss = sum(result.sin().sum() for result in results if result.requires_grad)
    return [t.double() for t in (*results, *torch.autograd.grad(loss, leaves, materialize_grads=True))]


def assert_matches_loop(step, module, xs, state, backend="cpu"):
    with gw.backend(backend):
        actual = compute_results(gw.scan, step, module, xs, state, torch.float32)
    expected = compute_results(run_loop, step, module, xs, state, torch.float64)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


class Neuron(nn.Module):
    """Keeps its potential in a buffer, and its last spikes in an attribute that the first step creates."""

    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.rand(WIDTH))
        self.register_buffer("potential", torch.zeros(0), persistent=False)

    def forward(self, x, potential):
        self.potential = potential
        self.spikes = (self.potential > 0.5).to(x.dtype)
        self.potential = self.decay * self.potential + x - self.spikes
        return self.potential.tanh(), self.potential


def test_step_that_assigns_attributes_matches_loop():
    def step(layers, x, state):
        x, first = layers[0](x, state[0])
        y, second = layers[1](x, state[1])
        return y, (first, second)

    layers, state = nn.ModuleList([Neuron(), Neuron()]), (create_state(WIDTH), create_state(WIDTH))
    assert_matches_loop(step, layers, create_sequence(WIDTH), state)


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"lengths": [2, 5, 1, 3]}])
def test_assigned_attributes_hold_last_step(options):
    neurons = Neuron(), Neuron()
    for neuron in neurons * 2:  # each passes the guard of the other's trace
        with gw.backend("cpu"):
            _, final = gw.scan(neuron, create_sequence(WIDTH), create_state(WIDTH), **options)
        torch.testing.assert_close(neuron.potential, final)
        assert neuron.potential.requires_grad
        assert neuron.spikes.shape == final.shape
        assert [name for name, _ in neuron.named_buffers()] == ["potential"]


class Accumulator(nn.Module):
    def __init__(self, total):
        super().__init__()
        self.total = total

    def forward(self, x, h):
        self.total = x + 1 if self.total is None else self.total + x
        return self.total, h + x


class Delay(nn.Module):
    older = newer = None

    def forward(self, x, h):
        y = x if self.older is None else x + self.older
        self.older, self.newer = self.newer, x * 2
        return y, h + x


class LazyMask(nn.Module):
    mask = None

    def forward(self, x, h):
        if self.mask is None:
            self.mask = (x > 0).float()
        return x * self.mask, h + x


@pytest.mark.parametrize(
    "module",
    [
        Accumulator(None),
        Accumulator(torch.ones(WIDTH)),
        Accumulator(create_state(WIDTH)),
        Delay(),
        LazyMask(),
    ],
)
def test_step_that_reads_assigned_attribute_falls_back(module):
    def step(module, x, h):
        return module(x, h)

    with gw.backend("cpu"), pytest.raises(RuntimeError, match="cannot be fused"):
        gw.scan(module, create_sequence(WIDTH), create_state(WIDTH))
    assert_matches_loop(step, module, create_sequence(WIDTH), create_state(WIDTH), "reference")


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_in_place_state_update_falls_back(dtype):
    def step(_, x, state):
        h, count = state
        count += x[:, 0] > 0
        return h * count[:, None], (h + x, count)

    xs, state = create_sequence(WIDTH), (create_state(WIDTH), create_state(dtype=dtype))
    with gw.backend("cpu"), pytest.raises(RuntimeError, match=r"(?s)in place.*count \+=.*out-of-place"):
        gw.scan(functools.partial(step, None), xs, state)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_step_can_squeeze_its_input_in_place(backend):
    def step(_, key, memory):
        key = key.squeeze_(2).unsqueeze(-1)
        memory = 0.5 * memory + key @ key.mT
        return memory @ key, memory

    assert_matches_loop(
        step, nn.Module(), create_sequence(2, 1, WIDTH), create_state(2, WIDTH, WIDTH), backend
    )


def test_greedy_decoder_with_topk_and_one_hot_matches_loop():
    def step(cell, x, state):
        token, h = state
        h = cell(torch.cat([x, F.one_hot(token, WIDTH)], 1), h)
        top = h.topk(1)
        return (top.values, h.topk(k=1, dim=1, largest=False)[1]), (top.indices.squeeze(-1), h)

    state = create_state(dtype=torch.int64), create_state(WIDTH)
    assert_matches_loop(step, nn.GRUCell(2 + WIDTH, WIDTH), create_sequence(2), state)


@pytest.mark.parametrize(("batch_first", "bias"), [(False, True), (True, False)])
def test_one_step_of_nn_lstm_matches_loop(batch_first, bias):
    def step(lstm, x, state):
        y, state = lstm(x.unsqueeze(int(batch_first)), [s.transpose(0, 1).contiguous() for s in state])
        return y.squeeze(int(batch_first)), [s.transpose(0, 1) for s in state]

    lstm = nn.LSTM(2, WIDTH, 2, bias=bias, batch_first=batch_first)
    assert_matches_loop(step, lstm, create_sequence(2), [create_state(2, WIDTH), create_state(2, WIDTH)])


@pytest.mark.parametrize(
    "solve",
    [
        lambda a, b: (torch.linalg.inv(a) @ b[..., None])[..., 0],
        torch.linalg.solve,
        lambda a, b: torch.linalg.solve(a, torch.stack([b, b * b], -1)).sum(-1),
    ],
    ids=["inverse", "vector", "matrix"],
)
def test_small_linear_systems_match_loop(solve):
    def step(_, a, h):
        h = solve(a, h + 1)
        return h, h

    # The diagonal is zero, so elimination must exchange rows.
    matrices = (3 * torch.eye(WIDTH).roll(1, 0) + 0.3 * create_sequence(WIDTH, WIDTH)) * (
        1 - torch.eye(WIDTH)
    )
    assert_matches_loop(step, nn.Module(), matrices, create_state(WIDTH))


def test_distribution_validation_message_names_remedy():
    def step(x, h):
        return torch.distributions.Normal(h, 1.0, validate_args=True).log_prob(x), h + x

    with gw.backend("cpu"), pytest.raises(RuntimeError, match="validate_args=False"):
        gw.scan(step, create_sequence(WIDTH), create_state(WIDTH))


def test_tracing_error_message_names_line():
    def step(x, h):
        return x.view(BATCH_SIZE, WIDTH), h + x

    with gw.backend("cpu"), pytest.raises(RuntimeError, match=r"line \d+\):\n +return x.view"):
        gw.scan(step, create_sequence(WIDTH), create_state(WIDTH))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, potential):
        context.save_for_backward(potential)
        return (potential > 0).to(potential.dtype)

    @staticmethod
    def backward(context, gradient):
        return gradient / (1 + context.saved_tensors[0] ** 2)


def step_spiking_layer(_, x, potential):
    spikes = Spike.apply(potential + x - 0.5)
    return spikes, 0.9 * potential + x - spikes


def test_surrogate_gradient_fuses_with_several_feature_axes():
    assert_matches_loop(step_spiking_layer, nn.Module(), create_sequence(2, WIDTH), create_state(2, WIDTH))


def test_surrogate_gradient_runs_under_checkpointing():
    def scan_checkpointed(step, xs, state):
        return checkpoint(gw.scan, step, xs, state, use_reentrant=False)

    arguments = step_spiking_layer, nn.Module(), create_sequence(WIDTH), create_state(WIDTH)
    with gw.backend("cpu"):
        actual = compute_results(scan_checkpointed, *arguments, torch.float32)
    torch.testing.assert_close(
        actual, compute_results(run_loop, *arguments, torch.float64), rtol=1e-3, atol=1e-4
    )
