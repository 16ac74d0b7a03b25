"""The C ABI beside the best `malloc`s: traces, threads, and the first use of fresh memory."""

import argparse
import csv
import gzip
import json
import os
import subprocess
from pathlib import Path
from statistics import geometric_mean

from bench import KIB, MIB, allocator_environment, show, size_text

PEERS = ["tcmalloc", "tuned-glibc", "jemalloc", "mimalloc"]
ROUNDS = 3
# With huge pages, glibc's headers alone would fill the machine on the large traces.
NO_MMAP_OR_TRIMMING = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}"


def build() -> str:
    command = "cargo bench -q -p dlpool-hooks --bench native --no-run --message-format json"
    messages = map(json.loads, subprocess.check_output(command.split()).splitlines())
    return next(message["executable"] for message in messages if message.get("executable"))


def large_blocks(path: Path) -> str:
    """A trace's blocks of 64 KiB or more, as `native.rs` reads them, all released by the end."""
    slots: dict[str, int] = {}
    steps: list[str] = []
    spare: list[int] = []
    with gzip.open(path, "rt", newline="") as file:
        for row in csv.DictReader(file):
            if row["op"] == "alloc" and int(row["bytes"]) >= 64 * KIB:
                slots[row["id"]] = spare.pop() if spare else len(slots)
                steps.append(f"{slots[row['id']]} {row['bytes']}")
            elif row["op"] == "free" and row["id"] in slots:
                spare.append(slots.pop(row["id"]))
                steps.append(f"{spare[-1]} 0")
    return "\n".join([*steps, *(f"{slot} 0" for slot in slots.values())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the traces are")
    traces, program = sorted(parser.parse_args().folder.glob("*.csv.gz")), build()
    found = {name: allocator_environment(name) for name in ["dlpool", *PEERS]}
    found = {name: env for name, env in found.items() if env}

    def race(case: str, number: int, steps: str = "") -> list[float]:
        def time(name: str) -> float:
            command = [program, name, case, str(number)]
            env = found[name]
            if (case, name) == ("replay", "tuned-glibc"):
                env = {**env, "GLIBC_TUNABLES": NO_MMAP_OR_TRIMMING}
            return float(subprocess.check_output(command, env=env, input=steps, text=True))

        # A virtual machine is slow the first times that it touches a page of its own.
        repeats = range(4 if case == "fresh" else 1)
        rounds = [[min(time(name) for _ in repeats) for name in found] for _ in range(ROUNDS)]
        return [min(column) for column in zip(*rounds, strict=True)]

    def table(title: str, heading: str, rows: dict[str, list[float]]) -> None:
        cells = [
            [name, f"{ours:,.0f}", *(f"{ns:,.0f} ({ns / ours:.2f}x)" for ns in peers)]
            for name, (ours, *peers) in rows.items()
        ]
        show(f"{title} (and how many times faster dlpool is)", [heading, *found], cells)

    if rows := {path.name.split(".")[0]: race("replay", 0, large_blocks(path)) for path in traces}:
        rows["Geometric mean"] = [geometric_mean(c) for c in zip(*rows.values(), strict=True)]
        table("Blocks of 64 KiB or more, in ns for an allocation and release", "Trace", rows)
    counts = sorted({1, 2, len(os.sched_getaffinity(0))})
    rows = {str(count): race("threads", count) for count in counts}
    table("Blocks of 64 KiB, taken, filled and released, in ns for each", "Threads", rows)
    rows = {size_text(size): race("fresh", size) for size in [64 * KIB, MIB, 64 * MIB]}
    table("Taking and filling fresh memory, in ns for a MiB", "Block", rows)


if __name__ == "__main__":
    main()
