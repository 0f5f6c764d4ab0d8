"""RNN, GRU and LSTM compared with their torch.nn counterparts."""

import random
import re

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_map

import gatework as gw
from tests.support import assert_close_by_norm, compute_outputs_and_gradients

CLASS_NAMES = ["RNN", "GRU", "LSTM"]


class PackingWrapper(nn.Module):
    """Implements `lengths=` for a torch.nn layer by packing the input."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.named_parameters = layer, layer.named_parameters

    def forward(self, x, state, lengths):
        batch_first = self.layer.batch_first
        y, state = self.layer(pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False), state)
        return pad_packed_sequence(y, batch_first, total_length=x.shape[int(batch_first)])[0], state


def sample_options(name, rng):
    hidden_size = rng.choice([2, 3, 15, 16, 17, 33, 64, 70, 129])
    options = {
        "input_size": rng.choice([1, 2, 7, 16, 31, 65]),
        "hidden_size": hidden_size,
        "num_layers": rng.choice([1, 1, 2, 3]),
        **{flag: rng.random() < 0.5 for flag in ("bias", "batch_first", "bidirectional")},
    }
    if name == "RNN":
        options["nonlinearity"] = rng.choice(["tanh", "relu"])
    if name == "LSTM" and rng.random() < 0.4:
        options["proj_size"] = rng.randrange(1, hidden_size)
    return options


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("seed", range(36))
def test_kernels_match_float64_torch_nn(seed, set_threads):
    rng, name = random.Random(seed), CLASS_NAMES[seed % 3]
    input_format = ["dense", "unbatched", "packed", "lengths"][seed // 3 % 4]
    thread_count = rng.choice([1, 2])
    options = sample_options(name, rng)
    gw_layer, torch_layer = getattr(gw, name)(**options), getattr(nn, name)(**options).double()
    torch_layer.load_state_dict(gw_layer.state_dict())

    step_count, batch_size = rng.choice([1, 2, 5, 23, 60]), rng.choice([1, 2, 5, 7, 13, 40])
    lengths = torch.randint(1, step_count + 1, (batch_size,))
    shape = (
        (step_count,)
        if input_format == "unbatched"
        else (batch_size, step_count)
        if gw_layer.batch_first
        else (step_count, batch_size)
    )
    x, call_options = torch.randn(*shape, gw_layer.input_size), {}
    state = tree_map(torch.randn_like, torch_layer(x.double())[1]) if rng.random() < 0.6 else None
    state = state if state is None else tree_map(lambda t: t.float(), state)
    if input_format == "packed":
        is_sorted = rng.random() < 0.3
        lengths = lengths.sort(descending=True).values if is_sorted else lengths
        x = pack_padded_sequence(x, lengths, gw_layer.batch_first, enforce_sorted=is_sorted)
    if input_format == "lengths":
        torch_layer, call_options = PackingWrapper(torch_layer), {"lengths": lengths}

    expected = compute_outputs_and_gradients(torch_layer, x, state, **call_options)
    set_threads(thread_count)
    with gw.backend("cpu"):
        for _ in range(3):  # repeated calls hit the call cache
            assert_close_by_norm(compute_outputs_and_gradients(gw_layer, x, state, **call_options), expected)
        for _ in range(3):
            with torch.no_grad():
                assert_close_by_norm(
                    {"output": gw_layer(x, state, **call_options)[0].data}, {"output": expected["output"]}
                )


@pytest.mark.parametrize("seed", range(12))
def test_seeded_parameters_and_repr_match_torch_nn(seed):
    name, layers = CLASS_NAMES[seed % 3], []
    options = sample_options(name, random.Random(seed))
    for library in gw, nn:
        torch.manual_seed(seed)
        layers.append((getattr(library, name)(**options), torch.rand(1)))
    (gw_layer, next_random), (torch_layer, torch_next_random) = layers
    assert list(gw_layer.state_dict()) == list(torch_layer.state_dict())
    torch.testing.assert_close(gw_layer.state_dict(), torch_layer.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(gw_layer.all_weights, torch_layer.all_weights, rtol=0, atol=0)
    assert next_random == torch_next_random
    assert repr(gw_layer).startswith(repr(torch_layer)[:-1])


@pytest.mark.parametrize("name", CLASS_NAMES)
def test_inter_layer_dropout_masks_match_torch_nn(name):
    torch_layer, gw_layer = (getattr(library, name)(5, 7, 3, dropout=0.4) for library in (nn, gw))
    gw_layer.load_state_dict(torch_layer.state_dict())
    x, results = torch.randn(6, 3, 5), []
    for layer in gw_layer, torch_layer.double():
        torch.manual_seed(5)
        results.append(compute_outputs_and_gradients(layer, x))
    assert_close_by_norm(*results)
    assert_close_by_norm(
        compute_outputs_and_gradients(gw_layer.eval(), x),
        compute_outputs_and_gradients(torch_layer.eval(), x),
    )


X, H = torch.zeros(4, 3, 5), torch.zeros(1, 3, 7)


@pytest.mark.parametrize("name", CLASS_NAMES)
@pytest.mark.parametrize(
    ("x", "h", "message"),
    [
        (X[0, 0], None, "Expected input to be 2D or 3D, got 1D"),
        (X[None], None, "Expected input to be 2D or 3D, got 4D"),
        (X[..., :4], None, "input.size(-1) must be equal to input_size. Expected 5, got 4"),
        (X[:0], None, "Expected sequence length to be larger than 0"),
        (X.double(), None, "does not match weight dtype"),
        (X.long(), None, "does not match weight dtype"),
        (X, H[:, :2], "size (1, 3, 7), got [1, 2, 7]"),
        (X, H[..., :6], "size (1, 3, 7), got [1, 3, 6]"),
        (X, H.repeat(2, 1, 1), "size (1, 3, 7), got [2, 3, 7]"),
        (X, H[0], "should also be 3-D"),
        (X[:, 0], H, "should also be 2-D"),
        (X, H.double(), "dtype"),
    ],
)
def test_invalid_input_raises_same_error_as_torch_nn(name, x, h, message):
    state = (h, h) if name == "LSTM" and h is not None else h
    with pytest.raises((RuntimeError, ValueError, AssertionError)) as torch_error:
        getattr(nn, name)(5, 7)(x, state)
    # For a wrong number of axes, some of torch's modules assert.
    expected = ValueError if torch_error.type is AssertionError else torch_error.type
    with pytest.raises(expected, match=re.escape(message)):
        getattr(gw, name)(5, 7)(x, state)


@pytest.mark.parametrize(
    ("call_options", "error", "message"),
    [
        ({"lengths": [4, 5, 1]}, ValueError, "from 0 to 4"),
        ({"lengths": [4, -1, 1]}, ValueError, "from 0 to 4"),
        ({"lengths": [4, 1]}, ValueError, "one for each batch row"),
        ({"lengths": torch.ones(3, 1).long()}, ValueError, "one for each batch row"),
        ({"lengths": torch.ones(3)}, TypeError, "integers"),
        ({"resets": [[0] * 3] * 4}, TypeError, "boolean"),
        ({"resets": torch.zeros(3, 4).bool()}, ValueError, "of shape"),
        ({"hx": H}, TypeError, "a pair of tensors"),
        ({"hx": (H, None)}, TypeError, "a pair of tensors"),
        ({"input": X.numpy()}, TypeError, "a tensor or a PackedSequence"),
        ({"input": PackedSequence(X[0], torch.tensor([2, 2]))}, ValueError, "malformed"),
        ({"input": PackedSequence(X[0], torch.tensor([1, 2]))}, ValueError, "malformed"),
        (
            {"input": PackedSequence(X[0], torch.tensor([2, 1]), torch.tensor([0, 0]))},
            ValueError,
            "malformed",
        ),
        ({"input": PackedSequence(X[0], torch.tensor([2, 1])), "lengths": [2, 1]}, ValueError, "its own"),
    ],
)
def test_forward_rejects_invalid_arguments_that_torch_does_not_check(call_options, error, message):
    with pytest.raises(error, match=message):
        gw.LSTM(5, 7)(**{"input": X} | call_options)


def test_forward_rejects_weight_with_wrong_shape():
    layer = gw.GRU(5, 7)
    for _ in range(3):
        layer(X)
    layer.weight_hh_l0.data = torch.zeros(21, 6)
    with (
        pytest.warns(UserWarning, match="cannot be fused"),
        pytest.raises(RuntimeError, match="cannot be multiplied"),
    ):
        layer(X)
