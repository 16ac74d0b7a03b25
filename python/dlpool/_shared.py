"""The process's shared pools."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dlpool._core import Buffer, Pool, device_name

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from dlpool._core import _Device, _Shape

_pools: dict[object, Pool] = {}
_limit: int | None = None


def get_pool(device: _Device = None) -> Pool:
    """Returns the process's shared pool for a device.

    The device is "host", "pinned", "cuda", "cuda:N", "opencl", "opencl:N", "opencl-pinned:N" or a
    `jax.Device`. The default is this thread's current device.
    """
    try:
        return _pools[device_name(None) if device is None else device]
    except (KeyError, TypeError):
        pass
    name = device_name(device)
    # Threads that race here all get the first pool; the others never held memory.
    pool = _pools.get(name) or _pools.setdefault(name, Pool(name, limit=_limit))
    if isinstance(device, str):  # A jax.Device would keep its backend alive.
        _pools[device] = pool
    return pool


def pools() -> list[Pool]:
    """The shared pools that exist."""
    return list(dict.fromkeys(_pools.copy().values()))


def limit_new_pools(limit: int | None) -> None:
    global _limit
    _limit = limit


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
