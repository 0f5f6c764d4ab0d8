"""Lower a trace to graph nodes.

Tensors whose shape depends on the batch size are per-row values, and become nodes. The others depend only
on weights: the weight prologue computes them, and the graph reads them as operands.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatework.compiler.frontend.aten_lowerings import (
    ELEMENTWISE_LOWERINGS,
    FILL_OPS,
    INTEGER_OPS,
    MATMUL_OPS,
    RANDOM_OPS,
    SELECTION_OPS,
    SPECIAL_EXPONENTS,
    VIEW_AND_COPY_OPS,
)
from gatework.compiler.frontend.axis_lowerings import (
    lower_cumsum,
    lower_embedding,
    lower_gather,
    lower_reduction,
    lower_row_matmul,
    lower_weight_matmul,
)
from gatework.compiler.frontend.composite_lowerings import COMPOSITE_LOWERINGS
from gatework.compiler.frontend.convolution_lowering import lower_convolution
from gatework.compiler.frontend.cost_limits import validate_compile_cost
from gatework.compiler.frontend.custom_functions import ATTACH_BACKWARD, BEGIN_BACKWARD
from gatework.compiler.frontend.fallback_hints import create_row_mixing_error, get_operator_hint
from gatework.compiler.frontend.function_lowerings import FunctionLowering
from gatework.compiler.frontend.integer_bounds import IntegerBounds
from gatework.compiler.frontend.operands import Operands
from gatework.compiler.frontend.reduction_lowerings import (
    NORMALIZATION_LOWERINGS,
    POSITION_OPS,
    REDUCTION_LOWERINGS,
    SECOND_RESULT_LOWERINGS,
)
from gatework.compiler.frontend.tracer import Call, Trace, UnsupportedCellError
from gatework.compiler.frontend.view_tracking import BATCH_SIZE, ViewTracker, assign_rows, has_rows
from gatework.compiler.ir.graph import (
    Node,
    Value,
    apply_op,
    broadcast_scalar,
    create_leaf,
    intern_graph,
    topological_sort,
    where,
)
from gatework.compiler.ir.ops import attach_derivatives, truncate_fraction
from gatework.compiler.passes.autodiff import GradientMask, blocks_gradient
from gatework.torch_internals import get_storage_id, tree_leaves, tree_map_only

# A step is traced at both sizes to identify the batch axis. One is small and odd, the other large and even,
# to expose common branches on the batch size.
TRACE_BATCH_SIZES = (BATCH_SIZE, 34)
_OPS_WITH_SIZE_ARGUMENTS = {*VIEW_AND_COPY_OPS, *FILL_OPS, "rand", "randn", "native_group_norm"}
aten = torch.ops.aten
_MAX_SCALARS_PER_CALL = 3  # as in `elu` and `nan_to_num`


class RandomInput(NamedTuple):
    """Random numbers that the step needs for every token: `torch.empty(..., width).method(*args)`."""

    width: int
    method: str
    args: tuple[Any, ...]


class Lowering:
    """The graph nodes of a traced step.

    Args:
        trace: The step at batch size `TRACE_BATCH_SIZES[0]`.
        second_trace: The same step at `TRACE_BATCH_SIZES[1]`.
        constant_numbers: Compile Python numbers as constants. By default they are entries of one operand,
            so that the graph does not depend on their values.

    Raises:
        UnsupportedCellError: An operation has no lowering, or the step exceeds a limit in `cost_limits`.
    """

    def __init__(self, trace: Trace, second_trace: Trace, constant_numbers: bool = False) -> None:
        _validate_same_operations(trace, second_trace)
        self.operands = Operands(_MAX_SCALARS_PER_CALL * len(trace.calls))
        self.random_inputs: list[RandomInput] = []
        self.random_samples: list[Tensor] = []  # values of the random inputs that reproduce `second_trace`
        self._constant_numbers = constant_numbers
        self._input_count = len(trace.inputs)
        self._tracker = ViewTracker(self.operands)
        self._functions = FunctionLowering(self._tracker, self._get_ids)
        self._ids: dict[int, Tensor | None] = {}  # id(per-row tensor) -> column IDs
        self._integer_bounds = IntegerBounds()
        self._literals = _find_scalar_literals(trace)
        self._detached_storages: set[int] = set()  # those with a view whose IDs do not alias the base's
        self._lines = {id(result): call.line for call in trace.calls for result in call.results}
        for kind, tensors in (("input", trace.inputs), ("state", trace.states)):
            for index, tensor in enumerate(tensors):
                self._ids[id(tensor)] = self._tracker.assign_row_ids(
                    create_leaf(kind, index, tensor.shape[1])
                )
        for call, second_call in zip(trace.calls, second_trace.calls):
            try:
                self._lower_call(call, second_call)
            except UnsupportedCellError as error:
                reason = f"its call of `{call.name}` {error.reason}"
                raise UnsupportedCellError(
                    reason, call.line, error.hint or get_operator_hint(call.name)
                ) from None
            except NotImplementedError as error:
                reason = f"there is no kernel for its call of `{call.name}`"
                hint = get_operator_hint(
                    call.name, "The supported operations are listed in docs/own-cell.md."
                )
                detail = f" with {error}" if error.args else ""
                raise UnsupportedCellError(reason + detail, call.line, hint) from None
        self._result_nodes: dict[int, Node] = {}
        self._validate_cost(trace)

    def get_node(self, tensor: Tensor) -> Node:
        """Return the node for a (batch, width) result of the step."""
        try:
            is_per_row = id(tensor) in self._ids and tensor.dim() == 2 and len(tensor) == BATCH_SIZE
            if not is_per_row or not tensor.numel() or tensor.dtype != torch.float32:
                raise UnsupportedCellError(
                    f"is not a float32 tensor shaped (batch, features): it is {tensor.dtype} with shape "
                    f"{tuple(tensor.shape)} at batch size {BATCH_SIZE}"
                )
            if id(tensor) not in self._result_nodes:
                self._result_nodes[id(tensor)] = self._tracker.resolve_node(self._get_ids(tensor))
            return self._result_nodes[id(tensor)]
        except UnsupportedCellError as error:
            reason = f"one of its states {error.reason}"
            raise UnsupportedCellError(reason, self._lines.get(id(tensor)), error.hint) from None

    def _validate_cost(self, trace: Trace) -> None:
        outputs, states = (
            tuple(map(self.get_node, tensors)) for tensors in (trace.outputs, trace.next_states)
        )
        widths = (*(x.shape[1] for x in trace.inputs), *(noise.width for noise in self.random_inputs))
        graph = intern_graph(widths, tuple(tuple(t.shape) for t in self.operands.tensors), outputs, states)
        # Only a step that maps states to states of the same shapes is compiled.
        if [t.shape for t in trace.states] == [t.shape for t in trace.next_states]:
            operand_mask = tuple(t.requires_grad for t in self.operands.tensors)
            validate_compile_cost(graph, GradientMask((True,) * len(widths), operand_mask))

    def _lower_call(self, call: Call, second_call: Call) -> None:
        name, is_per_row = call.name, call.shapes != second_call.shapes
        if name not in _OPS_WITH_SIZE_ARGUMENTS:
            _validate_same_numbers((call.args, call.kwargs), (second_call.args, second_call.kwargs))
        if not is_per_row:
            return self._lower_weight_call(call, second_call)
        self._integer_bounds.validate_call(call)
        if name in (BEGIN_BACKWARD, ATTACH_BACKWARD):
            return self._ids.update(zip(map(id, call.results), self._functions.lower_marker(call)))
        if any(id(t) not in self._ids for t in call.writes) or "out" in call.kwargs:
            raise NotImplementedError("a destination that is `out=` or has no batch axis")
        if name == "detach" and (call.writes or self._has_gradient(call.args[0])):
            return self._lower_detach(call)
        for target in call.writes:
            is_detached = get_storage_id(target) in self._detached_storages
            if is_detached or (not call.with_grad and self._has_gradient(target)):
                if name == "clamp_min" and not is_detached:
                    return self._lower_untracked_clamp(call)
                raise UnsupportedCellError(
                    "modifies a tensor in place outside autograd (`.data`, `detach` or `no_grad`)",
                    hint="`a + (b - a).detach()` has the value of `b` and the gradient of `a`.",
                )
        for result in call.results:
            self._ids.setdefault(id(result), None)
        if name in VIEW_AND_COPY_OPS or name == "detach":
            return self._lower_view(call, second_call)
        result_ids = self._lower_computation(call, second_call)
        allows_integers = name in INTEGER_OPS or name in FILL_OPS
        allowed_dtypes = (torch.float32, torch.bool, *(torch.int32, torch.int64) * allows_integers)
        if call.results[0].dtype not in allowed_dtypes:
            raise UnsupportedCellError(f"returns {call.results[0].dtype}, but kernels compute in float32")
        for result, shape, ids in zip(call.results, call.shapes, result_ids):
            if not call.writes:  # copy the result's strides, so that the same views are valid
                self._ids[id(result)] = torch.empty_like(result, dtype=torch.int64).view(shape)
            self._get_ids(result).copy_(self._apply_grad_mode(ids.reshape(shape), call))
        return None

    def _lower_computation(self, call: Call, second_call: Call) -> list[Tensor]:
        """Return IDs for the leading results of a call that computes new values."""
        name = call.name
        if not call.results[0].numel():
            return [torch.empty(0, dtype=torch.int64)]
        if name in FILL_OPS:
            return [self._lower_fill(call, second_call)]
        if name in RANDOM_OPS:
            return [self._lower_random(call, second_call)]
        if not any(id(t) in self._ids for t in call.reads):
            raise NotImplementedError
        if name in MATMUL_OPS:
            return [self._lower_matmul(call)]
        if name in REDUCTION_LOWERINGS or name in NORMALIZATION_LOWERINGS:
            tables = REDUCTION_LOWERINGS, NORMALIZATION_LOWERINGS, SECOND_RESULT_LOWERINGS
            return [self._lower_reduction(call, table[name]) for table in tables if name in table]
        if name == "convolution":
            return [self._lower_convolution(call)]
        if name in SELECTION_OPS:
            return [self._lower_selection(call)]
        if name in COMPOSITE_LOWERINGS:
            return [self._lower_composite(call)]
        if name in ELEMENTWISE_LOWERINGS:
            return [self._lower_elementwise(call)]
        raise NotImplementedError

    def _lower_weight_call(self, call: Call, second_call: Call) -> None:
        if any(id(t) in self._ids for t in call.reads) and not call.name.startswith("new_"):
            raise create_row_mixing_error()
        _validate_same_numbers((call.args, call.kwargs), (second_call.args, second_call.kwargs))
        if call.random_sample is not None:
            raise UnsupportedCellError("samples random numbers that all batch rows share, at every step")
        self.operands.observe_call(call)

    def _lower_detach(self, call: Call) -> None:
        """Give the result new IDs: views that were taken before `detach_` keep their gradient."""
        source, result = self._get_ids(call.args[0]), call.results[0]
        ids = torch.empty_like(result, dtype=torch.int64).view(call.shapes[0])
        self._ids[id(result)] = ids.copy_(self._detach_ids(source))
        self._detached_storages.add(get_storage_id(result))

    def _lower_untracked_clamp(self, call: Call) -> None:
        """`cosine_similarity` clamps its norms in place under `no_grad`, which leaves their gradients."""
        ids = self._get_ids(call.args[0])
        args = [self._lower_elementwise(call), ids]
        ids.copy_(self._map_elementwise(call, lambda new, old: attach_derivatives(new, (old, 1)), args))
        self._ids[id(call.results[0])] = ids

    def _lower_view(self, call: Call, second_call: Call) -> None:
        dtype = call.results[0].dtype
        exact_dtypes = (dtype, torch.bool, *(torch.int32, torch.int64) * (dtype == torch.float32))
        if any(t.dtype not in exact_dtypes for t in call.reads):
            raise NotImplementedError("mixed dtypes")
        args, kwargs = tree_map_only(Tensor, self._get_ids, (call.args, call.kwargs))
        if call.name == "constant_pad_nd":
            _validate_same_numbers(call.args[2:], second_call.args[2:])
            fill_value = broadcast_scalar(self._load_number(call.arguments.get("value", 0)), 1)
            args = (*args[:2], int(self._tracker.assign_shared_ids(fill_value)))
        for index, (result, view) in enumerate(zip(call.results, tree_leaves(call.op(*args, **kwargs)))):
            ids = view if has_rows(view) else assign_rows(view, _find_batch_axis(call, second_call, index))
            ids = self._apply_grad_mode(ids, call)
            if ids is not view and call.writes:
                ids = view.copy_(ids)
            elif ids is not view and get_storage_id(result) in map(get_storage_id, call.reads):
                self._detached_storages.add(get_storage_id(result))
            self._ids[id(result)] = ids

    def _lower_fill(self, call: Call, second_call: Call) -> Tensor:
        value: Any = FILL_OPS[call.name]
        if isinstance(value, int):
            _validate_same_numbers(call.args[value], second_call.args[value])
            value = call.args[value]
            if not isinstance(value, Tensor):
                value = self._load_number(bool(value) if call.results[0].dtype == torch.bool else value)
        if call.writes or call.name.endswith("_like"):
            like = self._get_ids(call.args[0])
        else:
            shared = self._tracker.assign_shared_ids(broadcast_scalar(0, 1))
            like = assign_rows(shared.expand(call.shapes[0]), _find_batch_axis(call, second_call))
        return self._map_elementwise(call, lambda a: a, [tree_map_only(Tensor, self._get_ids, value)], like)

    def _lower_random(self, call: Call, second_call: Call) -> Tensor:
        if len(call.reads) > 1 or (call.name == "normal" and not call.writes):
            raise NotImplementedError("these distribution parameters")
        assert second_call.random_sample is not None
        axis, shape = _find_batch_axis(call, second_call), call.shapes[0]
        index = self._input_count + len(self.random_inputs)
        noise = create_leaf("input", index, math.prod(shape) // BATCH_SIZE)
        ids = self._tracker.assign_row_ids(noise)
        ids = ids.view(BATCH_SIZE, *shape[:axis], *shape[axis + 1 :]).movedim(0, axis)
        sample = second_call.random_sample.movedim(axis, 0).reshape(TRACE_BATCH_SIZES[1], -1).float()
        is_threshold = call.name == "bernoulli" and not call.writes  # the probability may vary per element
        method = "uniform_" if is_threshold else RANDOM_OPS[call.name]
        self.random_inputs.append(RandomInput(noise.width, method, call.args[1:] if call.writes else ()))
        self.random_samples.append(1 - sample if is_threshold else sample)
        if not is_threshold:
            return ids
        probability = tree_map_only(Tensor, self._get_ids, self._load_number(call.args[-1]))
        return self._map_elementwise(call, Node.__lt__, [ids, probability])

    def _lower_matmul(self, call: Call) -> Tensor:
        *bias, left, right = call.args
        if id(left) in self._ids and id(right) in self._ids:
            if left.dim() != 3:
                raise create_row_mixing_error()
            ids = lower_row_matmul(self._tracker, self._get_ids(left), self._get_ids(right))
        elif right.dim() == 1 and id(left) in self._ids:
            factors = [self._get_ids(left), self._get_ids(right)]
            terms = self._map_elementwise(call, Node.__mul__, factors, factors[0])
            ids = lower_reduction(self._tracker, terms, REDUCTION_LOWERINGS["sum"], {}).squeeze(-1)
        elif id(left) in self._ids:
            ids = lower_weight_matmul(self._tracker, self._get_ids(left), right)
        elif id(right) in self._ids and right.dim() > 1:
            ids = lower_weight_matmul(self._tracker, self._get_ids(right).mT, left, True).mT
        else:
            raise NotImplementedError(f"shapes {tuple(left.shape)} and {tuple(right.shape)}")
        if not bias:
            return ids
        coefficients = {name: self._load_number(value) for name, value in sorted(call.kwargs.items())}
        return self._map_elementwise(call, partial(_add_bias, **coefficients), [ids, self._get_ids(bias[0])])

    def _lower_reduction(self, call: Call, lowering: Callable[..., Node]) -> Tensor:
        arguments, ids = call.arguments, self._get_ids(call.args[0])
        dims: Any = arguments.get("dim")
        if call.name == "native_layer_norm":
            dims = range(-len(arguments["normalized_shape"]), 0)
        elif call.name == "native_group_norm":
            ids, dims = ids.reshape(len(ids), arguments["group"], -1), 2
        dims = sorted(dim % ids.dim() for dim in ([dims] if isinstance(dims, int) else dims or ()))
        if not dims:
            raise create_row_mixing_error()
        last_dims = list(range(-len(dims), 0))
        permuted = ids.movedim(dims, last_dims)
        options: dict[str, Any] = {
            name: self._load_number(arguments[name]) for name in ("eps", "correction") if name in arguments
        }
        options["ord"] = arguments.get("ord", 2)
        result = lower_reduction(
            self._tracker, permuted.flatten(-len(dims)), lowering, options, call.name in POSITION_OPS
        )
        if call.name not in NORMALIZATION_LOWERINGS:
            return result
        result = result.reshape(permuted.shape).movedim(last_dims, dims).reshape(call.shapes[0])
        for name, op in (("weight", "mul"), ("bias", "add")):
            if arguments.get(name) is not None:
                parameter = self._get_channel_ids(arguments[name], call)
                result = self._map_elementwise(call, partial(apply_op, op), [result, parameter])
        return result

    def _lower_selection(self, call: Call) -> Tensor:
        source, dim, *rest = call.args
        derive_tensors = self.operands.derive_tensors
        if call.name == "cumsum":
            return lower_cumsum(self._tracker, self._get_ids(source).movedim(dim, -1)).movedim(-1, dim)
        if call.name == "embedding":
            dim, rest, options = 0, [dim], call.arguments
            if options.get("scale_grad_by_freq") or options.get("sparse") or id(source) in self._ids:
                raise NotImplementedError("`scale_grad_by_freq`, `sparse` or a table for each batch row")
            if options.get("padding_idx", -1) >= 0:  # that row gets no gradient
                is_padding = torch.arange(len(source))[:, None] == options["padding_idx"]
                (frozen,) = derive_tensors(aten.detach.default, source)
                (source,) = derive_tensors(aten.where.self, is_padding, frozen, source)
        elif call.name == "index":  # its argument is a list, with None for each axis that is not indexed
            dim, rest = len(call.args[1]) - 1, [t for t in call.args[1] if t is not None]
        index, size = rest[0], source.shape[dim]
        if len(call.reads) > 2 or index.dtype not in (torch.int32, torch.int64):
            raise NotImplementedError("more than one integer index tensor")
        if is_shared := id(index) not in self._ids:  # the prologue checks the bounds, and wraps around
            (index,) = derive_tensors(aten.index.Tensor, torch.arange(size), [index])
        index_ids = self._get_ids(index)
        if call.name == "index" and not is_shared:
            index_ids = self._tracker.map_elementwise(
                lambda i: where(i < 0, i + size, i), index_ids, [index_ids]
            )

        if id(source) not in self._ids and call.name != "gather" and dim % source.dim() == 0:
            (table,) = (
                [source] if source.dim() == 2 else derive_tensors(aten.reshape.default, source, [size, -1])
            )
            return lower_embedding(self._tracker, table, index_ids)
        ids = self._get_ids(source).movedim(dim, -1)
        if id(source) in self._ids and call.name == "gather":
            index_ids = index_ids.movedim(dim, -1)
            ids = ids[tuple(map(slice, index_ids.shape[:-1]))]
        elif call.name == "gather":  # from a weight: `dim` is the batch axis of the index
            ids = ids[tuple(map(slice, index_ids.movedim(dim, -1).shape[:-1]))].unsqueeze(dim % index.dim())
            groups = ids.expand(*index.shape, size)
            return lower_gather(self._tracker, groups, index_ids[..., None], is_shared)
        elif is_shared:
            index_ids = index_ids.flatten().expand(*ids.shape[:-1], -1)
        else:
            raise NotImplementedError("an index for each batch row along this axis; use `gather`")
        return lower_gather(self._tracker, ids, index_ids, is_shared).movedim(-1, dim)

    def _lower_convolution(self, call: Call) -> Tensor:
        source, weight, bias = call.args[:3]
        if id(weight) in self._ids or len(source) != BATCH_SIZE or call.arguments["transposed"]:
            raise NotImplementedError("`transposed`, per-row weights, or a first axis other than the batch")
        ids = lower_convolution(self._tracker, self._get_ids(source), call.arguments, call.shapes[0])
        return (
            ids
            if bias is None
            else self._map_elementwise(call, Node.__add__, [ids, self._get_channel_ids(bias, call)])
        )

    def _lower_composite(self, call: Call) -> Tensor:
        args, kwargs = tree_map_only(Tensor, self._get_ids, (list(call.args), call.kwargs))
        if call.name == "scatter" and not isinstance(args[-1], Tensor):
            number = bool(args[-1]) if call.results[0].dtype == torch.bool else args[-1]
            args[-1] = self._tracker.assign_shared_ids(broadcast_scalar(self._load_number(number), 1)).view(
                ()
            )
        kwargs = {name: self._load_number(value) for name, value in kwargs.items()}
        return COMPOSITE_LOWERINGS[call.name](self._tracker, *args, **kwargs)

    def _lower_elementwise(self, call: Call) -> Tensor:
        overload = call.op.__name__.partition(".")[2]
        lowering = ELEMENTWISE_LOWERINGS.get(f"{call.name}.{overload}", ELEMENTWISE_LOWERINGS[call.name])
        get_ids = partial(self._get_channel_ids, call=call) if "batch_norm" in call.name else self._get_ids
        args = list(tree_map_only(Tensor, get_ids, call.args))
        if call.name == "glu":
            args = list(args[0].chunk(2, call.arguments.get("dim", -1)))
        elif call.name == "pow" and not isinstance(args[1], Tensor) and args[1] in SPECIAL_EXPONENTS:
            lowering = SPECIAL_EXPONENTS[args.pop()]
        elif call.name == "_to_copy" and call.results[0].dtype in (torch.int32, torch.int64):
            return self._map_elementwise(call, truncate_fraction, args)
        elif call.name == "index_put":  # `a[mask] = number`
            target, (mask, *other_indices), value = call.args[:3]
            if other_indices or mask.dtype != torch.bool or mask.shape != target.shape or value.dim():
                raise NotImplementedError("anything but a full boolean mask and a scalar")
            args[1] = args[1][0]
        args = list(map(self._load_number, args))
        # The dispatcher omits arguments that equal their defaults. Load those too, to get the same graph.
        kwargs = {name: default for index, name, default in _get_defaults(lowering) if index >= len(args)}
        kwargs |= call.kwargs
        kwargs = {
            name: value if name == "decimals" else self._load_number(value) for name, value in kwargs.items()
        }
        return self._map_elementwise(call, partial(lowering, **kwargs), args)

    def _map_elementwise(
        self, call: Call, lowering: Callable[..., Value], args: Sequence[Any], like: Tensor | None = None
    ) -> Tensor:
        """Return IDs for `lowering(*args)`. The tensors in `args` are column IDs."""
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if like is None:
            largest = max((t for t in tensors if has_rows(t)), key=Tensor.numel)
            like = largest if largest.shape == call.shapes[0] else largest.expand(call.shapes[0]).contiguous()

        def lower_nodes(*nodes: Node) -> Value:
            remaining = iter(nodes)
            value = lowering(*(next(remaining) if isinstance(arg, Tensor) else arg for arg in args))
            is_comparison = isinstance(value, Node) and value.op in ("lt", "le", "eq")
            return where(value, 1, 0) if call.results[0].dtype == torch.bool and not is_comparison else value

        return self._tracker.map_elementwise(lower_nodes, like, tensors)

    def _detach_ids(self, ids: Tensor) -> Tensor:
        return self._tracker.map_elementwise(partial(apply_op, "detach"), ids, [ids]) if ids.numel() else ids

    def _apply_grad_mode(self, ids: Tensor, call: Call) -> Tensor:
        return ids if call.with_grad else self._detach_ids(ids)

    def _has_gradient(self, tensor: Tensor) -> bool:
        """Return whether a gradient can flow through `tensor`. A later `detach_` clears `requires_grad`."""

        return any(
            node.op in ("state", "dot", "bmm")
            or (node.op == "input" and node.attr < self._input_count)
            or (node.op == "vector" and not self.operands.is_scalar_vector(node))
            for node in topological_sort(self._tracker.find_nodes(self._get_ids(tensor)), blocks_gradient)
        )

    def _load_number(self, value: Any) -> Any:
        """Return a run-time operand for a Python int or float, and any other argument unchanged."""
        if self._constant_numbers or isinstance(value, bool) or not isinstance(value, int | float):
            return value
        return self.operands.load_scalar(value)

    def _get_ids(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._ids:
            if (ids := self._ids[id(tensor)]) is None:
                raise UnsupportedCellError("uses a second result, such as the indices, of an earlier call")
            return ids
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=torch.int64)
        if id(tensor) not in self._literals:
            return self._tracker.assign_shared_ids(self.operands.load_vector(tensor)).view(tensor.shape)
        value = self._literals[id(tensor)] = self._load_number(self._literals[id(tensor)])
        return self._tracker.assign_shared_ids(broadcast_scalar(value, 1)).view(())

    def _get_channel_ids(self, tensor: Tensor, call: Call) -> Tensor:
        """Return IDs for an argument of a norm. Except in layer norm, its parameters lie along axis 1."""
        ids = self._get_ids(tensor)
        is_per_channel = call.name != "native_layer_norm" and tensor.dim() == 1
        return ids.view(-1, *[1] * (len(call.shapes[0]) - 2)) if is_per_channel else ids


def _add_bias(product: Node, bias: Node, alpha: Value = 1, beta: Value | None = None) -> Node:
    # `addmm` ignores the bias, including any NaN in it, when beta is 0.
    return product * alpha + (bias if beta is None else where(beta, bias * beta, 0))


@functools.cache
def _get_defaults(lowering: Callable[..., Value]) -> list[tuple[int, str, Any]]:
    """Return the index, name and default value of each optional parameter of `lowering`."""
    parameters = inspect.signature(lowering).parameters.values()
    return [(index, p.name, p.default) for index, p in enumerate(parameters) if p.default is not p.empty]


def _find_scalar_literals(trace: Trace) -> dict[int, Value]:
    """Return the values, by tensor ID, of Python numbers that torch wrapped in a tensor, as `where` does."""
    modified = {get_storage_id(t) for call in trace.calls for t in call.writes}
    literals = [call.results[0] for call in trace.calls if call.name in ("scalar_tensor", "lift_fresh")]
    return {
        id(t): float(t.detach())
        for t in literals
        if not t.dim() and not t.is_complex() and get_storage_id(t) not in modified
    }


def _find_batch_axis(call: Call, second_call: Call, result_index: int = 0) -> int:
    shapes = tuple(call.shapes[result_index]), tuple(second_call.shapes[result_index])
    sizes = list(zip(*shapes))
    if [pair for pair in sizes if pair[0] != pair[1]] != [TRACE_BATCH_SIZES]:
        raise UnsupportedCellError(
            f"has no single batch axis in its result: shapes {shapes} at batch sizes {TRACE_BATCH_SIZES}"
        )
    return sizes.index(TRACE_BATCH_SIZES)


def _validate_same_operations(trace: Trace, second_trace: Trace) -> None:
    for call, second_call in itertools.zip_longest(trace.calls, second_trace.calls):
        if call is None or second_call is None or call.op != second_call.op:
            reason = "its sequence of operations changes with the batch size or from call to call"
            raise UnsupportedCellError(reason, (call or second_call).line)


def _validate_same_numbers(arguments: Any, second_arguments: Any) -> None:
    values, second_values = (
        [repr(value) for value in tree_leaves(tree) if not isinstance(value, Tensor)]
        for tree in (arguments, second_arguments)
    )
    for value, second_value in itertools.zip_longest(values, second_values):
        if value != second_value:
            raise UnsupportedCellError(
                f"takes a number that changes with the batch size or from call to call: "
                f"{value}, then {second_value}"
            )
