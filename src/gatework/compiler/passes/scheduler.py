"""Schedule a graph as plans: assign its nodes to phases, and fuse the pointwise work between matmuls."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gatework.compiler.ir.graph import (
    LEAVES,
    MATMULS,
    REDUCTIONS,
    SCATTERS,
    Graph,
    Node,
    find_dependents,
    topological_sort,
)
from gatework.compiler.ir.index_map import IndexMap, can_share_loop
from gatework.compiler.ir.loop_ir import (
    Buffer,
    BufferSlice,
    Instruction,
    Matmul,
    Plan,
    PointwiseLoop,
    Task,
    WeightGradient,
)
from gatework.compiler.ir.ops import OPS
from gatework.compiler.passes.autodiff import GradientMask, Gradients, GradientTerm, differentiate_graph
from gatework.compiler.passes.liveness import detach_results
from gatework.compiler.passes.rematerialization import find_expanded_nodes, select_saved_nodes
from gatework.compiler.passes.slice_elimination import eliminate_slices, find_loop_boundaries, get_segments

PROLOGUE, LOOP, EPILOGUE = range(3)


class SchedulePoint(NamedTuple):
    """A stage starts with its matmuls (substage -1); each reduction then starts a new substage."""

    phase: int
    stage: int = 0
    substage: int = 0


@functools.lru_cache(maxsize=256)
def schedule_inference(graph: Graph, context_states: frozenset[int] = frozenset()) -> Plan:
    parts = eliminate_slices(graph.outputs + graph.next_states)
    outputs = {i: parts[n] for i, n in enumerate(graph.outputs)}
    return _Scheduler(False, outputs, [parts[n] for n in graph.next_states], [], {}).build_plan(
        context_states
    )


@functools.lru_cache(maxsize=256)
def schedule_training(
    graph: Graph,
    gradient_mask: GradientMask,
    unused_results: frozenset[int] = frozenset(),
    context_states: frozenset[int] = frozenset(),
) -> tuple[Plan, Plan]:
    """Return the forward plan, which also saves values, and the backward plan, which loads them.

    The backward plan ignores the gradients of `unused_results`. The saved values do not depend on them.
    """
    forward = [*graph.outputs, *graph.next_states]
    all_roots = _list_gradient_nodes(differentiate_graph(graph, gradient_mask))
    grads = differentiate_graph(detach_results(graph, unused_results), gradient_mask)
    parts = eliminate_slices(forward + all_roots + _list_gradient_nodes(grads))
    saved_nodes = select_saved_nodes([parts[n] for n in forward], [parts[n] for n in all_roots])
    saved = {n: _make_full_slice("saved", i, n) for i, n in enumerate(saved_nodes)}
    outputs = {i: parts[n] for i, n in enumerate(graph.outputs)}
    dinputs = {i: parts[n] for i, n in grads.inputs.items()}
    terms = [t._replace(left=t.left and parts[t.left], right=parts[t.right]) for t in grads.terms]
    return (
        _Scheduler(False, outputs, [parts[n] for n in graph.next_states], [], saved).build_plan(
            context_states
        ),
        _Scheduler(True, dinputs, [parts[n] for n in grads.states], terms, saved).build_plan(context_states),
    )


def _list_gradient_nodes(grads: Gradients) -> list[Node]:
    factors = [n for term in grads.terms for n in (term.left, term.right) if n]
    return [*grads.inputs.values(), *grads.states, *factors]


def _make_full_slice(kind: str, index: int, node: Node) -> BufferSlice:
    return BufferSlice(Buffer(kind, index, node.width), 0, node.width)


class _Write(NamedTuple):
    op: str
    value: Node
    target: BufferSlice
    scatter: Node | None = None  # the node that a `view_sum` or `view_max` computes


def _split_groups(buffer_slice: BufferSlice, group_count: int) -> list[BufferSlice]:
    buffer, start, width = buffer_slice
    width //= group_count
    return [BufferSlice(buffer, start + index * width, width) for index in range(group_count)]


def _expand_matmul(node: Node, target: BufferSlice, source: BufferSlice) -> Iterator[Matmul]:
    if node.op == "dot":
        yield Matmul(target, source, *node.attr)
        return
    operand, transposed, group_count, matrix_count = node.attr
    for index, (part, factor) in enumerate(zip(*(_split_groups(s, group_count) for s in (target, source)))):
        matrix_index = index * matrix_count // group_count
        offsets = (0, matrix_index * part.width) if transposed else (matrix_index * factor.width, 0)
        yield Matmul(part, factor, operand, transposed, *offsets)


class _Scheduler:
    """Takes nodes after slice elimination. A node is computed by the first pointwise loop that needs it."""

    def __init__(
        self,
        backward: bool,
        outputs: dict[int, Node],
        states: Sequence[Node],
        terms: Sequence[GradientTerm],
        saved: dict[Node, BufferSlice],
    ) -> None:
        self.backward, self.outputs, self.states = backward, outputs, states
        self.terms, self.saved = terms, saved
        self.materialized = dict(saved) if backward else {}  # loaded, not computed
        self.ready_at: dict[Node, SchedulePoint] = {}
        self.writes: defaultdict[tuple[SchedulePoint, int], list[_Write]] = defaultdict(list)
        self.matmuls: list[tuple[SchedulePoint, Matmul]] = []
        self.matmul_inputs: dict[tuple[Node, bool], tuple[BufferSlice, SchedulePoint]] = {}
        self.copies: dict[Node, BufferSlice] = {}  # recurrent values copied for the epilogue
        self.temp_count = 0

    def build_plan(self, context_states: frozenset[int]) -> Plan:
        self.context_states = context_states
        is_saved = set(self.materialized).__contains__
        factors = [n for term in self.terms for n in (term.left, term.right) if n]
        nodes = topological_sort([*self.states, *self.outputs.values(), *factors], is_saved)
        state_op = "dstate" if self.backward else "state"
        # Hoisting the reduction of an expanded value would read the saved states from memory a second time.
        expanded = find_expanded_nodes(nodes) if self.backward else set()
        self.recurrent = find_dependents(
            nodes,
            lambda n: (
                n.op == state_op
                or self._is_context(n)
                or (n.op in SCATTERS and not is_saved(n) and n.args[0] in expanded)
            ),
        )
        self.feeds_state = set(topological_sort(self.states, is_saved))
        for node in nodes:
            self.ready_at[node] = SchedulePoint(PROLOGUE) if is_saved(node) else self._schedule_node(node)

        for index, state in enumerate(self.states):
            target = _make_full_slice("next", index, state)
            is_context = index in context_states and not self.backward
            if not is_context and self.materialized.get(state) != target:
                self._schedule_store(state, target, SchedulePoint(LOOP))
        for index, output in self.outputs.items():
            self._schedule_store(
                output,
                _make_full_slice("dinput" if self.backward else "output", index, output),
                SchedulePoint(PROLOGUE),
            )
        weight_gradients = [task for term in self.terms for task in self._schedule_weight_gradient(term)]

        tasks: list[tuple[SchedulePoint, Task]] = [*self.matmuls, *self._build_pointwise_loops()]
        tasks.sort(key=lambda pair: pair[0])
        prologue, loop, epilogue = (tuple(t for point, t in tasks if point.phase == p) for p in range(3))
        saved = tuple(buffer_slice.buffer for buffer_slice in self.saved.values())
        widths = tuple(state.width for state in self.states)
        return Plan(
            widths,
            prologue,
            loop,
            epilogue,
            tuple(weight_gradients),
            saved,
            frozenset(self.outputs),
            context_states,
        )

    def _is_context(self, node: Node) -> bool:
        return node.op == "state" and node.attr in self.context_states

    def _schedule_weight_gradient(self, term: GradientTerm) -> Iterator[WeightGradient]:
        left = self._materialize_input(term.left, EPILOGUE)[0] if term.left else None
        right = self._materialize_input(term.right, EPILOGUE)[0]
        if left is None:
            yield WeightGradient(term.operand, None, right)
            return
        for index, parts in enumerate(zip(*(_split_groups(s, term.group_count) for s in (left, right)))):
            matrix_index = index * term.matrix_count // term.group_count
            yield WeightGradient(term.operand, parts[0], parts[1], matrix_index * parts[0].width)

    def _schedule_node(self, node: Node) -> SchedulePoint:
        """Return when `node` is first available. Matmuls and reductions get their buffers here."""
        if node.op in LEAVES:
            if node.op != "const":
                kind = {"state": "history", "dstate": "state"}.get(node.op) if self.backward else None
                kind = "context" if self._is_context(node) else kind
                self.materialized[node] = _make_full_slice(kind or node.op, node.attr, node)
            return SchedulePoint(LOOP if node in self.recurrent else PROLOGUE)
        point = max(self.ready_at[arg] for arg in node.args)
        if node.op == "slice":
            buffer, start, _ = self.materialized[node.args[0]]
            self.materialized[node] = BufferSlice(buffer, start + node.attr, node.width)
        elif node.op == "copy":
            (value,), stored = node.args, self.materialized.get(node.args[0])
            if stored and self.saved.get(value, stored) == stored:
                self.materialized[node] = stored
                return point
            self.materialized[node] = self._allocate_buffer(value)
            point = self._schedule_store(value, self.materialized[node], SchedulePoint(PROLOGUE))
            return point._replace(substage=point.substage + 1)
        elif node.op in REDUCTIONS or node.op in SCATTERS:
            point = max(point, SchedulePoint(LOOP if node in self.recurrent else PROLOGUE))
            target = self.materialized[node] = self._allocate_buffer(node)
            self._add_write(
                _Write(node.op, node.args[0], target, node if node.op in SCATTERS else None), point
            )
            return point._replace(substage=point.substage + 1)
        elif node.op in MATMULS:
            phase = PROLOGUE if node not in self.recurrent else LOOP if node in self.feeds_state else EPILOGUE
            source, point = self._materialize_input(node.args[0], phase)
            point = max(point, SchedulePoint(phase))
            writes_state = phase == LOOP and node in self.states and node not in self.saved
            target = (
                _make_full_slice("next", self.states.index(node), node)
                if writes_state
                else self._allocate_buffer(node)
            )
            self.materialized[node] = target
            self.matmuls += [
                (point._replace(substage=-1), task) for task in _expand_matmul(node, target, source)
            ]
        return point

    def _allocate_buffer(self, node: Node) -> BufferSlice:
        if node in self.saved and not self.backward:
            return self.saved[node]
        self.temp_count += 1
        return _make_full_slice("temp", self.temp_count, node)

    def _materialize_input(self, value: Node, phase: int) -> tuple[BufferSlice, SchedulePoint]:
        """Store `value` where a matmul in `phase` can read it; return the slice and when it is ready."""
        buffer_slice = self.materialized.get(value)
        readable = ("temp", "saved", "history", *(("state", "next") if phase == LOOP else ()))
        point = self.ready_at[value]
        # A slice of a matmul result is saved only by a pointwise loop that copies it.
        if (
            buffer_slice
            and buffer_slice.buffer.kind in readable
            and self.saved.get(value, buffer_slice) == buffer_slice
        ):
            return buffer_slice, SchedulePoint(point.phase, point.stage + (point.substage > 0))
        in_epilogue = phase == EPILOGUE and value not in self.recurrent
        if (value, in_epilogue) not in self.matmul_inputs:
            buffer_slice = self._allocate_buffer(value)
            point = self._schedule_store(
                value, buffer_slice, SchedulePoint(EPILOGUE if in_epilogue else PROLOGUE)
            )
            self.matmul_inputs[value, in_epilogue] = buffer_slice, SchedulePoint(point.phase, point.stage + 1)
        return self.matmul_inputs[value, in_epilogue]

    def _schedule_store(self, value: Node, target: BufferSlice, earliest: SchedulePoint) -> SchedulePoint:
        points = []
        for start, segment in get_segments(value):
            points.append(max(self.ready_at[segment], earliest))
            self._add_write(
                _Write("store", segment, BufferSlice(target.buffer, start, segment.width)), points[-1]
            )
        return max(points)

    def _add_write(self, write: _Write, point: SchedulePoint) -> None:
        self.writes[point, write.value.width].append(write)
        if point.phase == EPILOGUE:  # the states of earlier steps are overwritten by then

            def precedes_epilogue(n: Node) -> bool:
                return self.ready_at[n].phase < EPILOGUE and n.op != "spread"

            roots = write.scatter.args if write.scatter else [write.value]
            for source in topological_sort(roots, lambda n: precedes_epilogue(n) or n in self.materialized):
                persists = source in self.materialized and self.materialized[source].buffer.kind not in (
                    "state",
                    "next",
                    "context",
                )
                if (
                    precedes_epilogue(source)
                    and source in self.recurrent
                    and not persists
                    and source not in self.copies
                ):
                    self.copies[source] = self._allocate_buffer(source)
                    self._add_write(_Write("store", source, self.copies[source]), self.ready_at[source])

    def _group_writes(self) -> Iterator[tuple[SchedulePoint, int, list[_Write]]]:
        """Yield the writes that share a loop: those of equal point and width that fit one loop nest."""
        cache: dict[Node, frozenset[int]] = {}
        for (point, width), writes in sorted(self.writes.items(), key=lambda item: item[0]):
            groups: list[tuple[set[int], list[_Write]]] = []
            for write in writes:
                boundaries = {*find_loop_boundaries(write.value, cache)}
                boundaries.update(write.scatter.attr.boundaries if write.scatter else ())
                group = next((g for g in groups if can_share_loop(g[0] | boundaries)), None)
                if group is None:
                    groups.append(group := (set(), []))
                group[0].update(boundaries)
                group[1].append(write)
            yield from ((point, width, group_writes) for _, group_writes in groups)

    def _build_pointwise_loops(self) -> list[tuple[SchedulePoint, PointwiseLoop]]:
        producers: dict[Node, _LoopBuilder] = {}  # the loop that computes each node
        builders = []
        for point, width, writes in self._group_writes():

            def find_slice(node: Node, phase: int = point.phase) -> BufferSlice | None:
                if phase == EPILOGUE and node in self.copies:
                    return self.copies[node]
                if node in self.materialized:
                    return self.materialized[node]
                if node not in producers or self._is_cheap_to_recompute(node):
                    return None
                if node not in producers[node].stored:
                    producers[node].emit_write(_Write("store", node, self._allocate_buffer(node)))
                return producers[node].stored[node]

            builder = _LoopBuilder(point, width, find_slice)
            nodes = topological_sort(
                [w.value for w in writes], lambda n: n.op == "view" or find_slice(n) is not None
            )
            for node in nodes:
                builder.emit_value(node)
            for write in writes:
                builder.emit_write(write)
            for node in nodes:
                if node not in producers and node.width > 1 and node.op in (*OPS, "slice"):
                    producers[node] = builder
                    if not self.backward and node in self.saved:
                        builder.emit_write(_Write("store", node, self.saved[node]))
            builders.append(builder)
        return [(builder.point, builder.finish()) for builder in builders]

    def _is_cheap_to_recompute(self, node: Node) -> bool:
        """Return whether recomputing `node` costs less than a store and a load."""
        loads = [arg for arg in node.args if arg.op not in ("spread", "view")]
        is_one_load = len(loads) <= 1 and all(load in self.materialized for load in loads)
        return is_one_load and not OPS[node.op].expensive_to_recompute


class _LoopBuilder:
    def __init__(self, point: SchedulePoint, width: int, find_slice: Callable[[Node], Any]) -> None:
        self.point, self.width, self.find_slice = point, width, find_slice
        self.code: list[Instruction] = []
        self.instruction_indices: dict[Node, int] = {}
        self.accesses: dict[tuple[BufferSlice, IndexMap | None], int] = {}
        self.stored: dict[Node, BufferSlice] = {}  # where later loops can load a value

    def emit_value(self, node: Node) -> int:
        """Return the index of the instruction that computes `node`."""
        if node in self.instruction_indices:
            return self.instruction_indices[node]
        if buffer_slice := self.find_slice(node):
            op = "load" if node.width == self.width else "load_scalar"
            instruction = Instruction(op, (), self._get_access_index(buffer_slice))
        elif node.op == "spread":
            return self.instruction_indices.setdefault(node, self.emit_value(node.args[0]))
        elif node.op == "view":
            access_index = self._get_access_index(self.find_slice(node.args[0]), node.attr)
            instruction = Instruction("load", tuple(map(self.emit_value, node.args[1:])), access_index)
        else:
            instruction = Instruction(node.op, tuple(map(self.emit_value, node.args)), node.attr)
        self.code.append(instruction)
        return self.instruction_indices.setdefault(node, len(self.code) - 1)

    def emit_write(self, write: _Write) -> None:
        op, value, target, scatter = write
        access = target, scatter.attr if scatter else None
        if access not in self.accesses:
            args = tuple(map(self.emit_value, scatter.args if scatter else [value]))
            self.code.append(Instruction(op, args, self._get_access_index(*access)))
        if op == "store" and target.buffer.kind in ("temp", "saved"):
            self.stored.setdefault(value, target)

    def _get_access_index(self, buffer_slice: BufferSlice, index_map: IndexMap | None = None) -> int:
        return self.accesses.setdefault((buffer_slice, index_map), len(self.accesses))

    def finish(self) -> PointwiseLoop:
        slices, index_maps = zip(*self.accesses)
        return PointwiseLoop(self.width, tuple(self.code), slices, index_maps if any(index_maps) else ())
