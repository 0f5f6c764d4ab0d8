"""Detect and undo the changes that a traced step makes to Python objects."""

import array
import contextlib
import copy
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import CellType
from typing import Any, NamedTuple

import numpy as np

MISSING: Any = type("Missing", (), {})()
MUTABLE_CONTAINERS = (dict, list, set, deque, bytearray, array.array, np.ndarray)


def read_variable(owner: Any, name: str) -> Any:
    """Return a closure variable or a slot of `owner`, or `MISSING` if it is unbound."""
    try:
        return owner.cell_contents if isinstance(owner, CellType) else getattr(owner, name)
    except (ValueError, AttributeError):
        return MISSING


class Assignment(NamedTuple):
    """An instance attribute or buffer that a step has rebound."""

    namespace: dict[str, Any]
    name: str
    value: Any
    previous_value: Any


@contextlib.contextmanager
def preserve_attributes(attributes: Iterable[tuple[dict[str, Any], str]]) -> Iterator[None]:
    """Restore each (namespace, name) on exit."""
    saved = [(namespace, name, namespace.get(name, MISSING)) for namespace, name in attributes]
    try:
        yield
    finally:
        for namespace, name, value in saved:
            if namespace.get(name, MISSING) is not value:
                write_variable(namespace, name, value)


class Snapshot:
    """Shallow copies of mutable objects, each taken before the step could reach the object."""

    def __init__(self) -> None:
        self._namespaces: list[tuple[Any, dict[str, Any], bool]] = []
        self._containers: list[tuple[Any, Any, str]] = []
        self._variables: list[tuple[Any, str, Any]] = []

    def add_namespace(self, namespace: Any, is_shared: bool) -> Mapping[str, Any]:
        """Copy a class's attributes or an attribute dict, and return the copy.

        Other threads and imports also write to a shared namespace, so only the names that the step assigns
        are compared there.
        """
        saved = dict(vars(namespace) if isinstance(namespace, type) else namespace)
        self._namespaces.append((namespace, saved, is_shared))
        return saved

    def add_container(self, container: Any, name: str) -> None:
        saved = _list_items(container) if _holds_objects(container) else copy.copy(container)
        self._containers.append((container, saved, name))

    def add_variable(self, owner: Any, name: str) -> None:
        self._variables.append((owner, name, read_variable(owner, name)))

    def get_container_ids(self) -> set[int]:
        return {id(container) for container, *_ in self._containers}

    def list_assignments(self) -> list[Assignment]:
        return [
            Assignment(namespace, name, value, saved.get(name, MISSING))
            for namespace, saved, is_shared in self._namespaces
            if not is_shared
            for name, value in namespace.items()
            if value is not saved.get(name, MISSING)
        ]

    def restore(self, assigned_names: Collection[str]) -> list[str]:
        """Undo all changes, and return the names of the attributes and variables that had changed."""
        changed = []
        for namespace, saved, is_shared in self._namespaces:
            current = vars(namespace) if isinstance(namespace, type) else namespace
            for name in assigned_names if is_shared else [*{**current, **saved}]:
                if current.get(name, MISSING) is not (value := saved.get(name, MISSING)):
                    changed.append(name)
                    write_variable(namespace, name, value)
        for owner, name, value in self._variables:
            if read_variable(owner, name) is not value:
                changed.append(name)
                write_variable(owner, "cell_contents" if isinstance(owner, CellType) else name, value)
        return changed + [name for *pair, name in self._containers if _restore_container(*pair)]


def write_variable(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        owner.pop(name) if value is MISSING else owner.update({name: value})
    else:
        delattr(owner, name) if value is MISSING else setattr(owner, name, value)


def _holds_objects(container: Any) -> bool:
    return isinstance(container, dict | list | set | deque)


def _get_builtin_base(container: Any) -> Any:
    """A subclass's own methods could have side effects."""
    return next(base for base in type(container).__mro__ if base.__module__ in ("builtins", "collections"))


def _list_items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for item in _get_builtin_base(container).items(container) for part in item]
    return list(_get_builtin_base(container).__iter__(container))


def _restore_container(container: Any, saved: Any) -> bool:
    """Return whether `container` had changed."""
    if not _holds_objects(container):
        if changed := np.asarray(container).tobytes() != np.asarray(saved).tobytes():
            container[... if isinstance(container, np.ndarray) else slice(None)] = saved
        return changed
    if [*map(id, _list_items(container))] == [*map(id, saved)]:
        return False
    base = _get_builtin_base(container)
    base.clear(container)
    if isinstance(container, dict):
        base.update(container, dict(zip(saved[::2], saved[1::2])))
    else:
        (base.update if isinstance(container, set) else base.extend)(container, saved)
    return True
