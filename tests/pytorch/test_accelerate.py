"""`accelerate` and `restore`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.rnn import pack_sequence

import gatework as gw
from tests.pytorch.layer_fixtures import HIDDEN_SIZE, INPUT_SIZE, Model, assert_trees_close
from tests.support import assert_close_by_norm, compute_outputs_and_gradients

X = torch.randn(6, 3, INPUT_SIZE, generator=torch.Generator().manual_seed(0))


class DoublingLSTM(nn.LSTM):
    """A subclass whose attribute names collide with those of Gatework's layers."""

    def __init__(self):
        super().__init__(INPUT_SIZE, HIDDEN_SIZE)
        self.weight_dropout, self.zoneout, self._state = 0.5, 0.5, None

    def forward(self, x, state=None):
        y, self._state = super().forward(x, state)
        return self._run(y), self._state

    def _run(self, y):
        return 2 * y


def is_fused(model):
    return "fused kernels" in gw.explain(model, X)


def test_accelerate_preserves_parameters_hooks_tied_weights_and_optimizer():
    def make_model():
        torch.manual_seed(1)
        model, calls = Model(nn.GRU(INPUT_SIZE, HIDDEN_SIZE, 2)), []
        model.layer.weight_hh_l1 = model.layer.weight_hh_l0
        model.layer.register_forward_hook(lambda *_: calls.append("forward"))
        model.layer.weight_ih_l0.register_hook(lambda _: calls.append("gradient"))
        return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), calls

    accelerated, baseline = make_model(), make_model()
    model, original_parameters = accelerated[0], dict(accelerated[0].named_parameters())
    assert gw.accelerate(gw.accelerate(model)) is model
    assert all(original_parameters[name] is p for name, p in model.named_parameters())
    assert isinstance(model.layer, nn.GRU) and repr(model) == repr(baseline[0])
    for module, optimizer, _ in accelerated, baseline:
        for _ in range(4):
            optimizer.zero_grad()
            module(X)[0].square().sum().backward()
            optimizer.step()
    assert_close_by_norm(model.state_dict(), baseline[0].state_dict())
    assert accelerated[2] == baseline[2] == ["forward", "gradient"] * 4
    assert is_fused(model)


def test_accelerate_preserves_subclass_methods_and_attributes():
    layer = DoublingLSTM()
    expected = compute_outputs_and_gradients(copy.deepcopy(layer).double(), X)
    unpickled = pickle.loads(pickle.dumps(gw.accelerate(layer)))
    for module in layer, unpickled:
        assert isinstance(module, DoublingLSTM) and is_fused(module)
        assert_close_by_norm(compute_outputs_and_gradients(module, X), expected)
    assert type(gw.restore(unpickled)) is DoublingLSTM


def test_accelerate_skips_subclass_overriding_permute_hidden():
    class Unpermuted(nn.GRU):
        def permute_hidden(self, hx, permutation):
            return hx

    assert type(gw.accelerate(Unpermuted(INPUT_SIZE, HIDDEN_SIZE))) is Unpermuted


@pytest.mark.parametrize("first", ["accelerate", "parametrize"])
def test_accelerate_commutes_with_parametrization(first):
    layer = nn.LSTM(INPUT_SIZE, HIDDEN_SIZE)
    torch_layer = parametrizations.weight_norm(copy.deepcopy(layer).double(), "weight_hh_l0")
    parametrizations.weight_norm(gw.accelerate(layer) if first == "accelerate" else layer, "weight_hh_l0")
    gw.accelerate(layer)
    assert_close_by_norm(
        compute_outputs_and_gradients(layer, X), compute_outputs_and_gradients(torch_layer, X)
    )
    assert is_fused(layer)

    restored = gw.restore(
        parametrizations.weight_norm(gw.accelerate(nn.GRU(INPUT_SIZE, HIDDEN_SIZE)), "weight_hh_l0")
    )
    assert not is_fused(restored)
    assert type(parametrize.remove_parametrizations(restored, "weight_hh_l0")) is nn.GRU
    assert is_fused(parametrize.remove_parametrizations(layer, "weight_hh_l0"))


def test_accelerated_layer_reads_modified_flat_weights():
    layers = [nn.GRU(INPUT_SIZE, HIDDEN_SIZE)]
    layers.append(gw.accelerate(copy.deepcopy(layers[0])))
    for layer in layers:
        layer._flat_weights[1] = layer.weight_hh_l0 * 0.5
    assert_trees_close(layers[1](X), layers[0](X))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make_model", [lambda *sizes: gw.accelerate(nn.LSTM(*sizes)), gw.LSTM])
def test_quantize_dynamic_warns_until_layer_is_restored(make_model):
    model = nn.Sequential(make_model(INPUT_SIZE, HIDDEN_SIZE))
    expected = model(X)
    with pytest.warns(UserWarning, match="gatework.restore"):
        torch.ao.quantization.quantize_dynamic(model)
    assert type(gw.restore(model)[0]) is nn.LSTM
    assert b"gatework" not in pickle.dumps(model)
    assert_trees_close(model(X), expected)
    quantized = torch.ao.quantization.quantize_dynamic(model)
    assert isinstance(quantized[0], torch.ao.nn.quantized.dynamic.LSTM)


def test_restore_skips_layer_without_torch_equivalent():
    for layer in (
        gw.LSTM(INPUT_SIZE, HIDDEN_SIZE, peephole=True),
        gw.LSTM(INPUT_SIZE, HIDDEN_SIZE, zoneout=0.1),
    ):
        assert type(gw.restore(layer)) is gw.LSTM


def test_accelerated_layer_supports_stream():
    layer = gw.accelerate(nn.RNN(INPUT_SIZE, HIDDEN_SIZE, 2, nonlinearity="relu"))
    stream = layer.stream()
    assert_trees_close(torch.stack([stream(x) for x in X]), layer(X)[0])


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_standard_cells_fall_back_to_aten_operator(name):
    torch_layer = getattr(nn, name)(INPUT_SIZE, HIDDEN_SIZE, 2, bidirectional=True, batch_first=True).double()
    gw_layer, x = gw.accelerate(copy.deepcopy(torch_layer)), X.double()
    assert "torch's own operator" in gw.explain(gw_layer, x)
    for layer_input in x, x[0], pack_sequence([x[0, :2], x[1]], enforce_sorted=False):
        assert_close_by_norm(
            compute_outputs_and_gradients(gw_layer, layer_input),
            compute_outputs_and_gradients(torch_layer, layer_input),
            0,
        )

    state, lengths = torch.utils._pytree.tree_map(torch.randn_like, gw_layer(x)[1]), [2, 0, 1, 2, 0, 1]
    actual = compute_outputs_and_gradients(gw_layer, x, state, lengths=lengths)
    with gw.backend("reference"):
        assert "reference" in gw.explain(gw_layer, x)
        assert_close_by_norm(
            actual, compute_outputs_and_gradients(gw_layer, x, state, lengths=lengths), 1e-12
        )
    with gw.backend("cpu"), pytest.raises(RuntimeError, match="float64"):
        gw_layer(x)
    assert "torch's own operator" in gw.explain(gw_layer.to("meta"), x.to("meta"))


def test_accelerated_layer_fuses_and_preserves_tensor_subclass():
    class TensorSubclass(torch.Tensor):
        pass

    torch_layer = nn.LSTM(INPUT_SIZE, HIDDEN_SIZE)
    gw_layer, x = gw.accelerate(copy.deepcopy(torch_layer)), X.as_subclass(TensorSubclass)
    with gw.backend("cpu"):
        y, state = gw_layer(x, gw_layer(x)[1])
        assert_close_by_norm(
            compute_outputs_and_gradients(gw_layer, x), compute_outputs_and_gradients(torch_layer, x)
        )
    assert {type(t) for t in (y, *state)} == {type(torch_layer(x)[0])} == {TensorSubclass}


def test_symbolic_trace_treats_accelerated_layer_as_leaf():
    model = gw.accelerate(nn.Sequential(nn.GRU(INPUT_SIZE, HIDDEN_SIZE)))
    traced = torch.fx.symbolic_trace(model)
    assert is_fused(traced)
    assert_trees_close(traced(X), model(X))
