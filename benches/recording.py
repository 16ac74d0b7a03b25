"""What `dlpool.record` costs the programs of `programs.py`, under `install()`.

Spans with and without a recording take turns in one process, which cancels the machine's drift.
"""

import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import jax
from bench import show
from programs import PROGRAMS, WARM_UP_STEPS, Steps

import dlpool

PAIRS = 12
SPAN_SECONDS = 0.25


def span(steps: Steps, count: int, trace: Path | None) -> float:
    """Seconds a step. The recording's start and end are part of it."""
    start = time.perf_counter()
    with nullcontext() if trace is None else dlpool.record(trace):
        for _ in range(count):
            jax.block_until_ready(next(steps))
    return (time.perf_counter() - start) / count


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    dlpool.install()
    rows, costs = [], []
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.csv.gz")
        for name, program in PROGRAMS.items():
            steps = program.run()
            span(steps, WARM_UP_STEPS + program.steps, None)
            count = max(1, round(SPAN_SECONDS / span(steps, 2, None)))
            pairs = [(span(steps, count, None), span(steps, count, trace)) for _ in range(PAIRS)]
            costs.append(statistics.median(on / off for off, on in pairs))
            rows.append([name, f"{1e3 * min(pairs)[0]:.1f}", f"{costs[-1] - 1:+.1%}"])
    rows.append(["Geometric mean", "", f"{statistics.geometric_mean(costs) - 1:+.1%}"])
    show("The cost of recording", ["Program", "ms a step, off", "With a recording"], rows)


if __name__ == "__main__":
    main()
