"""`torch.compile`."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn.utils.rnn import pack_sequence
from torch.utils._python_dispatch import TorchDispatchMode

import gatework as gw
from gatework.backends.cpu import allocator
from gatework.runtime import dispatch
from tests.pytorch.layer_fixtures import (
    HIDDEN_SIZE,
    INPUT_SIZE,
    CumsumCell,
    LeakyCell,
    Model,
    SortingCell,
    assert_trees_close,
    make_layer_pair,
    make_random_state,
)
from tests.support import assert_close_by_norm, compute_outputs_and_gradients

SCALE = 1.0


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def compile_and_record(model, **options):
    """Return a copy of `model` compiled with AOTAutograd, and a list that records each graph's operators."""
    graphs = []

    def record_graph(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op == "call_function"])
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    model = copy.deepcopy(model)
    model.compile(backend=aot_autograd(fw_compiler=record_graph), **{"fullgraph": True, **options})
    return model, graphs


def assert_matches_reference(compiled_model, model, x, state=None, **options):
    actual = compute_outputs_and_gradients(compiled_model, x, state, **options)
    with gw.backend("reference"):
        assert_close_by_norm(
            actual, compute_outputs_and_gradients(copy.deepcopy(model).double(), x, state, **options)
        )


@pytest.mark.parametrize("kind", ["lstm", "accelerated gru", "leaky", "lstm cell"])
def test_dynamic_compile_uses_one_graph_for_all_shapes(kind):
    layer, reference_layer = make_layer_pair(kind)
    model = Model(layer)
    reference_model = Model(reference_layer).double()
    reference_model.projection.load_state_dict(model.projection.state_dict())
    compiled_model, graphs = compile_and_record(model, dynamic=True)
    with torch._dynamo.config.patch(allow_rnn="accelerated" in kind):
        for step_count, batch_size in (6, 3), (11, 2), (40, 9):
            x = torch.randn(step_count, batch_size, INPUT_SIZE)
            assert_close_by_norm(
                compute_outputs_and_gradients(compiled_model, x),
                compute_outputs_and_gradients(reference_model, x),
            )
    forward, backward = graphs
    assert forward.count("gatework.scan_forward.default") == layer.num_layers
    assert backward.count("gatework.scan_backward.default") == layer.num_layers
    assert not any("sigmoid" in name or "tanh" in name for name in forward + backward)


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("cell", [CumsumCell, nn.LSTMCell, SortingCell])
@pytest.mark.filterwarnings("ignore:Cell")
def test_compile_supports_lengths_and_resets(cell, has_state):
    model = Model(gw.Recurrent(cell, INPUT_SIZE, HIDDEN_SIZE, bidirectional=True))
    x, resets = (
        torch.randn(4, 3, INPUT_SIZE),
        torch.tensor([[1, 0, 1], [0, 0, 1], [1, 0, 0], [0, 1, 1]]).bool(),
    )
    state = make_random_state(model, x) if has_state else None
    lengths = torch.tensor([4, 0, 2])
    assert_matches_reference(compile_and_record(model)[0], model, x, state, lengths=lengths, resets=resets)


def test_compile_captures_different_layers_in_one_graph():
    class MixedStack(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = gw.GRU(INPUT_SIZE, 4, batch_first=True), gw.MogrifierLSTM(4, 6, rounds=2)
            self.c, self.d = gw.Recurrent(nn.LSTMCell(6, 3)), gw.Recurrent(LeakyCell(3, 2))

        def forward(self, x, state):
            return self.d(self.c(self.b(self.a(x)[0])[0])[0])

    model = MixedStack()
    compiled_model, graphs = compile_and_record(model)
    assert_matches_reference(compiled_model, model, torch.randn(6, 3, INPUT_SIZE))
    assert graphs[0].count("gatework.scan_forward.default") == 4


def test_compile_recompiles_after_attribute_or_global_change(monkeypatch):
    class ScaledCell(LeakyCell):
        def forward(self, x, h):
            return SCALE * super().forward(x, h)

    model, x = Model(gw.Recurrent(ScaledCell(INPUT_SIZE, HIDDEN_SIZE))), torch.randn(6, 3, INPUT_SIZE)
    compiled_model, _ = compile_and_record(model)
    with torch.no_grad():
        for rate, scale in (0.75, 1.0), (0.5, 1.0), (0.25, 1.0), (0.25, 0.5):
            model.layer.cell.rate = compiled_model.layer.cell.rate = rate
            monkeypatch.setitem(globals(), "SCALE", scale)
            assert_trees_close(compiled_model(x), model(x))


@pytest.mark.filterwarnings("ignore:.*the compiled code changes a value")
def test_compile_sees_attribute_assigned_inside_graph():
    class AnnealingModel(Model):
        def forward(self, x):
            self.layer.cell.rate = 0.1
            return super().forward(x)

    model, x = AnnealingModel(gw.Recurrent(LeakyCell(INPUT_SIZE, HIDDEN_SIZE))), torch.randn(3, 2, INPUT_SIZE)
    assert_trees_close(compile_and_record(model)[0](x), model(x))


def test_model_instances_share_compiled_graph_with_separate_weights():
    graphs, x = [], torch.randn(6, 3, INPUT_SIZE)
    run = torch.compile(lambda model: model(x), backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    for _ in range(3):
        model = Model(gw.Recurrent(LeakyCell(INPUT_SIZE, HIDDEN_SIZE)))
        assert_trees_close(run(model), model(x))
    assert len(graphs) == 1


def test_layer_runs_eagerly_after_graph_break():
    class PackingModel(Model):
        def forward(self, x, state):
            y, state = self.layer(pack_sequence([x[:, 0], x[:2, 1]]))
            return y.data, state

    for model in Model(make_layer_pair("accelerated lstm")[0]), PackingModel(make_layer_pair("gru")[0]):
        assert_matches_reference(
            compile_and_record(model, fullgraph=False)[0], model, torch.randn(6, 3, INPUT_SIZE)
        )


def test_compiled_dropout_resamples_masks_and_reuses_them_in_backward():
    model = Model(
        gw.LSTM(
            INPUT_SIZE, HIDDEN_SIZE, 2, dropout=0.2, recurrent_dropout=0.2, weight_dropout=0.2, zoneout=0.2
        )
    )
    compiled_model, x, results = compile_and_record(model)[0], torch.randn(6, 3, INPUT_SIZE), []
    for layer in compiled_model, model:
        torch.manual_seed(3)
        results.append(compute_outputs_and_gradients(layer, x))
    assert_close_by_norm(*results)
    assert not torch.equal(compiled_model(x)[0], compiled_model(x)[0])


@pytest.mark.parametrize("lengths", [None, torch.tensor([4, 0, 2]), torch.tensor([0, 0, 0])])
def test_scan_operators_pass_opcheck(lengths):
    calls = []

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "gatework":
                calls.append((func, args))
            return func(*args, **(kwargs or {}))

    model, x = Model(gw.GRU(INPUT_SIZE, HIDDEN_SIZE, bidirectional=True)), torch.randn(4, 3, INPUT_SIZE)
    compiled_model, state = compile_and_record(model)[0], make_random_state(model, x)
    y = compiled_model(x, state, lengths)[0]
    with OperatorRecorder():
        y.sum().backward()
    ((backward, args),) = calls
    graph, reverse, tensors, lengths, bfloat16, needs_grad = args[:6]
    tensors = [t.detach().requires_grad_(requires_grad) for t, requires_grad in zip(tensors, needs_grad)]
    torch.library.opcheck(
        torch.ops.gatework.scan_forward, (graph, reverse, tensors, lengths, bfloat16, needs_grad)
    )
    torch.library.opcheck(backward, torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, args))


@pytest.mark.filterwarnings("ignore:.*cannot be fused.*float64")
def test_compile_moves_trace_constants_to_input_device(monkeypatch):
    """Tracing runs on the CPU. The meta device takes the path of a GPU without needing one."""
    monkeypatch.setattr(dispatch, "_get_device_reason", lambda name, device: None)
    model = Model(gw.Recurrent(CumsumCell(INPUT_SIZE, HIDDEN_SIZE))).to("meta")
    compiled, graphs = compile_and_record(model, fullgraph=True)
    output = compiled(torch.randn(2, 3, INPUT_SIZE, device="meta"), lengths=torch.tensor([2, 1, 2]))[0]
    assert output.is_meta and output.shape == (2, 3, HIDDEN_SIZE)
    assert "scan_forward" in str(graphs)


def test_compile_unrolls_cell_when_kernels_are_unavailable():
    x, lengths = torch.randn(3, 3, INPUT_SIZE, dtype=torch.float64), torch.tensor([1, 0, 3])
    for layer in (
        gw.LSTM(INPUT_SIZE, HIDDEN_SIZE, peephole=True),
        gw.Recurrent(LeakyCell(INPUT_SIZE, HIDDEN_SIZE)),
    ):
        model = Model(layer).double()
        assert_trees_close(compile_and_record(model)[0](x, lengths=lengths), model(x, lengths=lengths), 1e-12)


def test_compiled_backward_reuses_and_releases_saved_buffer(monkeypatch):
    compiled_model, x = (
        compile_and_record(Model(gw.GRU(INPUT_SIZE, HIDDEN_SIZE)))[0],
        torch.randn(6, 3, INPUT_SIZE),
    )
    compiled_model(x)[0].sum().backward()
    saved, allocate = [], allocator.allocate_tensor

    def record_allocation(size):
        saved.append(weakref.ref(tensor := allocate(size)))
        return tensor

    monkeypatch.setattr(allocator, "allocate_tensor", record_allocation)
    loss = compiled_model(x)[0].sum()
    assert saved[0]() is not None
    loss.backward()
    assert len(saved) == 1 and saved[0]() is None
