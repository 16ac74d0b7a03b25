"""Buffers in pickles: by value, or between the processes of `multiprocessing` by handle."""

from __future__ import annotations

import gc
import os
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from dlpool import _share
from dlpool._core import Buffer
from dlpool._shared import get_pool

# A pipe holds this much. A sender of more has to wait for the reader, by value or by handle.
HANDLE_BYTES = 64 << 10


def by_value(self: Buffer) -> tuple[Any, ...]:
    """A pickle holds the contents, and loads as a new buffer in the device's shared pool."""
    return _load, (self.numpy(), self.device, self.tag, False)


def _load(array: Any, device: str, tag: str | None, frozen: bool) -> Buffer:
    buf = get_pool(device).asarray(array, tag=tag)
    if frozen:
        buf._freeze()
    return buf


def in_worker() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def _in_grain() -> bool:
    from multiprocessing import current_process

    return current_process().name.startswith("grain-")


def goes_by_handle(nbytes: int) -> bool:
    """Whether a worker sends a buffer of this size by handle. Grain's cannot exit in time unless
    all that they have yet to send fits in the pipe."""
    return nbytes >= (1 if _in_grain() else HANDLE_BYTES)


def register() -> None:
    """Teaches `multiprocessing` to send handles, if it is in use: importing it takes too long."""
    if reduction := sys.modules.get("multiprocessing.reduction"):
        reduction.ForkingPickler.register(Buffer, _send)


def _send(buf: Buffer) -> tuple[Any, ...]:
    """What a worker sends, and what is shared, arrives frozen, whichever way it travels."""
    if buf.device != "host" or not (buf.is_shared or in_worker()):
        return by_value(buf)
    will_linger = _linger_at_exit(os.getpid())
    if not goes_by_handle(buf.nbytes) or not (will_linger or _in_grain()):
        return _load, (buf.numpy(), buf.device, buf.tag, True)
    if buf.is_shared:
        with suppress(BufferError, ValueError):  # It can be written to, or is not ours.
            return _share.open, (_share.hand_over(buf),)
    return _share.open, (_share.hand_over(get_pool("host").asarray(buf, shared=True)),)


@cache
def _linger_at_exit(_pid: int) -> bool:
    """Says whether it was in time. A queue may pickle its first item when the exit has begun."""
    from multiprocessing.util import Finalize, is_exiting

    Finalize(None, _linger, exitpriority=-10)  # Queues are flushed at -5.
    return not is_exiting()


def _linger() -> None:
    """A handle goes stale with its owner, so a worker stays until its last batch has been read."""
    from multiprocessing import parent_process

    parent = parent_process()
    if parent is not None and _share.unclaimed() and not _is_dismissed():
        while _share.unclaimed() and parent.is_alive():
            parent.join(0.005)


def _is_dismissed() -> bool:
    """Whether this worker is known to exit only when nobody wants its batches any more."""
    from multiprocessing.queues import Queue

    torch_data = sys.modules.get("torch.utils.data")
    if _in_grain() or (torch_data is not None and torch_data.get_worker_info() is not None):
        return True
    queues = (each for each in gc.get_objects() if issubclass(type(each), Queue))
    return any(queue._joincancelled for queue in queues)  # By `cancel_join_thread`.


register()
os.register_at_fork(after_in_child=register)
