"""What `dlpool run` does inside the program's process."""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dlpool import _core
from dlpool._core import InstallError, size_text
from dlpool._install import FRAMEWORKS, find_sites, install, installed
from dlpool._record import record


class _InstallOnImport:
    """Installs into each framework as soon as the program has imported it."""

    def __init__(self, recording: bool) -> None:
        self._recording = recording
        self._searching = threading.local()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in FRAMEWORKS or getattr(self._searching, "now", False):
            return None
        self._searching.now = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.now = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                try:
                    install(name)
                    if self._recording and name == "jax":
                        atexit.register(find_sites)  # Before JAX forgets its arrays.
                except InstallError as error:
                    print(f"dlpool: {error}. It keeps its own allocator.", file=sys.stderr)

            loader.exec_module = execute_and_install
        return spec


def start(limit: int | None, stats: bool, trace: str | None) -> None:
    _core.limit_new_pools(limit)
    sys.meta_path.insert(0, _InstallOnImport(trace is not None))
    if trace is not None:
        recording = record(trace)
        try:
            recording.__enter__()
        except OSError as error:
            print(f"dlpool run: cannot record to {trace}: {error.strerror}", file=sys.stderr)
            os._exit(2)  # Python would go on after an exception here.
        atexit.register(recording.__exit__, None, None, None)
    if stats:
        atexit.register(_print_summary, os.getpid())


def _print_summary(pid: int) -> None:
    if os.getpid() != pid:
        return
    lines = [f"dlpool: installed into {', '.join(installed()) or 'nothing'}"]
    for pool in _core.pools():
        stats = pool.stats()
        requests = stats.hits + stats.misses
        lines.append(
            f"dlpool: {pool.device}: {requests:,} requests, "
            f"{stats.hits / max(requests, 1):.1%} from the cache; "
            f"at most {size_text(stats.peak_lock_bytes)} in use "
            f"and {size_text(stats.peak_reserved_bytes)} reserved"
        )
    print(*lines, sep="\n", file=sys.__stderr__)
