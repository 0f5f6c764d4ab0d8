"""Generate a guard: a function that checks every Python value that a traced step could have read.

The builder follows only the attribute names that executed code mentions, starting from the cell and from
the globals that this code loads. It visits each object before the step can, so it can also snapshot the
object, or stop the step if using the object would have an irreversible effect. A guard follows paths from
the cell, not object identities, so a copy of a cell passes the original's guard.
"""

import contextlib
import contextvars
import enum
import functools
import logging
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gatework.compiler.frontend.tracer import UnsupportedCellError
from gatework.runtime import purity
from gatework.runtime.side_effects import MISSING, MUTABLE_CONTAINERS, Snapshot, read_variable
from gatework.torch_internals import GLOBAL_HOOK_TABLES, MODULE_HOOK_TABLES, MODULE_MEMBER_TABLES

Guard = Callable[[Any], list[Any] | None]  # returns the step's weights, or None if a check fails

_GUARD_SOURCE = """
def guard(cell):
    try:
        {}
    except (LookupError, AttributeError, TypeError, ValueError):
        return
"""
_MAX_CONTAINER_SIZE = 256  # checking more items costs more than recording one step
_MAX_ARRAY_BYTES = 1 << 16
_MAX_OBJECT_COUNT = 100_000
_VALUE_TYPES = frozenset({bool, int, float, complex, str, bytes, range, slice, torch.device})
_SINGLETON_TYPES = (type(None), type(...), enum.Enum, torch.dtype, torch.layout, torch.memory_format)
_SCALAR_BASES = (float, int, str, bytes, complex)
_SEQUENCE_BASES = (tuple, list, set, frozenset, deque)
# For each wrapper type, the attributes that its C code reads.
_WRAPPER_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.MethodWrapperType: ("__self__", "__name__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_MODELLED_BASES = (
    *(Tensor, types.SimpleNamespace, np.ndarray, np.generic, dict, types.MappingProxyType),
    *(*_SCALAR_BASES, *_SEQUENCE_BASES, *_WRAPPER_ATTRIBUTES, weakref.ref),
)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


@dataclass
class _Scope:
    """A namespace in which attribute names are looked up."""

    owner: Any
    values: Mapping[str, Any]  # as they were before the step
    expression: str | None  # evaluates to the namespace; None below an object that is not guarded
    shadows: Sequence[Any] = ()  # namespaces whose entries a new entry in this one would hide
    visited_names: set[str] = field(default_factory=set)


def _is_same_value(actual: Any, expected: Any) -> bool:
    return type(actual) is type(expected) and repr(actual) == repr(expected)  # repr separates -0.0 and NaN


class GuardBuilder:
    def __init__(self, cell: Any) -> None:
        self.snapshot = Snapshot()
        self.unguarded_read: str | None = None  # the first value found that the guard does not cover
        self.function_codes: set[int] = set()  # IDs of the code objects of the functions visited
        self.memoized_codes: set[int] = set()
        self.integers: set[int] = set()  # all that the step can have read
        self.local_modules: dict[int, nn.Module] = {}  # those that the step creates, by ID
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {"is_same_value": _is_same_value, "Tensor": Tensor}
        self._locals: dict[str, str] = {}
        self._visited: dict[int, tuple[Any, str | None]] = {}
        self._attribute_names: set[str] = set()
        self._scopes: list[_Scope] = []
        self._name_listeners: list[Callable[[str], None]] = []
        self._global_scopes: dict[int, _Scope] = {}
        self._namespace_expressions: dict[int, str | None] = {}  # of attribute dicts, by ID
        self._reflects_all = False
        self._visit(cell, "cell", "cell")
        for name in (
            "forward",
            "__call__",
            "__new__",
            "setup_context",
            "backward",
            "vjp",
        ):  # torch calls them
            self.add_attribute_name(name)

    def add_attribute_name(self, name: str) -> None:
        """Guard the attribute or closure variable `name` of every object visited so far, or later."""
        if name in self._attribute_names:
            return
        self._attribute_names.add(name)
        for listener in self._name_listeners[:]:
            listener(name)
        if name in ("__dict__", "__getattr__", "__getattribute__"):
            self.add_reflection()

    def add_global(self, namespace: dict[str, Any], name: str, attributes: Sequence[str]) -> None:
        """Guard a global variable. `attributes` are the attribute loads that directly follow its load."""
        if id(namespace) not in self._global_scopes:
            values = self.snapshot.add_namespace(namespace, is_shared=True)
            self._global_scopes[id(namespace)] = _Scope(namespace, values, self._add_constant(namespace))
        scope = self._global_scopes[id(namespace)]
        if name not in scope.values:
            self._require(f"{name!r} not in {scope.expression}")
            return self._visit(vars(sys.modules["builtins"]).get(name), None, name)
        value, expression = scope.values[name], f"{scope.expression}[{name!r}]"
        for attribute in attributes:  # the rest of a module that is only used as a prefix is irrelevant
            if type(value) is not types.ModuleType or not hasattr(value, attribute):
                break
            value, expression, name = getattr(value, attribute), f"{expression}.{attribute}", attribute
        return self._visit(value, expression, name)

    def list_global_namespaces(self) -> list[dict[str, Any]]:
        return [scope.owner for scope in self._global_scopes.values()]

    def add_library_function(self, owner: Any, name: str) -> None:
        """Guard against monkeypatching of a function of torch, which may be called but is not inspected."""
        if callable(function := getattr(owner, name, None)) and function is getattr(owner, name):
            self._require(f"{self._add_constant(owner)}.{name} is {self._add_constant(function)}")

    def add_import(self, module_name: str) -> None:
        for name in (module_name, module_name.partition(".")[0]):
            self._visit(sys.modules.get(name), f"{self._add_constant(sys.modules)}.get({name!r})", name)

    def add_module_call(self, module: nn.Module) -> None:
        """Guard the hooks of a module that the step calls."""
        _, variable = self._visited.get(id(module), (None, None))
        for table in GLOBAL_HOOK_TABLES:
            self._guard_hooks(table, self._add_constant(table))
        if id(module) in self.local_modules:
            return None
        if variable is None:
            return self.mark_unguarded(f"a `{type(module).__name__}`")
        for name in MODULE_HOOK_TABLES:
            self._guard_hooks(vars(module)[name], f"{self._bind(f'{variable}.__dict__')}[{name!r}]")
        return None

    def add_reflection(self, owner: Any = MISSING) -> None:
        """Guard all attributes of `owner`, or of all objects: the step computes an attribute's name."""
        self._reflects_all |= owner is MISSING
        owners = (owner, *(owner if isinstance(owner, type) else type(owner)).__mro__)
        for scope in self._scopes[:]:
            if owner is MISSING or any(scope.owner is candidate for candidate in owners):
                self._reflect(scope)

    def add_failed_lookup(self) -> None:
        """Guard the absence of attributes: the step handles an exception."""
        for scope in self._scopes:
            self._guard_keys(scope)

    def mark_unguarded(self, description: str) -> None:
        self.unguarded_read = self.unguarded_read or description

    def is_namespace_reachable(self, namespace: dict[str, Any]) -> bool:
        return bool(self._namespace_expressions.get(id(namespace)))

    def build_guard(self, weights: Iterable[Tensor], namespaces: Iterable[dict[str, Any]] = ()) -> Guard:
        """Return the guard. Its result holds `namespaces`, then those of `weights` that the cell reaches."""
        variables = [self._visited.get(id(weight), (None, None))[1] for weight in weights]
        if None in variables:
            self.mark_unguarded("a tensor that is not reachable from the cell")
        elif len(variables) > 1:  # newly tied weights
            self._require(f"len({{{', '.join(f'id({v})' for v in variables)}}}) == {len(variables)}")
        variables = [self._namespace_expressions[id(namespace)] for namespace in namespaces] + variables
        body = [*dict.fromkeys(self._lines), f"return [{', '.join(filter(None, variables))}]"]
        namespace = dict(self._constants)
        exec(compile(_GUARD_SOURCE.format("\n        ".join(body)), "<gatework guard>", "exec"), namespace)
        return namespace["guard"]

    def _require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return")

    def _bind(self, expression: str) -> str:
        """Return a local variable of the guard that holds the value of `expression`."""
        if expression not in self._locals:
            self._locals[expression] = f"v{len(self._locals)}"
            self._lines.append(f"{self._locals[expression]} = {expression}")
        return self._locals[expression]

    def _add_constant(self, value: Any) -> str:
        self._constants[f"c{id(value)}"] = value
        return f"c{id(value)}"

    def _add_identity(self, value: Any) -> str:
        """A library's wrapper of a closure is referenced weakly, because the closure can hold a model."""
        if (
            type(value) is types.FunctionType
            and hasattr(value, "__wrapped__")
            and "<locals>" in value.__qualname__
        ):
            return self._bind(f"{self._add_constant(weakref.ref(value))}()")
        return self._add_constant(value)

    def _guard_hooks(self, table: dict[int, Any], expression: str) -> None:
        self._visit(table, expression, "hooks") if table else self._require(f"not {expression}")

    def _guard_keys(self, scope: _Scope) -> None:
        if scope.expression:
            self._require(f"{self._bind(scope.expression)}.keys() == {self._add_constant(set(scope.values))}")

    def _visit(self, value: Any, expression: str | None, name: str) -> None:
        """Guard `value`, which the guard reaches by `expression` and the step by an attribute `name`."""
        cls = type(value)
        if cls in _VALUE_TYPES:
            if cls is int:
                self.integers.add(value)
            if expression:
                constant = self._add_constant(value)
                self._require(f"(value := {expression}) is {constant} or is_same_value(value, {constant})")
            return
        if id(value) in self._visited:
            if expression and (variable := self._visited[id(value)][1]):
                self._require(f"{expression} is {variable}")
            elif expression:  # first visited as a builtin, or below an unguarded object
                self._require(f"{expression} is {self._add_constant(value)}")
            return
        is_library_function = cls is types.FunctionType and not purity.is_user_module(
            value.__globals__.get("__name__")
        )
        owner = getattr(value, "__self__", None) if cls is types.BuiltinFunctionType else None
        is_constant = (
            isinstance(value, (type, types.ModuleType, *purity.NUMPY_FUNCTION_TYPES, *_SINGLETON_TYPES))
            or cls in (object, types.MethodDescriptorType, types.WrapperDescriptorType)
            or (cls is types.BuiltinFunctionType and isinstance(owner, types.ModuleType | None))
            or is_library_function
        )
        variable = expression and (self._add_identity(value) if is_constant else self._bind(expression))
        self._visited[id(value)] = value, variable
        if is_constant and expression not in (None, variable):
            self._require(f"{expression} is {variable}")
        elif variable and not is_constant:  # export replaces parameters with fake tensors
            is_tensor = isinstance(value, Tensor)
            cls_constant = self._add_constant(cls)
            self._require(
                f"type({variable}) is {cls_constant}" + f" or isinstance({variable}, Tensor)" * is_tensor
            )

        if purity.is_stateful(value):
            reason = f"it uses `{name}` ({cls.__name__}), an iterator, random generator or stream"
            hint = "Pass per-step values as inputs, and draw random numbers with torch's default generator."
            raise UnsupportedCellError(reason, hint=hint)
        if len(self._visited) > _MAX_OBJECT_COUNT:
            self.mark_unguarded(f"more than {_MAX_OBJECT_COUNT} objects")
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, types.ModuleType):
            self._visit_python_module(value)
        elif cls is types.FunctionType and not is_library_function:
            self._visit_function(value, variable)
        elif cls is types.BuiltinFunctionType and not is_constant:
            self._visit(value.__name__, variable and f"{variable}.__name__", name)
            self._visit(owner, variable and f"{variable}.__self__", name)
        elif not is_constant:
            self._visit_instance(value, variable, name)
        elif isinstance(value, enum.Enum):
            if purity.is_user_module(cls.__module__):
                self._visit(cls, self._add_constant(cls), name)
                self._visit(value._value_, variable and f"{variable}._value_", name)
                self._visit_attributes(value, variable)
        elif callable(value):
            if not purity.is_pure(value):
                self.mark_unguarded(f"the result of `{getattr(value, '__name__', value)}`")
            if is_library_function and (wrapped := getattr(value, "__wrapped__", None)):  # `@torch.no_grad()`
                self._visit(wrapped, variable and f"{variable}.__wrapped__", name)

    def _visit_class(self, cls: type) -> None:
        is_inspected = purity.is_user_module(cls.__module__) or purity.is_layer_module(cls.__module__)
        if cls is nn.Module:
            return
        if purity.is_native_class(cls) or not is_inspected:
            if not purity.is_pure(cls):
                self.mark_unguarded(f"a `{cls.__qualname__}`")
            return
        namespace = f"{self._add_constant(vars(cls))}"  # a live view
        self._require(f"len({namespace}) == {len(vars(cls))}")  # a new attribute could hide one that was read
        self._add_scope(_Scope(cls, self.snapshot.add_namespace(cls, is_shared=True), namespace))
        for base in (*cls.__bases__, type(cls)):
            self._visit(base, self._add_constant(base), base.__name__)

    def _visit_python_module(self, module: types.ModuleType) -> None:
        if type(module) is not types.ModuleType:
            self.mark_unguarded(f"the module `{module.__name__}`")
        values = self.snapshot.add_namespace(vars(module), is_shared=True)
        self._add_scope(_Scope(module, values, self._add_constant(vars(module))))

    def _visit_function(self, function: types.FunctionType, variable: str | None) -> None:
        code = function.__code__
        self.function_codes.add(id(code))
        if variable:
            self._require(f"{variable}.__code__ is {self._add_constant(code)}")
            self._require(f"{variable}.__globals__ is {self._add_constant(function.__globals__)}")
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._visit(getattr(function, name), variable and f"{variable}.{name}", code.co_name)
        cells = {name: index for index, name in enumerate(code.co_freevars)}

        def visit_cell(name: str) -> None:
            if name in cells and function.__closure__:
                cell = function.__closure__[cells[name]]
                self._visit_variable(
                    cell, name, variable and f"{variable}.__closure__[{cells[name]}].cell_contents"
                )

        self._add_name_listener(visit_cell)
        self._add_instance_scope(function, variable, ())

    def _visit_variable(self, owner: Any, name: str, expression: str | None) -> None:
        self.snapshot.add_variable(owner, name)
        if (value := read_variable(owner, name)) is MISSING:
            self.mark_unguarded(f"the unbound variable `{name}`")
        else:
            self._visit(value, expression, name)

    def _visit_instance(self, value: Any, variable: str | None, name: str) -> None:
        cls = type(value)

        def visit_part(part: Any, template: str) -> None:
            self._visit(part, variable and template.format(variable), name)

        if cls.__name__ in ("_tuplegetter", "member_descriptor", "getset_descriptor"):
            return  # the instance's own fields are guarded
        if isinstance(value, logging.Logger):  # the step would otherwise fill its cache of enabled levels
            for level in logging.getLevelNamesMapping().values():
                value.isEnabledFor(level)
        native_base: Any = next(base for base in cls.__mro__ if purity.is_native_class(base))
        if not issubclass(native_base, _MODELLED_BASES) and native_base not in (object, Tensor.__base__):
            self._visit_opaque(value)
        elif cls is not native_base and (
            not isinstance(value, Tensor) or purity.is_user_module(cls.__module__)
        ):
            self._visit(cls, self._add_constant(cls), name)
        if isinstance(value, MUTABLE_CONTAINERS):
            self.snapshot.add_container(value, name)

        if isinstance(value, dict | types.MappingProxyType):
            base = self._add_constant(native_base)
            items = [*native_base.keys(value), *native_base.values(value)]
            self._visit_items(
                items, variable and f"[*{base}.keys({variable}), *{base}.values({variable})]", name
            )
            if hasattr(native_base, "default_factory"):
                visit_part(value.default_factory, "{}.default_factory")  # type: ignore[union-attr]
        elif isinstance(value, _SEQUENCE_BASES):
            expression = variable and f"[*{self._add_constant(native_base)}.__iter__({variable})]"
            self._visit_items([*native_base.__iter__(value)], expression, name)
        elif isinstance(value, np.ndarray | np.generic):
            if value.nbytes > _MAX_ARRAY_BYTES or value.dtype.hasobject:
                self.mark_unguarded(f"the array `{name}`")
            elif variable:
                content = self._add_constant((value.shape, value.dtype, value.tobytes()))
                self._require(f"({variable}.shape, {variable}.dtype, {variable}.tobytes()) == {content}")
        elif isinstance(value, _SCALAR_BASES):
            visit_part(
                native_base.__getnewargs__(value)[0], f"{native_base.__name__}.__getnewargs__({{}})[0]"
            )
        elif isinstance(value, weakref.ref):
            visit_part(value(), "{}()")
        for attribute in _WRAPPER_ATTRIBUTES.get(native_base, ()):
            visit_part(getattr(value, attribute), f"{{}}.{attribute}")

        if cls is not types.MethodType:  # it forwards attribute lookups to its function
            self._visit_attributes(value, variable)

    def _visit_attributes(self, value: Any, variable: str | None) -> None:
        classes = [vars(base) for base in type(value).__mro__ if not purity.is_native_class(base)]
        if isinstance(value, Tensor):
            classes = []
        slots = {
            n for c in classes for n, member in c.items() if isinstance(member, types.MemberDescriptorType)
        }

        def visit_slot(name: str) -> None:
            if name in slots:
                self._visit_variable(value, name, variable and f"{variable}.{name}")

        self._add_name_listener(visit_slot)
        tables = [vars(value)[name] for name in MODULE_MEMBER_TABLES] if isinstance(value, nn.Module) else []
        self._add_instance_scope(value, variable, classes)
        for name, table in zip(MODULE_MEMBER_TABLES, tables):
            expression = variable and f"{self._bind(f'{variable}.__dict__')}[{name!r}]"
            self._namespace_expressions[id(table)] = expression
            self._add_scope(_Scope(value, self.snapshot.add_namespace(table, is_shared=False), expression))
        if isinstance(value, types.SimpleNamespace):  # its comparison reads all attributes
            self.add_reflection(value)

    def _visit_opaque(self, value: Any) -> None:
        cls = type(value)
        self.mark_unguarded(f"a `{cls.__qualname__}`")
        if hasattr(cls, "cache_info") and hasattr(value.__wrapped__, "__code__"):
            self.memoized_codes.add(id(value.__wrapped__.__code__))
        if cls is contextvars.ContextVar:
            with contextlib.suppress(LookupError):
                self._visit(value.get(), None, value.name)

        def check_method(name: str) -> None:
            if name in purity.MUTATING_METHODS and hasattr(cls, name):
                raise UnsupportedCellError(f"it calls `{cls.__name__}.{name}`, which changes that object")

        self._add_name_listener(check_method)

    def _visit_items(self, items: list[Any], expression: str | None, name: str) -> None:
        if len(items) > _MAX_CONTAINER_SIZE:
            self.mark_unguarded(f"the large container `{name}`")
            expression = None
        if variable := expression and self._bind(expression):
            self._require(f"len({variable}) == {len(items)}")
        for index, item in enumerate(items):
            self._visit(item, variable and f"{variable}[{index}]", name)

    def _add_instance_scope(self, value: Any, variable: str | None, shadows: Sequence[Any]) -> None:
        if type(value).__dictoffset__ or isinstance(value, threading.local):
            namespace = vars(value)
            values = self.snapshot.add_namespace(namespace, is_shared=False)
            expression = self._namespace_expressions[id(namespace)] = variable and f"{variable}.__dict__"
            self._add_scope(_Scope(value, values, expression, shadows))

    def _add_scope(self, scope: _Scope) -> None:
        self._scopes.append(scope)
        self._add_name_listener(functools.partial(self._visit_name, scope))
        if self._reflects_all:
            self._reflect(scope)

    def _add_name_listener(self, listener: Callable[[str], None]) -> None:
        self._name_listeners.append(listener)
        for name in sorted(self._attribute_names):
            listener(name)

    def _visit_name(self, scope: _Scope, name: str) -> None:
        if name in scope.visited_names:
            return
        scope.visited_names.add(name)
        if name in scope.values:
            self._visit(
                scope.values[name], scope.expression and f"{self._bind(scope.expression)}[{name!r}]", name
            )
        elif scope.expression and any(name in namespace for namespace in scope.shadows):
            self._require(f"{name!r} not in {self._bind(scope.expression)}")

    def _reflect(self, scope: _Scope) -> None:
        module_name = scope.owner.__name__ if isinstance(scope.owner, types.ModuleType) else None
        if module_name == "torch" or purity.is_pure_module(module_name):
            return  # `getattr(torch, self.activation)`
        self._guard_keys(scope)
        for name in scope.values:
            if not name.startswith("__") and name not in _MODULE_INTERNALS and name != "_abc_impl":
                self._visit_name(scope, name)
                if isinstance(scope.values[name], types.MemberDescriptorType):
                    self.add_attribute_name(name)
