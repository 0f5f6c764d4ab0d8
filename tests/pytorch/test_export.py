"""`torch.export` and `make_fx`."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import gatework as gw
from tests.pytorch.layer_fixtures import (
    HIDDEN_SIZE,
    INPUT_SIZE,
    LeakyCell,
    Model,
    SortingCell,
    assert_trees_close,
    make_layer_pair,
)
from tests.pytorch.processes import run_python

DYNAMIC = torch.export.Dim.DYNAMIC


def export_model(model, strict=False):
    example = {"x": torch.randn(6, 3, INPUT_SIZE), "lengths": torch.tensor([6, 1, 4])}
    axes = {"x": {0: DYNAMIC, 1: DYNAMIC}, "lengths": {0: DYNAMIC}}
    return torch.export.export(model, (), example, dynamic_shapes=axes, strict=strict)


def run_with_double_backward(model, x, **options):
    x = x.clone().requires_grad_()
    y, state = model(x=x, **options)
    (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    return y, state, dx, torch.autograd.grad(dx.square().sum(), x)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", ["lstm", "accelerated gru", "leaky", "lstm cell"])
def test_exported_program_runs_and_differentiates_at_other_shapes(kind, strict):
    model = Model(make_layer_pair(kind)[0])
    program = export_model(model, strict)
    assert [n.target for n in program.graph.nodes].count(
        torch.ops.gatework.scan.default
    ) == model.layer.num_layers
    x, lengths = torch.randn(9, 4, INPUT_SIZE), torch.tensor([3, 9, 0, 5])
    assert_trees_close(
        run_with_double_backward(program.module(), x, lengths=lengths),
        run_with_double_backward(model, x, lengths=lengths),
    )


@pytest.mark.filterwarnings("ignore:Cell")
def test_unsupported_cell_exports_as_loop():
    model = Model(gw.Recurrent(SortingCell, INPUT_SIZE, HIDDEN_SIZE, bidirectional=True))
    x, lengths = torch.randn(9, 4, INPUT_SIZE), torch.tensor([3, 9, 1, 5])
    with torch.no_grad():
        assert_trees_close(export_model(model).module()(x=x, lengths=lengths), model(x, lengths=lengths))


def test_saved_program_loads_in_another_process(tmp_path):
    model = Model(gw.Recurrent(LeakyCell(INPUT_SIZE, HIDDEN_SIZE)))
    call_options = {"x": torch.randn(9, 2, INPUT_SIZE), "lengths": torch.tensor([3, 9])}
    torch.export.save(export_model(model), tmp_path / "model.pt2")
    torch.save((call_options, model(**call_options)), tmp_path / "call.pt")
    run_python(f"""
        import torch, gatework.layers
        call_options, expected = torch.load({str(tmp_path / "call.pt")!r})
        module = torch.export.load({str(tmp_path / "model.pt2")!r}).module()
        torch.testing.assert_close(module(**call_options), expected)
    """)


def test_exported_program_validates_shapes_before_a_kernel_runs():
    program = torch.export.export(
        gw.Recurrent(nn.GRUCell(INPUT_SIZE, HIDDEN_SIZE)), (torch.randn(6, 3, INPUT_SIZE),)
    )
    inputs = [*program.state_dict.values(), torch.randn(6, 3, INPUT_SIZE - 1)]
    with pytest.raises(RuntimeError, match="expected weights, inputs and states"):
        program.graph_module(*inputs)


def test_make_fx_captures_layer():
    layer, x = make_layer_pair("gru")[0], torch.randn(6, 3, INPUT_SIZE)
    assert_trees_close(make_fx(layer)(torch.randn_like(x))(x), layer(x))
