"""CuPy's device and pinned memory from the shared pools."""

from collections.abc import Callable
from typing import Any

import cupy

from dlpool._core import Buffer, OutOfMemoryError, get_pool


def prepare() -> Callable[[], None]:
    """Touches no driver: the program may yet fork, or set CUDA_VISIBLE_DEVICES."""
    return _install


def _install() -> None:
    cupy.cuda.set_allocator(_device_memory)
    cupy.cuda.set_pinned_memory_allocator(_pinned_memory)


def _alloc(device: str, size: int) -> Buffer:
    pool = get_pool(device)
    try:
        return pool._alloc_for_cupy(size, cupy.cuda.get_current_stream().ptr)
    except OutOfMemoryError as error:
        # CuPy catches its own kind, for example to try an algorithm that needs less memory.
        held = pool.stats().lock_bytes
        raise cupy.cuda.memory.OutOfMemoryError(size, held, pool.limit or 0) from error


def _device_memory(size: int) -> Any:
    index = cupy.cuda.runtime.getDevice()
    buf = _alloc(f"cuda:{index}", size)
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(buf.ptr, size, buf, index), 0)


def _pinned_memory(size: int) -> Any:
    return cupy.cuda.PinnedMemoryPointer(_alloc("pinned", size), 0)
