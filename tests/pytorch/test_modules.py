"""Mutation, copying and conversion of modules and tensors between calls."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_leaves, tree_map

import gatework as gw
from tests.pytorch.layer_fixtures import (
    HIDDEN_SIZE,
    INPUT_SIZE,
    LAYER_KINDS,
    assert_trees_close,
    make_layer_pair,
    make_random_state,
)
from tests.pytorch.processes import run_python
from tests.support import assert_close_by_norm, compute_outputs_and_gradients

X = torch.randn(6, 3, INPUT_SIZE, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=LAYER_KINDS)
def layers(request):
    """Return a layer with a populated call cache, and its float64 reference."""
    gw_layer, torch_layer = make_layer_pair(request.param)
    for _ in range(3):
        compute_outputs_and_gradients(gw_layer, X)
    return gw_layer, torch_layer


def assert_layers_match(gw_layer, torch_layer, x=X):
    with gw.backend("cpu"):
        assert_close_by_norm(
            compute_outputs_and_gradients(gw_layer, x), compute_outputs_and_gradients(torch_layer, x)
        )


def get_last_matrix(layer):
    path, _, name = [name for name, p in layer.named_parameters() if p.dim() == 2][-1].rpartition(".")
    return layer.get_submodule(path), name


def scale_through_data(layer):
    for parameter in layer.parameters():
        parameter.data.mul_(0.5)


def replace_data(layer):
    module, name = get_last_matrix(layer)
    getattr(module, name).data = getattr(module, name).data.t().contiguous().t() * 2


def run_optimizer_step(layer):
    layer(X.to(next(layer.parameters())))[0].mean().backward()
    torch.optim.SGD(layer.parameters(), lr=1).step()


def load_flipped_weights(layer):
    layer.load_state_dict({name: value.flip(0) for name, value in layer.state_dict().items()}, assign=True)


def apply_weight_drop(layer):
    module, name = get_last_matrix(layer)
    layer.raw = getattr(module, name)
    delattr(module, name)
    mask = torch.arange(layer.raw.shape[1]) % 2
    layer.register_forward_pre_hook(lambda *_: setattr(module, name, layer.raw * mask))


def freeze_alternate_parameters(layer):
    for parameter in list(layer.parameters())[::2]:
        parameter.requires_grad_(False)


def flatten_parameters(layer):
    getattr(layer, "flatten_parameters", lambda: None)()


WEIGHT_MUTATIONS = {
    **{
        f.__name__: f
        for f in (
            scale_through_data,
            replace_data,
            run_optimizer_step,
            load_flipped_weights,
            apply_weight_drop,
            freeze_alternate_parameters,
            flatten_parameters,
        )
    },
    "weight_norm": lambda layer: parametrizations.weight_norm(*get_last_matrix(layer)),
    "old_weight_norm": lambda layer: nn.utils.weight_norm(*get_last_matrix(layer)),
    "prune": lambda layer: prune.l1_unstructured(*get_last_matrix(layer), amount=0.5),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("mutation", WEIGHT_MUTATIONS)
def test_next_call_reflects_weight_mutation(layers, mutation):
    for layer in layers:
        WEIGHT_MUTATIONS[mutation](layer)
    for _ in range(3):
        assert_layers_match(*layers)


def save_and_load(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), save_and_load])
def test_copy_of_used_layer_is_independent(layers, clone):
    gw_layer, torch_layer = layers
    copied = clone(gw_layer)
    scale_through_data(gw_layer)
    assert type(copied) is type(gw_layer)
    assert_layers_match(copied, torch_layer)


@pytest.mark.filterwarnings("ignore:.*cannot be fused.*float64")
def test_layer_survives_dtype_round_trip(layers):
    gw_layer, torch_layer = layers
    assert_close_by_norm(
        compute_outputs_and_gradients(gw_layer.to(torch.float64), X),
        compute_outputs_and_gradients(torch_layer, X),
        1e-12,
    )
    assert_layers_match(gw_layer.to(torch.float32), torch_layer)


STRIDE_TRANSFORMS = {
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda t: t.repeat_interleave(2, -1)[..., 1::2],
    "expanded": lambda t: t[..., :1, :].expand_as(t),
    "offset": lambda t: torch.cat([t, t])[len(t) :],
}


@pytest.mark.parametrize("stride", STRIDE_TRANSFORMS)
def test_layer_accepts_strided_inputs_states_and_gradients(layers, stride):
    state, results = make_random_state(layers[0], X), []
    grad_outputs = tree_map(torch.randn_like, layers[0](X))
    for layer in layers:
        dtype = next(layer.parameters()).dtype
        x, h, grads = tree_map(
            lambda t, dtype=dtype: STRIDE_TRANSFORMS[stride](t.to(dtype)), (X, state, grad_outputs)
        )
        sources = [t.requires_grad_() for t in tree_leaves((x, h))] + list(layer.parameters())
        for _ in range(3):
            outputs = tree_leaves(layer(x, h))
            input_grads = torch.autograd.grad(outputs, sources, tree_leaves(grads), materialize_grads=True)
        results.append((outputs, input_grads))
    assert_trees_close(*results)


def test_layer_accepts_empty_batch(layers):
    for _ in range(3):
        assert_layers_match(*layers, X[:, :0])


def test_backward_supports_in_place_modification_of_outputs(layers):
    results = []
    for layer in layers:
        y, state = layer(X.to(next(layer.parameters())))
        if not isinstance(
            layer, gw.layers.Stack | nn.RNNBase
        ):  # a loop's state is saved for its backward pass
            state = tree_map(torch.clone, state)
        loss = y.mul_(2).relu_().sum() + sum(s.mul_(3).sum() for s in tree_leaves(state))
        results.append(torch.autograd.grad(loss, list(layer.parameters())))
    assert_trees_close(*results)


def test_single_step_calls_match_full_sequence():
    for name in "RNN", "GRU", "LSTM":
        torch_layer = getattr(nn, name)(INPUT_SIZE, HIDDEN_SIZE, 2, batch_first=True)
        gw_layer, state, outputs = gw.accelerate(copy.deepcopy(torch_layer)), None, []
        for x in X[:, 0]:
            y, state = gw_layer(x[None, None], state)
            outputs.append(y)
        actual, expected = (torch.cat(outputs, 1), state), torch_layer.double()(X[None, :, 0].double())
        grads = [
            torch.autograd.grad(r[0].sum(), list(m.parameters()))
            for r, m in ((actual, gw_layer), (expected, torch_layer))
        ]
        assert_trees_close((actual, grads[0]), (expected, grads[1]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_returns_float32_close_to_reference(layers, dtype):
    gw_layer, torch_layer = layers
    with torch.autocast("cpu", dtype), gw.backend("cpu"):
        assert {t.dtype for t in tree_leaves(gw_layer(X.to(dtype)))} == {torch.float32}
        actual = compute_outputs_and_gradients(gw_layer, X)
    # bfloat16 keeps 8 bits of each matmul operand; under float16 the kernels stay in float32.
    assert_close_by_norm(
        actual, compute_outputs_and_gradients(torch_layer, X), 2**-6 if dtype is torch.bfloat16 else 2e-5
    )


def test_eager_call_does_not_import_dynamo():
    run_python("""
        import sys, torch, gatework as gw
        for layer in gw.accelerate(torch.nn.LSTM(3, 4)), gw.Recurrent(torch.nn.GRUCell(3, 4)):
            for _ in range(3):
                layer(torch.randn(2, 1, 3))[0].sum().backward()
        assert "torch._dynamo" not in sys.modules
    """)


def test_cached_call_returns_float32_under_autocast():
    layer, x = gw.RNN(INPUT_SIZE, HIDDEN_SIZE), X[:1, :1]
    for _ in range(3):
        layer(x)
    with torch.autocast("cpu"):
        assert {layer(x)[0].dtype for _ in range(4)} == {torch.float32}
