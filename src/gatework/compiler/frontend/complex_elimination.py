"""Rewrite the per-row complex64 calls of a trace as calls on real and imaginary parts.

Complex calls on weights alone stay as they are, so the weight prologue runs them and splits their results.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gatework.compiler.frontend.aten_lowerings import FILL_OPS, VIEW_AND_COPY_OPS
from gatework.compiler.frontend.complex_lowerings import COMPLEX_LOWERINGS, Pair, get_parts, map_parts
from gatework.compiler.frontend.tracer import Call, Trace, UnsupportedCellError, eliminate_dead_code
from gatework.torch_internals import EagerDispatchMode, get_storage_id, tree_leaves, tree_map_only

# These apply to each part separately.
_LINEAR_OPS = {*VIEW_AND_COPY_OPS, "sum", "mean", "cumsum", "index", "index_select", "detach"} - {"copy"}
_HINT = "Compute it on `z.real` and `z.imag`, and combine the results with `torch.complex`."


def eliminate_complex(trace: Trace, second_trace: Trace) -> tuple[Trace, Trace]:
    """Return the two traces of a step without per-row complex tensors. Real tensors keep their identity."""
    if [call.op for call in trace.calls] != [call.op for call in second_trace.calls]:
        return trace, second_trace  # `Lowering` reports this
    rewrites, per_row_ids = [], {*map(id, trace.inputs + trace.states)}
    for call, second_call in zip(trace.calls, second_trace.calls):
        reads_rows = not per_row_ids.isdisjoint(map(id, call.reads)) and not call.name.startswith("new_")
        if is_per_row := call.shapes != second_call.shapes:
            per_row_ids.update(map(id, call.results))
        elif _is_complex(call) and reads_rows:
            raise UnsupportedCellError(f"its call of `{call.name}` mixes batch rows", call.line)
        rewrites.append(is_per_row and _is_complex(call))
    if not any(rewrites):
        return trace, second_trace
    return _Rewriter(trace).rewrite_calls(rewrites), _Rewriter(second_trace).rewrite_calls(rewrites)


def _is_complex(call: Call) -> bool:
    return call.name == "_neg_view" or any(t.is_complex() for t in (*call.reads, *call.results))


class _Rewriter(EagerDispatchMode):
    """Records the real calls that the lowering of each complex call makes."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace, self.line = trace, ("", 0)
        self.calls: list[Call] = []
        self.pairs: dict[int, Pair] = {}  # by the ID of the complex tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        results = tree_leaves(result)
        self.calls.append(
            Call(func, args, kwargs or {}, results, [t.shape for t in results], True, self.line)
        )
        return result

    def rewrite_calls(self, rewrites: list[bool]) -> Trace:
        aliases: dict[int, set[int]] = defaultdict(set)
        rewritten_storages: set[int] = set()
        for call, is_rewritten in zip(self.trace.calls, rewrites):
            for tensor in (*call.reads, *call.results):
                aliases[get_storage_id(tensor)].add(id(tensor))
                if is_rewritten and (tensor.is_complex() or tensor.is_neg()):
                    rewritten_storages.add(get_storage_id(tensor))
            for storage_id in rewritten_storages.intersection(map(get_storage_id, call.writes)):
                if len(aliases[storage_id]) > 1 or not call.with_grad or "out" in call.kwargs:
                    reason = f"its call of `{call.name}` modifies a complex tensor through a view or `out=`"
                    reason = reason if call.with_grad else "it modifies a complex tensor under `no_grad`"
                    raise UnsupportedCellError(reason, call.line, "Create a new tensor instead.")
            if is_rewritten:
                self._rewrite_call(call)
            else:
                self.calls.append(call)
        results = self.trace.outputs + self.trace.next_states
        if any(result.is_complex() for result in results):
            hint = "Return `torch.view_as_real(z).flatten(1)`, and restore it with `torch.view_as_complex`."
            raise UnsupportedCellError("one of its states is complex", hint=hint)
        return self.trace._replace(calls=eliminate_dead_code(self.calls, results))

    def _rewrite_call(self, call: Call) -> None:
        self.line = call.line
        if call.results[0].dtype not in (torch.complex64, torch.float32, torch.bool):
            reason = f"its call of `{call.name}` returns {call.results[0].dtype}"
            raise UnsupportedCellError(reason, call.line, "Kernels compute in float32 and complex64.")
        try:
            with self:
                values = self._lower_call(call)
                for result, value in zip(call.results, values):
                    pair = value if isinstance(value, Pair) else Pair(value)
                    pair = Pair(*get_parts(pair)) if pair.imag is not None else pair
                    pair = pair if call.with_grad else map_parts(Tensor.detach, pair)
                    if result.is_complex():
                        self.pairs[id(result)] = pair
                    else:
                        self._bind_result(call, pair.real)
        except NotImplementedError:
            reason = f"there is no kernel for its call of `{call.name}` on complex tensors"
            raise UnsupportedCellError(reason, call.line, _HINT) from None

    def _bind_result(self, call: Call, value: Tensor) -> None:
        """Define the real result of `call` as `value`, in a memory order that allows the same views."""
        (result,) = call.results
        if result.dtype != value.dtype or result.shape != value.shape:
            raise NotImplementedError
        dims = sorted(range(result.dim()), key=result.stride().__getitem__, reverse=True)
        value = value.permute(dims).clone(memory_format=torch.contiguous_format)
        args = value, [dims.index(dim) for dim in range(result.dim())]
        self.calls.append(
            Call(torch.ops.aten.permute.default, args, {}, [result], call.shapes, True, self.line)
        )

    def _lower_call(self, call: Call) -> list[Any]:
        if call.name in COMPLEX_LOWERINGS:
            args, kwargs = tree_map_only((Tensor, int, float, complex), self._split, (call.args, call.kwargs))
            return [COMPLEX_LOWERINGS[call.name](*args, **kwargs)]
        if call.name in FILL_OPS and call.results[0].is_complex() and not call.writes:
            if not isinstance(index := FILL_OPS[call.name], int):
                return [Pair(self._call_on_part(call, 0))]
            value, before = complex(call.args[index]), call.args[:index]
            parts = value.real, value.imag
            return [Pair(*(self._call_on_part(call._replace(args=(*before, part)), 0) for part in parts))]
        if call.name in _LINEAR_OPS or call.name in FILL_OPS and not call.writes:
            if call.name == "constant_pad_nd" and call.arguments.get("value"):
                raise NotImplementedError
            real = tree_leaves(self._call_on_part(call, 0))
            if all(self._split(tensor).imag is None for tensor in call.reads):
                return real
            return list(map(Pair, real, tree_leaves(self._call_on_part(call, 1))))
        raise NotImplementedError

    def _call_on_part(self, call: Call, index: int) -> Any:
        def get_part(tensor: Tensor, is_index: bool) -> Tensor:
            return tensor if is_index else get_parts(self._split(tensor))[index]

        args = [
            tree_map_only(Tensor, partial(get_part, is_index=position > 0 and "index" in call.name), arg)
            for position, arg in enumerate(call.args)
        ]
        kwargs = dict(call.kwargs)
        if kwargs.get("dtype") == torch.complex64:
            kwargs["dtype"] = torch.float32
        if call.name in ("view", "_unsafe_view", "_reshape_alias"):  # the parts have strides of their own
            if isinstance(args[1], torch.dtype):
                raise NotImplementedError
            return args[0].clone(memory_format=torch.contiguous_format).view(args[1])
        if call.writes:  # the parts may be shared with other values
            return getattr(torch.ops.aten, call.name)(*args, **kwargs)
        return call.op(*args, **kwargs)

    def _split(self, value: Any) -> Pair:
        if not isinstance(value, Tensor):
            return Pair(value.real, value.imag) if isinstance(value, complex) else Pair(value)
        if not value.is_complex():
            is_exact = value.dtype in (torch.float32, torch.bool)
            return Pair(value if is_exact else value.float())
        if id(value) not in self.pairs:  # it has no batch axis
            self.pairs[id(value)] = Pair(*torch.view_as_real(value.resolve_conj()).unbind(-1))
        return self.pairs[id(value)]
