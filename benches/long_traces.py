"""Times `dlpool replay` and `dlpool report` on traces of one and ten million events.

The trace has the recorder's columns. It is made up: training steps of ragged length, whose layers
keep their activations until the backward pass. The peer, `csv.reader`, only reads the rows.
"""

import argparse
import gzip
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

from bench import show

HEADER = "op,id,bytes,stream,time,device,pool,tag,library,site\n"
LAYERS = 48
READ_ROWS = "import csv, gzip, sys; sum(1 for _ in csv.reader(gzip.open(sys.argv[1], 'rt')))"

Event = tuple[str, int, int, str]


def training() -> Iterator[Event]:
    """Each event is an op, an id, a size and the last three cells."""
    rng, ids = random.Random(0), count(1)

    def alloc(nbytes: int, tag: str, line: int) -> Event:
        return "alloc", next(ids), nbytes, f"{tag},jax,/home/user/model.py:{line} (forward)"

    def free(event: Event) -> Event:
        return "free", event[1], event[2], ",,"

    yield from (alloc(48 << 20, "weights", 1) for _ in range(LAYERS))
    while True:
        tokens, kept = rng.randrange(512, 4096), []
        for layer in range(LAYERS):
            for kind, width in enumerate([4, 64, 4096, 16384]):
                scratch = alloc(tokens * width * 2, "", 10 + kind)
                kept.append(alloc(tokens * width, f"layer {layer}", 20 + kind))
                yield from (scratch, kept[-1], free(scratch))
        for activation in reversed(kept):
            gradient = alloc(activation[2], "gradient", 30)
            yield from (gradient, free(activation), free(gradient))


def write(path: Path, events: int) -> None:
    with gzip.open(path, "wt", compresslevel=1) as file:
        file.write(HEADER)
        file.writelines(
            f"{op},{id},{nbytes},0,{index * 2e-5:.6f},host,0,{rest}\n"
            for index, (op, id, nbytes, rest) in enumerate(islice(training(), events))
        )
        file.write(f"end,0,0,0,{events * 2e-5:.6f},,,,,\n")


def seconds(*args: str | Path) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *args], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", type=int, nargs="*", default=[1, 10])
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        trace, page = Path(folder, "trace.csv.gz"), Path(folder, "page.html")
        for millions in parser.parse_args().millions:
            write(trace, millions * 1_000_000)
            peer = seconds("-c", READ_ROWS, trace)
            times = [
                seconds("-m", "dlpool", "replay", trace),
                seconds("-m", "dlpool", "replay", trace, "--no-paging"),
                seconds("-m", "dlpool", "report", trace, "-o", page),
            ]
            cells = [f"{taken:.2f} s ({taken / peer:.2f})" for taken in times]
            size = f"{page.stat().st_size / 1e6:.1f} MB"
            rows.append([f"{millions} million", f"{peer:.2f} s", *cells, size])
    headers = ["Events", "csv.reader", "replay", "replay --no-paging", "report", "Page"]
    show("Whole commands (and their time over that of csv.reader)", headers, rows)


if __name__ == "__main__":
    main()
