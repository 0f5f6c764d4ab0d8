"""Validation of the tools' settings."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from gatework.errors import InputError


def validate_range(name: str, value: Any, minimum: float, maximum: float, integer: bool = True) -> Any:
    """Return `value`, a Python or NumPy number, as an int or float. Raise InputError if out of range."""
    if not (isinstance(value, Integral if integer else Real) and minimum <= value <= maximum):  # type: ignore[operator]
        expected = "an integer" if integer else "a number"
        raise InputError(f"{name} cannot be {value!r}. Give {expected} from {minimum:,} to {maximum:,}.")
    return int(value) if integer else float(value)  # type: ignore[call-overload]


def validate_choice[T](name: str, value: T, choices: Collection[T]) -> T:
    """Return `value`. Raise InputError if it is not one of `choices`."""
    if value not in list(choices):
        raise InputError(f"{name} cannot be {value!r}. Choose {', '.join(map(str, choices))}.")
    return value


def get_field_types(dataclass_type: Any) -> dict[str, Any]:
    """Return the type of each field of a dataclass, by name."""
    return {field.name: field.type for field in fields(dataclass_type)}


def validate_settings(
    settings: Mapping[str, Any], types: Mapping[str, type], constraints: Mapping[str, Collection[Any]]
) -> dict[str, Any]:
    """Validate the names, types and values of `settings`.

    Args:
        settings: Values by name. None means that the setting is not given.
        types: The type of every valid setting: bool, int, float or str.
        constraints: `(minimum, maximum)` for each number, and the choices for a str that has any.

    Returns:
        The settings that are not None, each converted to its type.

    Raises:
        InputError: A name is unknown, or a value has the wrong type or violates its constraint.
    """
    validated = {}
    for name, value in settings.items():
        if value is None:
            continue
        if name not in types:
            suggestions = get_close_matches(name, types) or types
            raise InputError(f"There is no setting {name!r}. Try {', '.join(suggestions)}.")
        if types[name] is bool:
            validated[name] = bool(validate_choice(name, value, (True, False)))
        elif types[name] is str:
            validated[name] = validate_choice(name, value, constraints.get(name, [value]))
        else:
            minimum, maximum = constraints[name]
            validated[name] = validate_range(name, value, minimum, maximum, integer=types[name] is int)
    return validated
