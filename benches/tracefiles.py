"""Reads and writes the files of traces."""

import csv
import gzip
from collections.abc import Iterable, Sequence
from pathlib import Path

# An op, an id and a size.
Event = tuple[str, str, int]


def events(path: Path) -> list[Event]:
    with gzip.open(path, "rt", newline="") as file:
        rows = [(row["op"], row["id"], int(row["bytes"])) for row in csv.DictReader(file)]
    return [row for row in rows if row[0] in ("alloc", "free")]


def write(path: Path, header: str, rows: Iterable[Sequence[object]]) -> None:
    with gzip.open(path, "wt", compresslevel=1, newline="") as file:
        csv.writer(file).writerow(header.split(","))
        csv.writer(file).writerows(rows)
