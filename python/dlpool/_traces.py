"""What `dlpool replay` and `dlpool report` share: reading a trace, and the terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from dlpool._core import Trace


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def refuse(message: str) -> NoReturn:
    print(f"dlpool: {printable(message)}", file=sys.stderr)
    sys.exit(2)


@contextmanager
def working(path: Path) -> Iterator[None]:
    """A fault of the file ends the command."""
    try:
        yield
    except (OSError, ValueError) as error:
        refuse(f"{path}: {getattr(error, 'strerror', None) or error}")
    except KeyboardInterrupt:
        sys.exit(130)


def read(path: Path) -> Trace:
    with working(path):
        return Trace(path)


def warn_if_cut_off(path: Path, about: dict[str, Any]) -> None:
    if about["cut_off"]:
        message = f"{path} is cut off: {about['cut_off']}. This covers what is there."
        print(f"dlpool: {printable(message)}", file=sys.stderr)
