"""What the benchmarks share."""

import os
import timeit
from collections.abc import Sequence
from ctypes.util import find_library
from typing import Any

from tabulate import tabulate

KIB, MIB = 1 << 10, 1 << 20
LIBRARIES = {"tcmalloc": "tcmalloc_minimal", "jemalloc": "jemalloc", "mimalloc": "mimalloc"}
# One heap, of huge pages, that serves every size and never shrinks.
TUNABLES = {
    "mmap_max": 0,
    "trim_threshold": 1 << 40,
    "top_pad": 64 * MIB,
    "arena_max": 1,
    "hugetlb": 1,
}


def allocator_environment(allocator: str) -> dict[str, str] | None:
    """None if the allocator's library is not installed."""
    settings = ("LD_PRELOAD", "GLIBC_TUNABLES", "MALLOC_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    env["JAX_PLATFORMS"] = "cpu"
    if allocator == "tuned-glibc":
        env["GLIBC_TUNABLES"] = ":".join(f"glibc.malloc.{k}={v}" for k, v in TUNABLES.items())
    elif allocator in LIBRARIES:
        if not (library := find_library(LIBRARIES[allocator])):
            return None
        env["LD_PRELOAD"] = library
    return env


def race(statements: list[str], names: dict[str, Any]) -> list[float]:
    """Nanoseconds for each statement: the best of 15 runs of 10 ms, taken in turns."""
    timers = [
        timeit.Timer(statement, "import gc; gc.enable()", globals=names) for statement in statements
    ]
    counts = [max(1, int(0.01 / min(timer.repeat(5, 1)))) for timer in timers]
    rounds = [
        [t.timeit(n) / n * 1e9 for t, n in zip(timers, counts, strict=True)] for _ in range(15)
    ]
    return [min(column) for column in zip(*rounds, strict=True)]


def size_text(nbytes: int) -> str:
    unit, name = next(pair for pair in [(MIB, "MiB"), (KIB, "KiB"), (1, "B")] if nbytes >= pair[0])
    return f"{nbytes / unit:,.0f} {name}"


def show(title: str, headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}\n\n{tabulate(rows, headers, 'github', disable_numparse=True)}", flush=True)
