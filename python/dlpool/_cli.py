"""The `dlpool` command."""

import argparse
import marshal
import os
import subprocess
import sys
from pathlib import Path

from dlpool import Pool, __version__


def _size(text: str) -> int | None:
    try:
        return Pool("host", limit=text).limit
    except (ValueError, OverflowError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _trace_path(text: str) -> str:
    if text.lower().endswith(".py"):
        raise argparse.ArgumentTypeError(f"{text} would be overwritten: name the trace first")
    return os.path.abspath(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "dlpool", description="A caching memory pool for JAX.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    summary = "run a Python program whose JAX, NumPy and CuPy take their memory from dlpool"
    run = commands.add_parser(
        "run",
        help=summary,
        allow_abbrev=False,
        description=f"{summary[0].upper()}{summary[1:]}.",
        usage="%(prog)s [--limit SIZE] [--stats] [--record TRACE] (script | -m module) [args ...]",
    )
    run.add_argument("--limit", type=_size, metavar="SIZE", help="a bound on each pool, as 8GiB")
    run.add_argument("--stats", action="store_true", help="print the pools' counters at exit")
    run.add_argument(
        "--record", type=_trace_path, metavar="TRACE", help="write a trace, as run.csv.gz"
    )
    run.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    run.add_argument("program", nargs=argparse.PARSER, metavar="script | module, and its args")
    run.set_defaults(command=_run)

    summary = "list the devices, versions and settings, and say why a backend is missing"
    commands.add_parser("info", help=summary).set_defaults(command=_info)

    def trace_command(name: str, summary: str, epilog: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(
            name, help=summary, allow_abbrev=False, description=description, epilog=epilog
        )
        command.add_argument("trace", type=Path, help="a CSV file, plain or gzipped")
        return command

    report = trace_command(
        "report",
        "write a page that shows who held memory, and when",
        'It needs the "report" extra, which is plotly.',
    )
    report.add_argument(
        "-o", "--output", type=Path, metavar="PAGE", help="by default, the trace's name with .html"
    )
    report.set_defaults(command=_report)

    replay = trace_command(
        "replay",
        "run a trace through the pool, without memory, to see what it needs",
        "The exit status is 1 if the limit is too small, and 2 if the trace cannot be read.",
    )
    replay.add_argument("--limit", type=_size, metavar="SIZE", help="a bound on each pool, as 8GiB")
    replay.add_argument(
        "--device",
        type=str.lower,
        choices=["host", "pinned", "cuda", "opencl"],
        help="put each pool on this kind of device; by default, each stays on its own",
    )
    replay.add_argument(
        "--paging",
        action=argparse.BooleanOptionalAction,
        help="take pages, as on the host, or plain segments; by default, as each device does",
    )
    replay.add_argument(
        "--exact", action="store_true", help="find the smallest limit to the page, in any trace"
    )
    replay.add_argument("--json", action="store_true", help="print exact figures as JSON")
    replay.set_defaults(command=_replay)
    return parser


def _info(_: argparse.Namespace) -> None:
    from dlpool._info import info

    print(info())


def _report(args: argparse.Namespace) -> None:
    from dlpool._report import report

    report(args.trace, args.output)


def _replay(args: argparse.Namespace) -> None:
    from dlpool._replay import replay

    fits = replay(args.trace, args.limit, args.device, args.paging, args.exact, args.json)
    sys.exit(0 if fits else 1)


def _run(args: argparse.Namespace) -> None:
    """Becomes a new interpreter, so that the program's arguments, signals and exit status are
    Python's own. That finds `_boot/sitecustomize.py` on its path."""
    program = args.program[1:] if args.program[0] == "--" else args.program
    if (
        not args.module
        and program[:1] in (["python"], ["python3"])
        and not Path(program[0]).exists()
    ):
        sys.exit(f"dlpool run: leave out {program[0]!r}, as in: dlpool run script.py")
    path = os.environ.get("PYTHONPATH")
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(
            [str(Path(__file__).with_name("_boot")), *filter(None, [path])]
        ),
        "DLPOOL_RUN": marshal.dumps((args.limit, args.stats, args.record, path)).hex(),
    }
    # The flags that would hide the path or skip `site` cannot be passed on.
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags = [flag for flag in flags if flag not in ("-E", "-I", "-S")]
    command = [sys.executable, *flags, "-m" if args.module else "--", *program]
    os.execve(sys.executable, command, environment)


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    args.command(args)
