"""Puts a section's results between its markers in the page, and leaves all else as it is."""

import re
from dataclasses import dataclass
from pathlib import Path

from charts import draw
from results import Chart

TARGETS = "targets"
HEADER = ["| Section | Figure | Target | Measured | Result |", "|:--|:--|--:|--:|:--|"]
BLOCK = re.compile(r"<!-- bench: (\S+) -->\n(.*?)<!-- end -->", re.DOTALL)


@dataclass
class Section:
    name: str
    text: str
    targets: list[list[str]]
    charts: list[Chart]


def markers(text: str) -> list[str]:
    return [name for name, _ in BLOCK.findall(text)]


def targets(old: str, section: Section, order: list[str]) -> str:
    """The table with this section's rows replaced."""
    rows = [line.strip("| ").split(" | ") for line in old.strip().splitlines()[len(HEADER) :]]
    rows = [row for row in rows if row[0] != section.name]
    rows += [[section.name, *cells] for cells in section.targets]
    lines = [f"| {' | '.join(row)} |" for name in order for row in rows if row[0] == name]
    return "\n".join([*HEADER, *lines])


def write(path: Path, section: Section) -> None:
    text = path.read_text()

    def replace(block: re.Match[str]) -> str:
        name, old = block.groups()
        if name not in (TARGETS, section.name):
            return block[0]
        new = targets(old, section, markers(text)) if name == TARGETS else section.text
        return f"<!-- bench: {name} -->\n\n{new}\n\n<!-- end -->"

    for chart in section.charts:
        draw(chart, path.parent)
    path.write_text(BLOCK.sub(replace, text))
