"""Samples into batches, with one copy."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

from dlpool import _core
from dlpool._core import Buffer, Pool
from dlpool._pickling import goes_by_handle, in_worker
from dlpool._shared import get_pool

if TYPE_CHECKING:
    from dlpool._core import _Device


def stack(samples: Iterable[Any], *, device: _Device = "host") -> Any:
    """Collates pytrees into one pytree of buffers, each leaf as `numpy.stack` would.

    It serves as PyTorch's `collate_fn` and as Grain's `batch_fn`. In a worker process, large
    buffers are shared, so that `multiprocessing` passes them on without a copy.

    Args:
        samples: Trees of one structure, whose leaves are arrays or numbers.
        device: Where the buffers are. "pinned" saves a copy on the way to a GPU.
    """
    from jax.tree_util import tree_flatten

    from dlpool._leaves import blame, path_of

    samples, pool = list(samples), get_pool(device)
    if not samples:
        raise ValueError("stack needs at least one sample")
    rows, structures = zip(*map(tree_flatten, samples), strict=True)
    if structures.count(structures[0]) != len(samples):
        raise ValueError(_difference(samples, structures))
    buffers: list[Buffer] = []
    try:
        for column in zip(*rows, strict=True):
            buffers.append(_stack(column, pool))
    except Exception as error:
        blame(f"sample{path_of(samples[0], len(buffers))}", error)
        buffers.clear()
        raise
    return structures[0].unflatten(buffers)


def _difference(samples: list[Any], structures: Sequence[Any]) -> str:
    import jax

    at = next(at for at, each in enumerate(structures) if each != structures[0])
    first, other = (
        {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(samples[index])}
        for index in (0, at)
    )
    if first == other:
        return f"sample {at} is a {structures[at]}, but sample 0 is a {structures[0]}"
    path = min(first ^ other)
    has, lacks = (0, at) if path in first else (at, 0)
    return f"sample{path}: it is a leaf of sample {has}, but not of sample {lacks}"


def _stack(column: Sequence[Any], pool: Pool) -> Buffer:
    import numpy as np

    from dlpool._leaves import as_numpy

    arrays = [leaf if type(leaf) is np.ndarray else as_numpy(leaf) for leaf in column]
    shape = arrays[0].shape
    for at, array in enumerate(arrays):
        if array.shape != shape:
            raise ValueError(f"its shape is {array.shape} in sample {at}, but {shape} in sample 0")
    dtypes = {array.dtype for array in arrays}
    dtype = np.result_type(*dtypes)
    direct = pool.device in ("host", "pinned")
    home, nbytes = pool if direct else get_pool("host"), len(arrays) * prod(shape) * dtype.itemsize
    shared = pool.device == "host" and in_worker() and goes_by_handle(nbytes)
    buf = home.empty((len(arrays), *shape), dtype, shared=shared)
    if not _core.gather(buf, arrays):
        np.stack(arrays, out=buf.numpy())
    return buf if direct else pool.asarray(buf)
