"""A step that would compile or run slowly is rejected during lowering, and runs on the reference loop."""

import pytest
import torch

import gatework as gw
from gatework.compiler.frontend.tracer import UnsupportedCellError
from tests.compiler.lowering_helpers import lower_function
from tests.compiler.shaped_cells import INPUT_SIZE, MLSTM, DeltaNet, Mamba, Pairwise
from tests.layers.reference_loop import FunctionCell, assert_fused_matches_loop


@pytest.mark.parametrize(
    ("cell_type", "sizes"), [(MLSTM, (4, 32)), (DeltaNet, (4, 16)), (Mamba, (512, 16)), (Pairwise, (32, 6))]
)
def test_large_shaped_cell_fuses(cell_type, sizes):
    assert_fused_matches_loop(gw.Recurrent(cell_type(*sizes)), torch.randn(3, 2, INPUT_SIZE))


def test_large_convolution_falls_back_with_warning():
    convolution, xs = torch.nn.Conv2d(64, 64, 3, padding=1), torch.randn(2, 1, 64, 12, 12)
    with pytest.warns(UserWarning, match="multiply-adds per batch row in one convolution"):
        _, final = gw.scan(lambda x, h: (h, convolution(x + h)), xs, torch.zeros_like(xs[0]))
    torch.testing.assert_close(final, convolution(xs[1] + convolution(xs[0])))


def multiply_matrices(x):
    return (x.view(-1, 32, 32) @ x.view(-1, 32, 32)).flatten(1)


def test_large_row_matmul_falls_back_with_warning():
    x = torch.randn(1, 2, 32 * 32)
    with pytest.warns(Warning, match=r"sizes \(32, 32, 32\), which torch does faster"):
        actual = gw.Recurrent(FunctionCell(multiply_matrices))(x)[0]
    torch.testing.assert_close(actual[0], multiply_matrices(x[0]))


def test_row_matmul_is_rejected_before_its_terms_are_allocated():
    with pytest.raises(UnsupportedCellError, match=f"needs {1024 * 16 * 1024} features"):
        lower_function(lambda x: (x.view(-1, 1024, 16) @ x.view(-1, 16, 1024)).flatten(1), 1024 * 16)


def test_many_embedding_lookups_are_rejected():
    with pytest.raises(UnsupportedCellError, match="needs 17 lookups"):
        lower_function(lambda x: torch.ones(2, 3)[x.view(-1, 17, 2).argmax(2)].flatten(1), 34)


def test_long_step_is_rejected():
    def apply_activations(x):
        for _ in range(500):
            x = torch.nn.functional.gelu(x)
        return x

    with pytest.raises(UnsupportedCellError, match="graph nodes"):
        lower_function(apply_activations, 4)
