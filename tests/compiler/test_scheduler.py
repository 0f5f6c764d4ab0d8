"""Plans read only values that they have written, and hoist all they can out of the step loop."""

import random
from collections import Counter

import pytest

import gatework as gw
from examples.slstm import SLSTM
from gatework.compiler.ir.loop_ir import WRITE_OPS, Matmul, PointwiseLoop, get_slices
from gatework.compiler.passes.autodiff import GradientMask
from gatework.compiler.passes.scheduler import schedule_inference, schedule_training
from gatework.layers import CELLS
from tests.compiler.random_cells import RandomCell, get_seeds
from tests.compiler.shaped_cells import INPUT_SIZE, MLSTM, DeltaNet, Mamba, Pairwise
from tests.layers import user_cells
from tests.layers.reference_loop import FunctionCell
from tests.support import IS_FULL_RUN, trace_layer

# (matmuls, pointwise loops) in a forward step and in a backward step
EXPECTED_TASK_COUNTS = {
    "rnn": [(1, 1), (1, 1)],
    "gru": [(1, 1), (1, 2)],
    "gru-reset-before": [(2, 2), (2, 3)],
    "lstm": [(1, 1), (1, 1)],
    "peephole": [(1, 1), (1, 1)],
    "coupled": [(1, 1), (1, 1)],
    "layer-norm": [(1, 5), (1, 5)],
    "lstm1997": [(1, 1), (1, 1)],
    "multiplicative": [(2, 2), (2, 2)],
    "mogrifier": [(7, 6), (7, 7)],
}


def trace_program(layer, resets=False, input_size=user_cells.I):
    return trace_layer(layer, input_size, resets)[0]


def make_training_plans(layer, resets=False, input_size=user_cells.I):
    graph = trace_program(layer, resets, input_size).graph
    inputs = (True, *[False] * (len(graph.inputs) - 1))
    return schedule_training(graph, GradientMask(inputs, (True,) * len(graph.operands)))


def count_loop_tasks(plan):
    return tuple(sum(isinstance(task, kind) for task in plan.loop) for kind in (Matmul, PointwiseLoop))


@pytest.mark.parametrize("name", EXPECTED_TASK_COUNTS)
def test_builtin_cell_has_expected_tasks_per_step(name):
    layer = CELLS[name](user_cells.I, 32)
    assert [count_loop_tasks(plan) for plan in make_training_plans(layer)] == EXPECTED_TASK_COUNTS[name]
    assert count_loop_tasks(make_training_plans(layer, resets=True)[0])[0] == EXPECTED_TASK_COUNTS[name][0][0]


@pytest.mark.parametrize("name", ["nn.LSTMCell", "gates by view", "weight norm", "LearnedInitialState"])
def test_equivalent_lstm_cells_have_equal_task_counts(name):
    layer = gw.Recurrent(user_cells.USER_CELLS[name]())
    assert [count_loop_tasks(plan) for plan in make_training_plans(layer)] == EXPECTED_TASK_COUNTS["lstm"]
    assert not trace_program(layer, resets=True).has_start_mask


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_only_cells_with_distinct_first_step_need_restart():
    restarting = {
        name
        for name, make_cell in user_cells.USER_CELLS.items()
        if trace_program(gw.Recurrent(make_cell())).has_start_mask
    }
    assert restarting == {"FirstStepDiffers", "InputDependentInitialState", "BroadcastInitialState"}


def test_heads_share_pointwise_code():
    def count_exp_instructions(head_count):
        layer = gw.Recurrent(SLSTM(user_cells.I, 16 * head_count, head_count))
        loop_bodies = {
            task.code
            for plan in make_training_plans(layer)
            for task in plan.loop
            if isinstance(task, PointwiseLoop)
        }
        return sum(instruction.op == "exp" for body in loop_bodies for instruction in body)

    assert count_exp_instructions(16) == count_exp_instructions(1) > 0


@pytest.mark.parametrize(
    ("cell_type", "sizes", "other_sizes"),
    [
        (MLSTM, (3, 20), (8, 48)),
        (DeltaNet, (3, 20), (8, 48)),
        (Mamba, (40, 12), (256, 16)),
        (Pairwise, (12, 2), (50, 2)),
    ],
)
def test_pointwise_code_does_not_depend_on_dimensions(cell_type, sizes, other_sizes):
    def get_task_code(cell):
        plans = make_training_plans(gw.Recurrent(cell), input_size=INPUT_SIZE)
        return [Counter(t.code for t in plan.tasks if isinstance(t, PointwiseLoop)) for plan in plans]

    assert get_task_code(cell_type(*sizes)) == get_task_code(cell_type(*other_sizes))


@pytest.mark.parametrize("function", [lambda a: a.prod(1, True), lambda a: a.cumprod(1)])
def test_product_code_grows_logarithmically(function):
    def count_instructions(size):
        plans = make_training_plans(gw.Recurrent(FunctionCell(function)), input_size=size)
        return sum(len(t.code) for plan in plans for t in plan.tasks if isinstance(t, PointwiseLoop))

    assert count_instructions(15**2) < 3 * count_instructions(15)


def get_columns(slices):
    return {(p.buffer, column) for p in slices for column in range(p.start, p.start + p.width)}


def assert_reads_follow_writes(plan, written):
    """`written` holds the columns that an earlier pass saved, and gains those that `plan` writes."""
    for phase in plan.prologue, plan.loop, plan.epilogue, plan.weight_gradients:
        preexisting_kinds = {"input", "vector", "doutput", "history", *["state"] * (phase is plan.loop)}
        written -= {item for item in written if item[0].kind == "next"}
        for task in phase:
            targets = [task.target] if isinstance(task, Matmul) else []
            if isinstance(task, PointwiseLoop):
                targets = [
                    task.slices[instruction.attr] for instruction in task.code if instruction.op in WRITE_OPS
                ]
            assert (
                get_columns(
                    p for p in get_slices(task) if p not in targets and p.buffer.kind not in preexisting_kinds
                )
                <= written
            )
            assert not get_columns(targets) & written
            written |= get_columns(targets)
        if phase is plan.loop:
            assert sum(buffer.kind == "next" for buffer, _ in written) == sum(plan.state_widths)


@pytest.mark.parametrize("seed", get_seeds(250, 400 if IS_FULL_RUN else 300))
def test_random_cell_plans_write_each_value_once_before_reading(seed):
    cell, rng = RandomCell(seed), random.Random(-seed)
    graph = trace_program(gw.Recurrent(cell), rng.random() < 0.3, cell.input_size).graph
    assert_reads_follow_writes(schedule_inference(graph), set())
    for probability in 1, 0.5:
        gradient_mask = GradientMask(
            *(tuple(rng.random() < probability for _ in part) for part in (graph.inputs, graph.operands))
        )
        forward, backward = schedule_training(graph, gradient_mask)
        assert_reads_follow_writes(forward, written := set())
        assert_reads_follow_writes(backward, {item for item in written if item[0].kind == "saved"})
