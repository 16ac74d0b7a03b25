"""The methods of `Pool` and `Buffer` that are written in Python.

They are set on the native classes, because subclasses would slow every allocation down.
"""

from dlpool import _arrays, _blocks, _exports, _jax, _opencl, _pickling, _share, _stats
from dlpool._core import Buffer, Pool


def _describe_pool(self: Pool) -> str:
    stats = self.stats()
    return (
        f"<dlpool.Pool on {self.device}: {stats.lock_bytes:,} bytes in {stats.lock_buffers:,} "
        f"blocks, {stats.reserved_bytes:,} reserved{', debug' if self.debug else ''}>"
    )


def _describe_buffer(self: Buffer) -> str:
    details = ["released"]
    if not self.is_released:
        marks = {"frozen": self.is_frozen, "locked": self.is_locked, "shared": self.is_shared}
        details = [f"at {self._address:#x}", *(name for name in marks if marks[name])]
        details += [] if self.tag is None else [f"tag {self.tag!r}"]
    return f"<dlpool.Buffer {self.dtype}{list(self.shape)} on {self.device}, {', '.join(details)}>"


def _extend(cls: type, **members: object) -> None:
    for name, member in members.items():
        setattr(cls, name, member)


_extend(
    Pool,
    __call__=_opencl.allocate,
    __repr__=_describe_pool,
    asarray=_arrays.asarray,
    context=property(_opencl.context),
    objects=_blocks.objects,
    print_mem_info=_blocks.print_mem_info,
    queue=property(_opencl.queue),
    reset=_blocks.reset,
    stats=_stats.stats,
)
_extend(
    Buffer,
    __array__=_arrays.to_array,
    __cuda_array_interface__=property(_exports.cuda_array_interface),
    __dlpack__=_exports.dlpack,
    __dlpack_device__=_exports.dlpack_device,
    __jax_array__=property(_jax.jax_array_protocol),
    __reduce__=_pickling.by_value,
    __repr__=_describe_buffer,
    __setitem__=_arrays.write,
    locked=_exports.locked,
    numpy=_arrays.numpy,
    share=_share.share,
    to_jax=_jax.to_jax,
    to_pyopencl=_opencl.to_pyopencl,
)
