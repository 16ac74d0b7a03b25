"""The process's shared pools."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dlpool._core import Buffer, Pool, pools_by_name
from dlpool._core import get_pool as get_pool
from dlpool._core import limit_new_pools as limit_new_pools

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from dlpool._core import _Device, _Shape


def pools() -> list[Pool]:
    """The shared pools that exist."""
    return list(dict.fromkeys(pools_by_name().copy().values()))


def empty(shape: _Shape, dtype: DTypeLike, *, device: _Device = None, **keywords: Any) -> Buffer:
    """Returns a buffer from the device's shared pool. Its contents are undefined."""
    return get_pool(device).empty(shape, dtype, **keywords)


def zeros(shape: _Shape, dtype: DTypeLike, *, device: _Device = None, **keywords: Any) -> Buffer:
    """Returns a buffer from the device's shared pool in which every byte is zero."""
    return get_pool(device).zeros(shape, dtype, **keywords)


def asarray(
    x: object, dtype: DTypeLike | None = None, *, device: _Device = None, **keywords: Any
) -> Buffer:
    """Returns a copy of an array in a buffer from the device's shared pool."""
    return get_pool(device).asarray(x, dtype, **keywords)
