"""Values into and out of buffers, with NumPy's rules.

NumPy is imported on first use, so that under `dlpool run` a program can still configure it first.
"""

from __future__ import annotations

from contextlib import suppress
from math import prod
from typing import TYPE_CHECKING, Any

from dlpool import _args, _core, _opencl
from dlpool._core import Buffer, Export, Pool
from dlpool._locks import lock_for
from dlpool._shared import get_pool

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

DLPACK_CUDA = 2
DEFAULT_STREAM = 1
# Smaller downloads land in ordinary arrays, which need no fence before their memory is reused.
PINNED_DOWNLOAD_BYTES = 1 << 20


def on_gpu(buf: Buffer) -> bool:
    return buf.device.startswith("cuda")


def on_opencl(x: object) -> bool:
    return isinstance(x, Buffer) and x.device.startswith("opencl:")


def is_addressable(buf: Buffer) -> bool:
    """Whether the host reads and writes a buffer where it lies."""
    if buf.device == "host":
        return True
    return _core.opencl_offloads(buf.pool) if on_opencl(buf) else not on_gpu(buf)


def staging_pool(x: object) -> Pool:
    """Where the values of a device's array pass through the host."""
    return get_pool("host" if on_opencl(x) else "pinned")


def check_readable(buf: Buffer) -> None:
    if buf.is_frozen and on_gpu(buf):
        raise BufferError(
            "this buffer's contents now belong to JAX, which may overwrite a donated array on a "
            "GPU. Use the array that to_jax() returned; to_jax(copy=True) would have kept both."
        )


def _array_over(buf: Buffer, export: Export) -> NDArray[Any]:
    import numpy as np

    memory = _core.Mapped(export) if buf.device != "host" and on_opencl(buf) else export
    return np.ndarray(buf.shape, buf.dtype, memory)  # type: ignore[arg-type, unused-ignore]


def lend(buf: Buffer, *, writable: bool) -> NDArray[Any]:
    """Returns a view for other code, which may hand pinned memory to any stream."""
    return _array_over(buf, buf._lend(writable))


def _borrow(buf: Buffer, *, writable: bool) -> NDArray[Any]:
    """Returns a view for use within one of our own calls."""
    buf.synchronize()
    return _array_over(buf, buf._export(writable))


def numpy(self: Buffer) -> NDArray[Any]:
    """Returns the contents as a NumPy array.

    On the host this is a view, which keeps the block in use, and is read-only once the buffer is
    frozen. From a CUDA or OpenCL device it is a read-only copy.
    """
    return lend(self, writable=True) if is_addressable(self) else download(self)


def download(x: Any) -> NDArray[Any]:
    if x.nbytes < PINNED_DOWNLOAD_BYTES:
        array = _borrow(asarray(staging_pool(x), x), writable=False).copy()
        array.flags.writeable = False
        return array
    return lend(asarray(staging_pool(x), x), writable=False)


def to_array(
    self: Buffer, dtype: DTypeLike | None = None, copy: bool | None = None
) -> NDArray[Any]:
    import numpy as np

    copy = _args.choice("copy", copy)
    if copy is False and not is_addressable(self):
        raise ValueError(f"a buffer on {self.device} cannot become a NumPy array without a copy")
    return np.array(numpy(self), dtype, copy=copy)


def asarray(self: Pool, x: Any, dtype: DTypeLike | None = None, **keywords: Any) -> Buffer:
    """Returns a copy of an array in a new buffer. The keywords are those of `alloc`.

    It takes whatever `numpy.asarray` does, in any layout, and buffers and arrays on a GPU.
    """
    import numpy as np

    if isinstance(x, Buffer):
        check_readable(x)
    elif isinstance(x, bytes):
        x = np.frombuffer(x, np.uint8)
    elif not isinstance(x, np.ndarray) and not is_cuda_array(x):
        x = np.asarray(_opencl.to_host(x), None if dtype is None else self.empty(0, dtype).dtype)
    if dtype is None:
        dtype = x.dtype if x.dtype.isnative else x.dtype.newbyteorder()
    buf = self.empty(x.shape, dtype, **keywords)
    try:
        write(buf, ..., x)
    except BaseException:
        buf.release()
        raise
    return buf


def write(self: Buffer, key: Any, value: Any) -> None:
    """Writes as `array[key] = value` does in NumPy. The data has been read when this returns."""
    if self.is_frozen:
        raise BufferError(
            "this buffer is read-only, because to_jax() has shared it with JAX. "
            "Take a new one from the pool for each batch."
        )
    # No local variable holds an export: the traceback of an error would keep it alive.
    whole = key is ... or (type(key) is slice and key == slice(None) and self.ndim > 0)
    if whole and _copy_bytes(self, value):
        return
    if isinstance(value, bytes):
        self[key] = memoryview(value)
    elif isinstance(value, Buffer):
        source = value if is_addressable(value) else staging_pool(value).asarray(value)
        self[key] = _borrow(source, writable=False)
    elif is_addressable(self):
        _borrow(self, writable=True)[key] = _opencl.to_host(value)
    else:
        _write_staged(self, key, value)


def _write_staged(buf: Buffer, key: Any, value: Any) -> None:
    """Lets NumPy apply its rules on the host, and uploads the result."""
    run = _contiguous_run(buf, key)
    offset, shape = run or (0, buf.shape)
    with staging_pool(buf).empty(shape, buf.dtype) as staged:
        if run:
            staged[...] = value
        # A scattered write reads, changes and writes back, which must not undo another thread's.
        with lock_for("partial writes"):
            if not run:
                staged[...] = buf
                staged[key] = value
            _copy(buf, staged._export(False), from_gpu=False, offset=offset)


def _contiguous_run(buf: Buffer, key: Any) -> tuple[int, tuple[int, ...]] | None:
    """The offset and shape of what `key` selects, if that is one run of bytes."""
    import numpy as np

    parts = key if type(key) is tuple else (key,)
    plain = (int, np.integer, slice, type(...), type(None))
    if any(not isinstance(part, plain) or isinstance(part, bool) for part in parts):
        return None
    parts = parts if any(part is ... for part in parts) else (*parts, ...)
    shape = np.broadcast_to(0, buf.shape)[parts].shape
    # The key is good, and only computes addresses, so this array needs no memory behind it.
    strides = [prod(buf.shape[axis + 1 :]) for axis in range(buf.ndim)]
    whole = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), buf.shape, strides)
    part = whole[parts]
    first = part.ctypes.data - whole.ctypes.data if part.size else 0
    return (first * buf.dtype.itemsize, shape) if part.flags.c_contiguous else None


def is_cuda_array(x: Any) -> bool:
    """Whether this is another library's array on one GPU."""
    import numpy as np

    if isinstance(getattr(x, "dtype", None), np.dtype):
        with suppress(AttributeError, BufferError):
            return bool(x.__dlpack_device__()[0] == DLPACK_CUDA)
    return False


def _copy(buf: Buffer, source: object, *, from_gpu: bool, offset: int = 0) -> None:
    """Only a copy between a GPU and the host needs the pinned pool, and so a driver."""
    staging = get_pool("pinned") if on_gpu(buf) != from_gpu else None
    try:
        _core.copy(buf._export(True), source, staging, offset)
    finally:
        del source  # It may be an export, which the traceback of an error would keep alive.


def _copy_bytes(buf: Buffer, value: Any) -> bool:
    """Copies the value if its bytes are just what the buffer should hold, and says if it did."""
    import numpy as np

    if getattr(value, "shape", None) != buf.shape or getattr(value, "dtype", None) is None:
        return False
    if isinstance(value, np.ndarray):
        if value.dtype != buf.dtype or not value.flags.c_contiguous:
            return False
        _copy(buf, value, from_gpu=False)
    elif isinstance(value, Buffer) and value.dtype == buf.dtype:
        check_readable(value)
        _copy(buf, value._export(False), from_gpu=on_gpu(value))
    elif is_cuda_array(value) and value.dtype == buf.dtype:
        return _copy_cuda_array(buf, value)
    else:
        return False
    return True


def _copy_cuda_array(buf: Buffer, value: Any) -> bool:
    home = f"cuda:{value.__dlpack_device__()[1]}"
    if on_gpu(buf) and buf.device != home:
        # A producer can make its data ready only for a stream of its own device.
        buf[...] = get_pool(home).asarray(value)
        return True
    try:
        capsule = value.__dlpack__(stream=buf.stream if on_gpu(buf) else DEFAULT_STREAM)
        _copy(buf, capsule, from_gpu=True)
    except BufferError:  # It is not in C order.
        return False
    return True
