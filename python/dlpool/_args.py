"""Checks of arguments that Python would take in silence, or refuse without naming them."""

from operator import index
from typing import Any


def wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {expected}, not {type(value).__name__}")


def integer(name: str, value: Any) -> int:
    try:
        return index(value)
    except TypeError:
        raise wrong_type(name, "an integer", value) from None


def pair(name: str, value: Any) -> tuple[int, int]:
    try:
        first, second = value
        return index(first), index(second)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a pair of integers, not {value!r}") from None


def choice(name: str, value: Any) -> bool | None:
    """True, False or None; NumPy's booleans, 1 and 0 count too."""
    if value is None or value is True or value is False:
        return value
    if getattr(value, "ndim", 0) == 0 and value in (0, 1):
        return bool(value)
    raise wrong_type(name, "True, False or None", value)
