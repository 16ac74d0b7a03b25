"""Unchanged programs under `dlpool run`, beside the stock allocator and the best known others.

Every run is a process of its own, on the CPU. A figure is the median of the rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench import LIBRARIES, MIB, allocator_environment, show
from programs import PROGRAMS

IDLE_SECONDS = 15
ALLOCATORS = ["stock", "dlpool", *LIBRARIES, "tuned-glibc"]


@dataclass
class Results:
    programs: list[str]
    allocators: list[str]
    runs: dict[tuple[str, str], list[dict[str, Any]]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def median(self, program: str, allocator: str, figure: str) -> float:
        runs = self.runs[program, allocator]
        return float(statistics.median(run[figure] for run in runs if figure in run))

    def speed(self, program: str, allocator: str = "dlpool", against: str = "stock") -> float:
        return self.median(program, against, "ms") / self.median(program, allocator, "ms")

    def fastest_peer(self, program: str) -> str:
        """Stock counts only if no other peer ran."""
        peers = [name for name in self.allocators if name not in ("stock", "dlpool")]
        return min(peers or ["stock"], key=lambda peer: self.median(program, peer, "ms"))

    def differing(self) -> list[str]:
        def digests(program: str) -> set[str]:
            return {run["digest"] for name in self.allocators for run in self.runs[program, name]}

        return [program for program in self.programs if len(digests(program)) > 1]


def measure(programs: list[str], allocators: list[str], rounds: int) -> Results:
    environments = {name: env for name in allocators if (env := allocator_environment(name))}
    if missing := [name for name in allocators if name not in environments]:
        print(f"Left out, as not installed: {', '.join(missing)}")
    results, idling = Results(programs, list(environments)), []
    for turn in range(rounds):
        # The order rotates, so that no allocator always runs after the same other.
        first = turn % len(environments)
        order = results.allocators[first:] + results.allocators[:first]
        for program in programs:
            print(f"round {turn + 1} of {rounds}: {program}", file=sys.stderr)
            for allocator in order:
                # Such a process sleeps while the next ones run.
                idles = turn == 0 and allocator in ("stock", "dlpool")
                command = [
                    sys.executable,
                    *(["-m", "dlpool", "run"] if allocator == "dlpool" else []),
                    str(Path(__file__).with_name("programs.py")),
                    program,
                    *([f"--idle={IDLE_SECONDS}"] if idles else []),
                ]
                child = subprocess.Popen(
                    command, env=environments[allocator], stdout=subprocess.PIPE, text=True
                )
                assert child.stdout
                line = child.stdout.readline()
                if not line or (not idles and child.wait()):
                    sys.exit(f"{program} failed under {allocator}, with status {child.wait()}")
                results.runs[program, allocator].append(run := json.loads(line))
                if idles:
                    idling.append((run, child))
    for run, child in idling:
        run["idle"] = int(child.communicate()[0])
    return results


def show_figures(results: Results) -> None:
    def table(title: str, columns: list[str], cell: Callable[[str, str], str]) -> None:
        rows = [
            [program + " *" * PROGRAMS[program].large, *(cell(program, c) for c in columns)]
            for program in results.programs
        ]
        show(title, ["program", *columns], rows)

    def time(program: str, allocator: str) -> str:
        ms = f"{results.median(program, allocator, 'ms'):.1f}"
        return ms if allocator == "stock" else f"{ms} ({results.speed(program, allocator):.2f}x)"

    def whole(figure: str, unit: int = 1) -> Callable[[str, str], str]:
        return lambda program, allocator: (
            f"{results.median(program, allocator, figure) / unit:,.0f}"
        )

    every = results.allocators
    table("ms a step, and speed against stock (* JAX, with arrays of 32 MiB or more)", every, time)
    table("Minor page faults a warm step", every, whole("faults"))
    table("Peak RSS, MiB", every, whole("peak", MIB))
    table(f"RSS {IDLE_SECONDS} s after the arrays are dropped, MiB", every[:2], whole("idle", MIB))


def show_targets(results: Results) -> None:
    programs, median, speed = results.programs, results.median, results.speed

    def mean(programs: list[str]) -> str:
        return f"{statistics.geometric_mean(map(speed, programs)):.2f}x" if programs else "-"

    def worst(pick: Callable[..., str], figure: Callable[[str], float], form: str) -> str:
        program = pick(programs, key=figure)
        return f"{form.format(figure(program))} ({program})"

    def lead(program: str) -> float:
        return speed(program, against=results.fastest_peer(program))

    def faults(program: str) -> float:
        return median(program, "dlpool", "faults")

    def peak(program: str) -> float:
        return median(program, "dlpool", "peak") / median(program, "stock", "peak")

    def idle(program: str) -> float:
        return (median(program, "dlpool", "idle") - median(program, "stock", "idle")) / MIB

    rows = [
        [p, results.fastest_peer(p), f"{lead(p):.2f}x", f"{peak(p):.2f}", f"{idle(p):+.0f}"]
        for p in programs
    ]
    headers = ["program", "fastest peer", "speed against it", "peak RSS / stock", "idle RSS, MiB"]
    show("dlpool, program by program", headers, rows)

    large = [program for program in programs if PROGRAMS[program].large]
    mean_lead = f"{statistics.geometric_mean(map(lead, programs)):.2f}x"
    rows = [
        ["Speed against stock, geometric mean of the programs with *", mean(large), "2x"],
        ["Speed against stock, geometric mean of all", mean(programs), ""],
        ["Speed against stock, worst", worst(min, speed, "{:.2f}x"), "0.97x"],
        ["Speed against the fastest peer, geometric mean", mean_lead, "1x"],
        ["Speed against the fastest peer, worst", worst(min, lead, "{:.2f}x"), "1x"],
        ["Page faults a warm step, worst", worst(max, faults, "{:,.0f}"), "about 0"],
        ["Peak RSS against stock, worst", worst(max, peak, "{:.2f}"), "1.10"],
        ["Idle RSS above stock, worst", worst(max, idle, "{:+.0f} MiB"), "64 MiB"],
        ["Programs whose results differ", ", ".join(results.differing()) or "none", "none"],
    ]
    show("dlpool against its targets", ["figure", "measured", "target"], rows)


def draw(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    # The page shows through, so the colours are of a middle tone that stands out on white or black.
    ink, blue, grey = "#7d8590", "#2f81f7", "#a5adb8"
    programs = sorted(results.programs, key=results.speed, reverse=True)
    peers = [results.speed(program, results.fastest_peer(program)) for program in programs]
    series = [
        ("dlpool", [results.speed(program) for program in programs], blue, -0.2),
        ("fastest other allocator", peers, grey, 0.2),
    ]
    # Text stays text, and the ids are fixed: the file is small, and changes only with the figures.
    plt.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "dlpool", "font.size": 10, "text.color": ink}
    )
    figure, axes = plt.subplots(figsize=(7, 0.7 + 0.34 * len(programs)), layout="constrained")
    for label, speeds, colour, shift in series:
        places = [row + shift for row in range(len(programs))]
        bars = axes.barh(places, speeds, 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="{:.2f}\N{MULTIPLICATION SIGN}", padding=3, fontsize=8)
    axes.axvline(1, color=ink, linewidth=0.8, linestyle=":", zorder=0)
    axes.set_title("Speed against the stock allocator, on the CPU", loc="left", fontsize=11)
    axes.set_yticks(range(len(programs)), [program.replace("_", " ") for program in programs])
    axes.set_xticks([1], ["stock"])
    axes.tick_params(length=0, colors=ink)
    axes.margins(x=0.08, y=0.01)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, transparent=True, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument(
        "--allocators",
        nargs="+",
        choices=ALLOCATORS,
        default=ALLOCATORS,
        help="stock and dlpool always run",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, metavar="PATH", help="write a bar chart, as SVG")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    allocators = list(dict.fromkeys(["stock", "dlpool", *args.allocators]))
    results = measure(list(dict.fromkeys(args.programs)), allocators, args.rounds)
    show_figures(results)
    show_targets(results)
    if args.chart:
        draw(results, args.chart)
    if differing := results.differing():
        sys.exit(f"The results are not bit-identical: {', '.join(differing)}")


if __name__ == "__main__":
    main()
