"""What runs on CUDA tensors when no backend is selected."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gatework as gw

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.filterwarnings("error:(?s).*cannot be fused"),
]


class DropoutCell(nn.GRUCell):
    def forward(self, x, h):
        return super().forward(nn.functional.dropout(x, 0.5), h)


class DeviceCell(nn.GRUCell):
    """Names its device, as many cells do."""

    def forward(self, x, h):
        h = torch.ones(len(x), self.hidden_size, device=self.device) if h is None else h
        return super().forward(x, h) * torch.linspace(0, 1, self.hidden_size).to(self.device)


def compute_results(layer, x, **options):
    y = layer(x, **options)[0]
    return [y, *torch.autograd.grad(y.square().sum(), list(layer.parameters()))]


def assert_matches_reference(layer, x, **options):
    actual = compute_results(layer, x, **options)
    with gw.backend("reference"):
        expected = compute_results(copy.deepcopy(layer).double(), x.double(), **options)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_dtype=False)


def test_plain_layers_use_cudnn():
    x, expected_layer, layer = torch.randn(5, 3, 4).cuda(), nn.LSTM(4, 8).cuda(), gw.LSTM(4, 8).cuda()
    layer.load_state_dict(expected_layer.state_dict())
    for candidate in (layer, gw.accelerate(copy.deepcopy(expected_layer))):
        assert all(map(torch.equal, tree_leaves(candidate(x)), tree_leaves(expected_layer(x))))
        assert "cuDNN" in gw.explain(candidate, x)


@pytest.mark.parametrize(
    ("make_layer", "has_resets"),
    [
        (lambda: gw.LSTM(4, 8, peephole=True), False),
        (lambda: gw.GRU(4, 8, zoneout=0.2).eval(), False),
        (lambda: gw.accelerate(nn.GRU(4, 8, 2, bidirectional=True)), True),
        (lambda: gw.Recurrent(nn.LSTMCell(4, 8)), True),
    ],
)
def test_calls_that_cudnn_cannot_run_use_triton(make_layer, has_resets):
    layer, x = make_layer().cuda(), torch.randn(5, 3, 4).cuda()
    options = {"lengths": [5, 0, 3], "resets": torch.rand(5, 3).cuda() < 0.3} if has_resets else {}
    assert "triton backend" in gw.explain(layer, x, **options)
    for _ in range(2):
        assert_matches_reference(layer, x, **options)


def test_plain_layer_uses_triton_when_cudnn_is_disabled():
    layer, x = gw.GRU(4, 8).cuda(), torch.randn(5, 3, 4).cuda()
    with torch.backends.cudnn.flags(enabled=False):
        assert "triton backend" in gw.explain(layer, x)
    assert "cuDNN" in gw.explain(layer, x)


def test_cell_that_names_its_device_is_fused():
    cell = DeviceCell(4, 8).cuda()
    cell.device = torch.device("cuda")
    assert_matches_reference(gw.Recurrent(cell), torch.randn(5, 3, 4).cuda())


def test_cell_that_branches_on_the_device_gets_its_cuda_branch():
    class BranchingCell(nn.GRUCell):
        def forward(self, x, h):
            return super().forward(x, h) * (0.5 if x.is_cuda else 1.0)

    with pytest.warns(UserWarning, match="cuda"):
        assert_matches_reference(gw.Recurrent(BranchingCell(4, 8)).cuda(), torch.randn(5, 3, 4).cuda())


def test_float16_layer_warns_once_about_the_loop():
    layer, x = gw.LSTM(4, 8, peephole=True).cuda().half(), torch.randn(5, 3, 4).cuda().half()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer(x), layer(x)
    assert ["float16" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("name", ["triton", "reference"])
def test_checkpoint_recomputes_on_the_backend_of_its_forward_pass(name, use_reentrant):
    layer, x = gw.Recurrent(DropoutCell(4, 8)).cuda(), torch.randn(5, 3, 4).cuda().requires_grad_()
    gradients = []
    for is_checkpointed in (False, True):
        torch.manual_seed(1)
        layer.zero_grad()
        with gw.backend(name):
            y = (checkpoint(layer, x, use_reentrant=use_reentrant) if is_checkpointed else layer(x))[0]
        y.square().sum().backward()
        gradients.append([weight.grad for weight in layer.parameters()])
    torch.testing.assert_close(*gradients)


def test_stream_matches_one_call():
    layer, x = gw.LSTM(4, 8, 2, peephole=True).cuda(), torch.randn(8, 3, 4).cuda()
    stream = layer.stream()
    outputs = [stream(x[0])[None], stream(x[1])[None], stream(x[2:7]), stream(x[7])[None]]
    torch.testing.assert_close((torch.cat(outputs), stream.state), layer(x))


def test_compiled_plain_layer_is_not_unrolled():
    layer, x = gw.GRU(4, 8).cuda(), torch.randn(5, 3, 4).cuda()
    graphs = []
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with gw.backend("reference"):
        expected = layer(x)
    torch.testing.assert_close(compiled(x), expected)
    assert len(graphs[0].graph.nodes) < 20
