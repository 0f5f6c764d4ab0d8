"""Prove from its calls, for any saved tensors, how a custom backward depends on the incoming gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gatework.compiler.frontend.aten_lowerings import FILL_OPS, VIEW_AND_COPY_OPS
from gatework.compiler.frontend.tracer import Call
from gatework.torch_internals import get_storage_id, tree_leaves, tree_map_only

# For each operator, the groups of argument indices in which it is linear while the other arguments are fixed.
_LINEAR_ARGUMENTS: dict[str, list[tuple[int, ...]]] = {
    **dict.fromkeys(VIEW_AND_COPY_OPS, [(0,)]),
    **dict.fromkeys(("neg", "sum", "mean", "cumsum", "div", "_to_copy", "index", "index_select"), [(0,)]),
    **dict.fromkeys(("mul", "mm", "mv", "bmm"), [(0,), (1,)]),
    **dict.fromkeys(("add", "sub", "rsub", "slice_scatter", "select_scatter"), [(0, 1)]),
    **dict.fromkeys(("masked_fill", "index_put", "constant_pad_nd"), [(0, 2)]),
    "copy": [(1,)],
    "where": [(1, 2)],
}


class _Facts(NamedTuple):
    """What is proven about all elements of a storage."""

    is_independent: bool = True  # of the incoming gradient
    is_linear: bool = False
    is_known: bool = False  # when the incoming gradient is zero, it has its traced value
    is_zero: bool = False  # when the incoming gradient is zero


def analyze_backward(
    calls: Sequence[Call], grad_outputs: Sequence[Tensor], gradients: Sequence[Tensor]
) -> tuple[bool, bool]:
    """Return whether `gradients` are linear in `grad_outputs`, and whether they are zero when those are.

    The calls were traced with `grad_outputs` of zero. They run again, because some overwrite their arguments.
    """
    values: dict[int, Tensor] = {}
    facts = {get_storage_id(grad): _Facts(False, True, True, True) for grad in grad_outputs}

    def get_facts(value: Any) -> _Facts:
        if isinstance(value, Tensor):
            return facts.get(get_storage_id(value), _Facts())
        if isinstance(value, list | tuple):
            return _Facts(*map(all, zip(_Facts(True, True, True, True), *map(get_facts, value))))
        return _Facts(True, value == 0, True, value == 0)

    for call in calls:
        args, kwargs = tree_map_only(Tensor, lambda t: values.get(id(t), t), (call.args, call.kwargs))
        results = tree_leaves(call.op(*args, **kwargs))
        values.update(zip(map(id, call.results), results))
        is_literal = call.name == "lift_fresh"
        is_view = {*map(get_storage_id, call.results)} <= {*map(get_storage_id, call.reads)}
        if is_view and not call.writes and not is_literal:
            continue
        # A fill reads only the shape of its first argument.
        arguments = call.args[call.name in FILL_OPS :] if not is_literal else ()
        is_independent, _, is_known, _ = get_facts([*arguments, *call.kwargs.values()])
        is_zero = is_known and not any(result.any() for result in results)
        is_linear = is_independent and is_zero
        for group in _LINEAR_ARGUMENTS.get(call.name, ()) if "rounding_mode" not in call.kwargs else ():
            inside = get_facts([arg for index, arg in enumerate(call.args) if index in group])
            outside = get_facts([arg for index, arg in enumerate(call.args) if index not in group])
            is_linear |= inside.is_linear and outside.is_independent and results[0].is_floating_point()
            is_zero |= inside.is_zero and not is_known
        new = _Facts(is_independent, is_linear, is_known or is_zero, is_zero)
        for result in call.results:
            is_partial = call.writes and result.nbytes < result.untyped_storage().nbytes()
            old = get_facts(result) if is_partial else new
            facts[get_storage_id(result)] = _Facts(*map(all, zip(new, old)))
    return get_facts(gradients).is_linear, get_facts(gradients).is_zero
