"""Runs allocation traces through `dlpool replay`, and reports the waste and the smallest limit."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from bench import MIB, show, size_text


def replay(path: Path, heap: str) -> Any:
    """The outcome for the pool with the highest peak."""
    command = [sys.executable, "-m", "dlpool", "replay", str(path), heap, "--json"]
    pools = json.loads(subprocess.check_output(command))["pools"]
    return max(pools, key=lambda pool: pool["peak_in_use"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    rows, ratios = [], []
    for path in sorted(folder.glob("*.csv.gz")):
        paged, segments = replay(path, "--paging"), replay(path, "--no-paging")
        live = paged["peak_in_use"]
        if live > 100 * MIB:
            reserved = [pool["counters"]["peak_reserved_bytes"] for pool in (paged, segments)]
            limits = [pool["smallest_limit"] for pool in (paged, segments)]
            ratios.append([nbytes / live for nbytes in reserved + limits])
            cells = [f"{ratio:.3f}" for ratio in ratios[-1]]
            calls = paged["counters"]["native_allocs"]
            rows.append([path.name.split(".")[0], size_text(live), *cells, calls])
    if not rows:
        print(f"\nThere is no trace above 100 MiB in {folder}, so waste is left out.")
        return
    means = [f"{geometric_mean(column):.3f}" for column in zip(*ratios, strict=True)]
    figures = [f"{x}, {heap}" for x in ("Reserved", "Limit") for heap in ("paged", "segments")]
    show(
        "Peak reserved, and the smallest limit, over peak live",
        ["Trace", "Peak live", *figures, "Native calls, paged"],
        [*rows, ["Geometric mean", "", *means, ""]],
    )


if __name__ == "__main__":
    main()
