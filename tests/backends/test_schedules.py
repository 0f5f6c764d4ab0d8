"""Every CPU schedule gives the float64 result, not only the one that the cost model selects here."""

import copy
import random

import pytest
import torch

import gatework as gw
from gatework.backends.batch_layout import make_padded_layout
from gatework.backends.cpu.cost_model import ProblemSize, WeightReuse, select_schedules
from gatework.backends.cpu.encodings import Encoding
from gatework.backends.cpu.target import get_host_target
from gatework.compiler.passes.autodiff import GradientMask
from gatework.compiler.passes.scheduler import schedule_inference, schedule_training
from gatework.layers import CELLS
from tests.support import IS_FULL_RUN, assert_close_by_norm, compute_outputs_and_gradients, trace_layer


@pytest.mark.parametrize("seed", range(40 if IS_FULL_RUN else 20))
def test_any_schedule_matches_float64(seed, force_schedule):
    rng = random.Random(seed)
    steps, batch = rng.randint(1, 7), rng.choice([1, 2, 5, 13, 200 if seed % 8 == 0 else 7])
    sizes = rng.choice([3, 16, 37, 530]), rng.choice([5, 32, 70, 135])
    name = list(CELLS)[seed % len(CELLS)]
    options = {"proj_size": sizes[1] // 2} if name == "peephole" else {}
    layer = CELLS[name](*sizes, bidirectional=rng.random() < 0.5, **options)
    x = torch.randn(steps, batch, sizes[0])
    state = layer(x)[1] if rng.random() < 0.5 else None
    call_options = {}
    if rng.random() < 0.6:
        call_options["lengths"] = torch.randint(0, steps + 1, (batch,)).index_fill(0, torch.tensor(0), steps)
    if rng.random() < 0.4:
        call_options["resets"] = torch.rand(steps, batch) < 0.3
    expected = compute_outputs_and_gradients(copy.deepcopy(layer).double(), x, state, **call_options)

    # These select unpacked weights, packing per panel and packing per call.
    reuse = rng.choice([WeightReuse(1, 1), WeightReuse(1, 128), WeightReuse(256, 256)])
    force_schedule(rng.randint(1, 3), rng.randint(1, 3), rng.choice([1, 8, 600]), reuse)
    with gw.backend("cpu"):
        actual = compute_outputs_and_gradients(layer, x, state, **call_options)
        repeated = compute_outputs_and_gradients(layer, x, state, **call_options)
        with torch.no_grad():
            inferred = layer(x, state, **call_options)[0]
    assert_close_by_norm(actual, expected)
    assert_close_by_norm({"output": inferred}, {"output": expected["output"]})
    assert all(torch.equal(actual[name], repeated[name]) for name in actual)


@pytest.mark.parametrize("team_size", [1, 2])
def test_zero_initial_state_propagates_non_finite_weights(team_size, force_schedule):
    layer, x = gw.GRU(3, 37, bidirectional=True), torch.randn(2, 5, 3)
    with torch.no_grad():
        layer.weight_hh_l0[36, 0] = layer.weight_hh_l0_reverse[2, 1] = torch.inf
        lengths = torch.tensor([1, 2, 1, 1, 1])
        with gw.backend("reference"):
            expected = layer(x, lengths=lengths)
        force_schedule(1, team_size, 8, WeightReuse(256, 256))
        with gw.backend("cpu"):
            actual = layer(x, lengths=lengths)
    assert expected[0][0, 0].isnan().sum() == 2
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_only_matmuls_that_reach_nothing_but_states_can_be_skipped():
    def get_skipped_operands(layer):
        graph = trace_layer(layer, 4)[0].graph
        plan = schedule_training(graph, GradientMask((True,), (True,) * len(graph.operands)))[1]
        return [graph.operands[task.operand] for task in plan.state_only_matmuls]

    assert get_skipped_operands(gw.LSTM(4, 6, proj_size=5)) == [(24, 5)]  # not the projection
    assert get_skipped_operands(gw.GRU(4, 6, reset_after=False)) == [(12, 6)]  # the candidate's feeds `r`


@pytest.mark.parametrize("hidden_size", [1, 2, 3, 4, 7, 8, 9, 17, 25])
def test_overlapping_vectors_count_each_column_once(hidden_size):
    class NormalizingCell(torch.nn.Module):
        def forward(self, x, h):
            h = x.exp() if h is None else x.exp() + h
            return h / h.sum(1, keepdim=True)

    layer, x = gw.Recurrent(NormalizingCell()), torch.randn(3, 2, hidden_size)
    with gw.backend("reference"):
        expected = layer(x.double())[0]
    with gw.backend("cpu"):
        torch.testing.assert_close(layer(x)[0], expected.float())


def make_lstm_plans(hidden_size):
    layer = gw.LSTM(hidden_size, hidden_size)
    graph = trace_layer(layer, hidden_size)[0].graph
    return (schedule_inference(graph),), schedule_training(graph, GradientMask((True,), (True,) * 4))


def select_thread_layouts(hidden_size, step_count, batch_size):
    """Return the group counts and team sizes of all passes, on 16 threads."""
    size = ProblemSize(1, step_count, batch_size, step_count * batch_size, Encoding(get_host_target()))
    return {s[:2] for plans in make_lstm_plans(hidden_size) for s in select_schedules(plans, size, 16)}


def test_cost_model_uses_sixteen_threads_only_for_large_calls():
    assert select_thread_layouts(64, 100, 256) == {(16, 1)}  # small weights and many rows: no barriers
    assert select_thread_layouts(1024, 100, 1) == {(1, 16)}  # one row: only columns can be partitioned
    # Too few tokens per group to repay 16 copies of the weights.
    assert all(group_count <= 8 for group_count, _ in select_thread_layouts(128, 20, 32))
    assert select_thread_layouts(8, 4, 2) == {(1, 1)}  # too little work to wake the pool


@pytest.mark.parametrize("seed", range(20))
def test_each_row_group_has_tokens(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 2, 50]) for _ in range(rng.randint(1, 9))] + [1]
    group_offsets = make_padded_layout(50, len(lengths), lengths).partition_rows(rng.randint(1, 12))
    sorted_lengths = sorted(lengths, reverse=True)
    assert (group_offsets[0], group_offsets[-1]) == (0, len(lengths))
    assert all(sum(sorted_lengths[a:b]) for a, b in zip(group_offsets, group_offsets[1:]))
