"""A warm allocation and drop from Python, beside pyarrow, NumPy and, if it is there, PyTorch."""

import importlib.util
from typing import Any

import numpy as np
import pyarrow as pa
from bench import KIB, MIB, race, show, size_text

import dlpool

SIZES = [256, 4 * KIB, 64 * KIB, MIB, 2 * MIB, 4 * MIB, 40 * MIB, 256 * MIB]


def compare(ours: str, peers: dict[str, str], names: dict[str, Any]) -> None:
    rows = []
    for n in SIZES:
        mine, *theirs = race([ours, *peers.values()], {**names, "n": n, "shape": (n // 64, 16)})
        cells = [f"{ns:.0f} ({ns / mine:.2f}x)" for ns in theirs]
        rows.append([size_text(n), f"{mine:.0f}", *cells])
    show(
        f"`{ours}` and drop, in ns (and how many times faster it is)",
        ["Size", "dlpool", *peers],
        rows,
    )


def main() -> None:
    names = {"pool": dlpool.Pool("host"), "np": np, "pa": pa}
    compare("pool.alloc(n)", {"pyarrow.allocate_buffer": "pa.allocate_buffer(n)"}, names)
    peers = {"np.empty": "np.empty(shape, np.float32)"}
    if importlib.util.find_spec("torch"):
        names["torch"] = importlib.import_module("torch")
        peers["torch.empty"] = "torch.empty(shape, dtype=torch.float32)"
    else:
        print("\nPyTorch is not installed, so it is left out.")
    compare("pool.empty(shape, np.float32)", peers, names)


if __name__ == "__main__":
    main()
