"""Find the paths from a step to its weights, so that Dynamo can read the weights as the step would."""

import functools
import types
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from gatework.interop.constants import constants, register_constant
from gatework.torch_internals import MODULE_MEMBER_TABLES

# Each access is ("item", key), ("attribute", name), or ("global", the name of a getter in `constants`).
AccessPath = tuple[tuple[str, Any], ...]


def find_paths(
    roots: Sequence[Any],
    tensors: Sequence[Tensor],
    names: Collection[str],
    namespaces: Sequence[dict[str, Any]],
) -> list[AccessPath]:
    """Return a shortest path to each tensor from `roots` or a global in `namespaces`; () if there is none.

    `names` are the attributes and globals that the step reads.
    """
    paths: dict[int, AccessPath] = {id(roots): ()}
    queue: deque[Any] = deque([roots])
    visited, missing = [], {*map(id, tensors)}
    while queue and missing:
        visited.append(parent := queue.popleft())  # keeps the IDs of temporary objects unique
        children = [*_iterate_children(parent, names)]
        if parent is roots:
            children += [("global", (n, name), n[name]) for n in namespaces for name in names if name in n]
        for kind, key, child in children:
            if id(child) not in paths:
                paths[id(child)] = ((kind, key),) if kind == "global" else (*paths[id(parent)], (kind, key))
                missing.discard(id(child))
                queue.append(child)
    return [tuple(map(_register_getter, paths.get(id(tensor), ()))) for tensor in tensors]


def resolve_path(value: Any, path: AccessPath) -> Any:
    for kind, key in path:
        if kind == "global":
            value = getattr(constants, key)()
        else:
            value = value[key] if kind == "item" else getattr(value, key)
    return value


def _register_getter(access: tuple[str, Any]) -> tuple[str, Any]:
    """Dynamo reads a global of another frame only by running a function that has the same globals."""
    kind, key = access
    return (kind, register_constant(eval(f"lambda: {key[1]}", key[0]))) if kind == "global" else access


def _iterate_children(value: Any, names: Collection[str]) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from (("item", key, item) for key, item in items if type(key) in (int, str))
    attributes = [name for name in getattr(value, "__dict__", ()) if name in names]
    if isinstance(value, nn.Module):
        attributes += [name for table in MODULE_MEMBER_TABLES for name in vars(value)[table]]
    elif isinstance(value, functools.partial):
        attributes += ["func", "args", "keywords"]
    elif isinstance(value, types.MethodType):
        attributes = ["__self__", "__func__"]
    elif isinstance(value, types.CellType) and value != types.CellType():
        attributes = ["cell_contents"]
    elif isinstance(value, types.FunctionType):
        attributes += ["__closure__", "__defaults__", "__kwdefaults__"]
    yield from (("attribute", name, getattr(value, name, None)) for name in attributes)
