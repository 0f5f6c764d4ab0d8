import copy
import pickle

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import gatework as gw
from gatework.backends.cpu.encodings import select_encoding
from gatework.backends.cpu.target import get_host_target
from gatework.layers import CELLS
from tests.support import IS_FULL_RUN, full_run_only

pytestmark = pytest.mark.skipif(
    select_encoding(get_host_target(), torch.int8).name != "int8", reason="no int8 dot product instruction"
)


def assert_quantized(actual, expected):
    """The error is above float32's, and within 2% of the norm."""
    assert actual.dtype == torch.float32 and not actual.requires_grad
    assert 1e-3 < (actual - expected).norm() / expected.norm() < 0.02


@pytest.mark.parametrize("name", sorted({*CELLS} - {"layer-norm"}) if IS_FULL_RUN else ["lstm"])
def test_int8_inference_is_close_to_float64(name):
    layer, x = CELLS[name](45, 70, num_layers=2, bidirectional=True), torch.randn(20, 9, 45)
    packed = pack_padded_sequence(x, torch.randint(10, 21, (9,)), enforce_sorted=False)
    with gw.backend("reference"):
        expected = copy.deepcopy(layer).double()(packed.double())[0].data
    with gw.backend("cpu"), gw.int8_inference():
        assert_quantized(layer(packed)[0].data, expected)


@full_run_only
def test_int8_error_of_a_chaotic_cell_matches_that_of_weight_noise():
    # An untrained layer-norm LSTM amplifies any perturbation at every step.
    layer, x = gw.LSTM(45, 70, layer_norm=True), torch.randn(20, 9, 45)
    with gw.int8_inference():
        actual = layer(x)[0]
    expected = layer(x)[0]
    for weight in layer.weight_ih_l0.data, layer.weight_hh_l0.data:
        weight += 0.02 * weight.std() * torch.randn_like(weight)
    assert 0 < (actual - expected).norm() < (layer(x)[0] - expected).norm()


def test_int8_applies_only_inside_the_block_and_without_gradients():
    layer, x = gw.accelerate(torch.nn.LSTM(40, 48)), torch.randn(70, 2, 40)
    with torch.no_grad():
        expected = layer(x)[0]
        with gw.int8_inference():
            assert_quantized(layer(x)[0], expected)
            assert "int8 inputs" in gw.explain(layer, x)
            with gw.int8_inference(False):
                assert torch.equal(layer(x)[0], expected)
            with torch.enable_grad():
                torch.testing.assert_close(layer(x)[0], expected)
        assert torch.equal(layer(x)[0], expected)


def test_int8_scan_reads_the_current_weights():
    cell, xs, h = torch.nn.GRUCell(40, 48), torch.randn(70, 2, 40), torch.zeros(2, 48)

    def step(x, h):
        return (cell(x, h),) * 2

    for _ in range(2):
        with gw.int8_inference():
            actual = gw.scan(step, xs, h)[0]
        assert_quantized(actual, gw.scan(step, xs, h)[0])
        cell.weight_hh.data.neg_()


@pytest.mark.parametrize("dtype", [torch.int8, torch.qint8])
def test_int8_stream_gives_equal_results_for_any_chunking(dtype):
    layer, x = gw.LSTM(40, 48, num_layers=2), torch.randn(30, 3, 40)
    streams = [layer.stream(dtype=dtype), pickle.loads(pickle.dumps(layer.stream(dtype=dtype)))]
    steps = torch.stack([streams[0](step) for step in x])
    chunks = torch.cat([streams[1](chunk) for chunk in x.split([7, 1, 2, 20])])
    assert_quantized(steps, layer(x)[0])
    assert torch.equal(steps, chunks)
    streams[0].reset()
    assert torch.equal(torch.cat([streams[0](x[:5]), streams[0](x[5:6])]), steps[:6])
    resumed = layer.stream(dtype=dtype)
    resumed.state = streams[0].state
    assert torch.equal(resumed(x[6]), steps[6])


def test_float32_stream_ignores_int8_inference():
    layer, x = gw.LSTM(40, 48), torch.randn(80, 2, 40)
    stream, expected = layer.stream(), layer(x)[0]
    with gw.int8_inference():
        torch.testing.assert_close(torch.cat([stream(chunk) for chunk in x.chunk(2)]), expected)


def test_stream_rejects_other_dtypes():
    with pytest.raises(ValueError, match="torch.int8 or torch.qint8, got torch.uint8"):
        gw.GRU(3, 4).stream(dtype=torch.uint8)
