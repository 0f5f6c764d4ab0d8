"""`gw.scan` under `torch.compile` and `torch.export`."""

import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.export import Dim

import gatework as gw
from tests.layers.scan_cases import Decoder, LSTMLoop, MatrixMemory, ScanModel, assert_matches_loop

GLOBAL_CELL = nn.GRUCell(3, 5)


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def compile_and_record(function, **options):
    """Return the compiled function, and a list that receives its graphs."""
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    return torch.compile(function, backend=record_graph, fullgraph=True, **options), graphs


class SortingLoop(ScanModel):
    """No kernel can sort."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, xs, state, **options):
        def step(x, h):
            h = self.linear(x + h).tanh().sort(1).values
            return {"y": 2 * h}, h

        return self.scan(step, xs, state, **options)


@pytest.mark.parametrize("model_class", [MatrixMemory, Decoder])
def test_dynamic_compile_fuses_all_shapes_in_one_graph(model_class):
    model = model_class()
    compiled, graphs = compile_and_record(model, dynamic=True)
    for step_count, batch_size in (9, 6), (11, 2):
        options = {
            "lengths": torch.randint(1, step_count + 1, (batch_size,)),
            "resets": torch.rand(step_count, batch_size).round(),
            "reverse": True,
        }
        arguments = model.create_arguments(step_count, batch_size)
        with gw.backend("cpu"):
            assert_matches_loop(model, arguments, functools.partial(compiled, **options), **options)
    assert len(graphs) == 1


def test_compile_finds_weights_in_globals_and_in_closure_from_outside_graph():
    def create_step(linear, gains):
        return lambda x, h: ((h := GLOBAL_CELL(linear(x), h)) * gains["output"][0], h)

    run, graphs = compile_and_record(lambda step, xs: gw.scan(step, xs, None))
    xs = torch.randn(6, 4, 2)
    for _ in range(2):
        step = create_step(nn.Linear(2, 3), {"output": [torch.randn(5)]})
        with gw.backend("cpu"):
            actual = run(step, xs)
        with gw.backend("reference"):
            torch.testing.assert_close(actual, gw.scan(step, xs, None))
    assert len(graphs) == 1


def test_compile_recompiles_after_change_of_closed_over_attribute_and_releases_model():
    model = LSTMLoop()
    run, graphs = compile_and_record(lambda model, *arguments: model(*arguments))
    for model.scale in 0.5, 2.0:
        assert_matches_loop(model, model.create_arguments(), functools.partial(run, model))
    assert len(graphs) == 2
    reference = weakref.ref(model.cell)
    del model
    gc.collect()
    assert reference() is None


def test_compiled_scan_raises_for_inexact_integer():
    run, _ = compile_and_record(lambda xs: gw.scan(lambda x, total: (x, total + x), xs, xs[0]))
    assert run(torch.full((3, 2), 5))[1].tolist() == [20, 20]
    with pytest.raises(RuntimeError, match=r"2\*\*20"):
        run(torch.full((3, 2), 2**24 + 1))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_step_count_dynamic(strict):
    model = Decoder()
    shapes = {0: Dim("steps")}, (None, None), (None, None)
    program = torch.export.export(model, model.create_arguments(), dynamic_shapes=shapes, strict=strict)
    assert "gatework.scan" in str(program.graph)
    assert_matches_loop(model, model.create_arguments(9), program.module())


@pytest.mark.filterwarnings("ignore:Cell")
def test_unsupported_step_is_captured_as_loop():
    model, arguments = SortingLoop(), (torch.randn(3, 4, 3), torch.randn(4, 3))
    assert_matches_loop(model, arguments, compile_and_record(model)[0])
    with torch.no_grad():
        torch.testing.assert_close(
            torch.export.export(model, arguments).module()(*arguments), model(*arguments)
        )
