"""Nested tuples, lists and dicts of tensors. Unlike torch's, their structure is a plain, hashable tuple."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import Tensor

# None, LEAF, or a container's type, its keys (None for a sequence) and the structures of its items.
Structure = Any
LEAF = "Tensor"


def flatten_tree(tree: Any, leaves: list[Tensor], name: str) -> Structure:
    """Append the tensors of the argument `name` to `leaves`, and return its structure."""
    if isinstance(tree, Tensor):
        leaves.append(tree)
        return LEAF
    if tree is None:
        return None
    if isinstance(tree, (tuple, list)):
        return type(tree), None, tuple([flatten_tree(item, leaves, name) for item in tree])
    if type(tree) is dict or type(tree) is OrderedDict:
        return type(tree), tuple(tree), tuple([flatten_tree(item, leaves, name) for item in tree.values()])
    raise TypeError(
        f"Expected {name} to hold tensors and None in tuples, lists and dicts, got {type(tree).__name__}"
    )


def match_tree(tree: Any, structure: Structure, leaves: list[Tensor]) -> bool:
    """Append the tensors of `tree` in the order of `structure`; return False if it has another structure."""
    if structure is None:
        return tree is None
    if structure == LEAF:
        leaves.append(tree)
        return isinstance(tree, Tensor)
    _, keys, children = structure
    if keys is not None:
        if not isinstance(tree, dict) or set(tree) != set(keys):
            return False
        tree = [tree[key] for key in keys]
    if not isinstance(tree, (tuple, list)) or len(tree) != len(children):
        return False
    return all([match_tree(item, child, leaves) for item, child in zip(tree, children)])  # noqa: C419


def unflatten_tree(structure: Structure, leaves: Iterator[Any]) -> Any:
    """Build a tree, consuming as many `leaves` as it has."""
    if structure is None:
        return None
    if structure == LEAF:
        return next(leaves)
    cls, keys, children = structure
    items = [unflatten_tree(child, leaves) for child in children]
    if keys is not None:
        return cls(zip(keys, items))
    # A named tuple's own `__new__` is user code, which a guard would have to cover.
    return tuple.__new__(cls, items) if hasattr(cls, "_fields") else cls(items)
