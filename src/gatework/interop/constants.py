"""Pass Python objects out of functions that Dynamo treats as constant, which may return only plain values."""

from types import ModuleType

constants = ModuleType("constants")  # Dynamo reads a module's attributes one by one, but copies a dict once


def register_constant(value: object) -> str:
    """Return the name of the attribute of `constants` that now holds `value`."""
    name = f"object_{id(value)}"
    setattr(constants, name, value)
    return name
