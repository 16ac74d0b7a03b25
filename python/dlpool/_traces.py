"""What `dlpool replay` and `dlpool report` share: reading a trace, and the terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from tqdm import tqdm

from dlpool._core import Trace


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def refuse(message: str) -> NoReturn:
    print(f"dlpool: {printable(message)}", file=sys.stderr)
    sys.exit(2)


@contextmanager
def working(title: str, path: Path) -> Iterator[Callable[[float], object]]:
    """Gives the function that moves a progress bar. A fault of the file ends the command."""
    shape = "{l_bar}{bar}| {elapsed}<{remaining}"
    try:
        with tqdm(
            desc=title, total=1, bar_format=shape, delay=0.3, disable=None, leave=False
        ) as bar:
            yield lambda done: bar.update(min(done, 1) - bar.n)
    except (OSError, ValueError) as error:
        refuse(f"{path}: {getattr(error, 'strerror', None) or error}")
    except KeyboardInterrupt:
        sys.exit(130)


def read(path: Path) -> Trace:
    with working("Reading", path) as progress:
        return Trace(path, progress)


def warn_if_cut_off(path: Path, about: dict[str, Any]) -> None:
    if about["cut_off"]:
        message = f"{path} is cut off: {about['cut_off']}. This covers what is there."
        print(f"dlpool: {printable(message)}", file=sys.stderr)
