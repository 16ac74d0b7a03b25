"""The protocols through which other libraries take hold of a buffer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dlpool import _args, _jax_cuda
from dlpool._arrays import (
    DEFAULT_STREAM,
    DLPACK_CUDA,
    check_readable,
    on_gpu,
    on_opencl,
    staging_pool,
)
from dlpool._core import Buffer, Export

CPU = (1, 0)
CUDA_HOST = (3, 0)
DLPACK_OPENCL = 4
READ_ONLY, IS_COPIED = 1, 2


def dlpack_device(self: Buffer) -> tuple[int, int]:
    """Returns DLPack's device type and index. Pinned memory counts as the CPU's, which every
    consumer accepts."""
    kind = DLPACK_CUDA if on_gpu(self) else DLPACK_OPENCL if on_opencl(self) else None
    return CPU if kind is None else (kind, int(self.device.partition(":")[2]))


def dlpack(
    self: Buffer,
    /,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> object:
    """Returns a DLPack capsule, which shares the block and keeps it in use.

    On a GPU, `stream` waits for the buffer's pending work, and the block is not reused until that
    stream has finished with it. The capsule of a frozen buffer is read-only, or a copy if it has
    no version to say so.
    """
    stream = None if stream is None else _args.integer("stream", stream)
    copy = _args.choice("copy", copy)
    if stream == 0 or (self.stream is None and stream not in (None, -1)):
        raise ValueError(f"DLPack does not allow stream={stream} for a buffer on {self.device}")
    check_readable(self)
    versioned = max_version is not None and _args.pair("max_version", max_version)[0] >= 1
    own = dlpack_device(self)
    device = own if dl_device is None else _args.pair("dl_device", dl_device)
    if device not in (own, CPU, CUDA_HOST if self.device == "pinned" else CPU):
        raise BufferError(f"cannot export a buffer on {self.device} to DLPack device {device}")

    if device[0] == DLPACK_OPENCL:
        raise BufferError(
            f"a buffer on {self.device} has no capsule of its own: use to_pyopencl(), or ask for a "
            'copy on the CPU, as with np.from_dlpack(buf, device="cpu")'
        )

    downloads = device == CPU != own
    if copy is False and downloads:
        raise BufferError(f"a buffer on {self.device} cannot reach the CPU without a copy")
    unmarked = self.is_frozen and not versioned
    if copy is False and unmarked:
        raise BufferError("this buffer is read-only, which a capsule without a version cannot say")
    copies = bool(copy) or downloads or unmarked
    source = self
    if copies:
        source = staging_pool(self).asarray(self) if downloads else duplicate(self)
    hold = export_to(source, stream)
    flags = IS_COPIED * copies | READ_ONLY * (not hold.writable)
    return hold.capsule(device, flags if versioned else None)


def duplicate(buf: Buffer) -> Buffer:
    return buf.pool.asarray(buf, stream=buf.stream if on_gpu(buf) else None, tag=buf.tag)


def export_to(buf: Buffer, stream: int | None) -> Export:
    """Returns a hold for a DLPack consumer, with the contents ready in the order of its stream."""
    if not on_gpu(buf):
        return buf._lend(True)
    hold = buf._export(True)
    if stream is None or stream == -1:
        if stream is None:
            hold.ready_for(DEFAULT_STREAM, uses=False)
        hold.used_on(None)
        return hold
    jax_device = _jax_cuda.owner_of(stream, dlpack_device(buf)[1])
    hold.ready_for(stream, uses=jax_device is None)
    if jax_device is not None and jax_device.proxy is not None:
        jax_device.fence(buf.pool, jax_device.proxy)
        hold.used_on(jax_device.proxy)
    return hold


def cuda_array_interface(self: Buffer) -> dict[str, Any]:
    """The CUDA array interface. It has no release, so reading it keeps the block in use, as if
    written to, for as long as this object lives."""
    if not on_gpu(self):
        raise AttributeError(f"a buffer on {self.device} has no __cuda_array_interface__")
    if self.dtype.type.__module__ != "numpy":
        raise AttributeError(f"__cuda_array_interface__ cannot describe {self.dtype}: use DLPack")
    check_readable(self)
    self._export_for_life()
    return {
        "version": 3,
        "data": (self.ptr, False),
        "shape": self.shape,
        "strides": None,
        "typestr": self.dtype.str,
        "stream": None,
    }


@contextmanager
def locked(self: Buffer) -> Iterator[int]:
    """Holds a user lock for the time of a `with` block, and gives the address. If the
    buffer is frozen, only read through it."""
    ptr, hold = self.ptr, self._export(False)
    hold.open_scope()
    try:
        yield ptr
    finally:
        hold.close_scope()
        del hold
