"""Waste and the smallest limit, on the traces in a folder and on three that this records."""

import argparse
import csv
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from bench import MIB, show, size_text

import dlpool

# Chosen before any was replayed. The heap has not been tuned to them.
RECORDED = ["ragged", "transformer", "numpy_scipy"]
LEAST_WASTE = 1.05


def record(program: str, folder: str) -> Path:
    path, script = Path(folder, f"{program}.csv.gz"), Path(__file__).with_name("programs.py")
    command = [sys.executable, "-m", "dlpool", "run", "--record", path, script, program]
    subprocess.check_output(command, env={**os.environ, "JAX_PLATFORMS": "cpu"})
    return path


def replay(path: Path, heap: str) -> Any:
    """The outcome for the pool with the highest peak."""
    command = [sys.executable, "-m", "dlpool", "replay", str(path), heap, "--json"]
    pools = json.loads(subprocess.check_output(command))["pools"]
    return max(pools, key=lambda pool: pool["peak_in_use"])


def fill(path: Path, max_bytes: int) -> tuple[float, int]:
    """The seconds and the native calls that a second pass takes, writing each block once."""
    with gzip.open(path, "rt", newline="") as file:
        rows = [(row["op"], row["id"], int(row["bytes"])) for row in csv.DictReader(file)]
    pool, outcomes = dlpool.Pool("host", max_bytes=max_bytes, idle_timeout=None), []
    for _ in range(2):
        live, before, start = {}, pool.stats(), time.perf_counter()
        for op, key, nbytes in rows:
            if op == "alloc":
                live[key] = pool.alloc(nbytes)
                live[key].numpy().fill(1)
            elif op == "free":
                del live[key]
        seconds, after = time.perf_counter() - start, pool.stats()
        calls = after.native_allocs + after.native_frees
        outcomes.append((seconds, calls - before.native_allocs - before.native_frees))
    return outcomes[-1]


def show_waste(title: str, paths: list[Path]) -> None:
    rows, ratios, prices = [], [], []
    for path in paths:
        paged, segments = replay(path, "--paging"), replay(path, "--no-paging")
        name, live = path.name.split(".")[0], paged["peak_in_use"]
        if live < 64 * MIB:  # Rounding to pages decides its figures.
            continue
        reserved = [pool["counters"]["peak_reserved_bytes"] for pool in (paged, segments)]
        limits = [pool["smallest_limit"] for pool in (paged, segments)]
        ratios.append([nbytes / live for nbytes in reserved + limits])
        rows.append([name, size_text(live), *(f"{ratio:.3f}" for ratio in ratios[-1])])
        if live < 1024 * MIB and ratios[-1][0] > LEAST_WASTE:
            free, tight = fill(path, 4 * live), fill(path, int(LEAST_WASTE * live))
            prices.append([name, free[1], f"{tight[1]:,}", f"{tight[0] / free[0]:.2f}x"])
    if not rows:
        print(f"\n{title}: there are none.")
        return
    means = [f"{geometric_mean(column):.3f}" for column in zip(*ratios, strict=True)]
    figures = [f"{x}, {heap}" for x in ("Reserved", "Limit") for heap in ("paged", "segments")]
    show(
        f"{title}: peak reserved, and the smallest limit, over peak live",
        ["Trace", "Peak live", *figures],
        [*rows, ["Geometric mean", "", *means]],
    )
    headers = ["Trace", "Native calls, warm", "With that bound", "Time with that bound"]
    show(f"The price of `max_bytes` at {LEAST_WASTE} times the peak live", headers, prices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    show_waste("Given traces", sorted(parser.parse_args().folder.glob("*.csv.gz")))
    with tempfile.TemporaryDirectory() as folder:
        show_waste("New traces", [record(program, folder) for program in RECORDED])


if __name__ == "__main__":
    main()
