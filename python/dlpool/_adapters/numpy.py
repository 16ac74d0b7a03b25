"""NumPy's arrays from the host pool, on every thread."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dlpool._core import InstallError, get_pool, serve_numpy


def prepare() -> Callable[[], None]:
    if not np.__version__.startswith("2."):
        raise InstallError(f"cannot install into NumPy {np.__version__}: only 2.x is known")
    native: Any = np._core._multiarray_umath  # type: ignore[attr-defined]
    api, huge_pages = native._ARRAY_API, native._get_madvise_hugepage()
    serve_numpy(api, None, huge_pages)
    return lambda: serve_numpy(api, get_pool("host"), huge_pages)
