"""A warm allocation and drop on OpenCL, beside pyopencl's MemoryPool."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
from bench import KIB, MIB, race, show, size_text
from pyopencl.tools import ImmediateAllocator, MemoryPool

import dlpool

SIZES = [256, 64 * KIB, MIB, 40 * MIB]
CASES = {
    "`pool.alloc(n)`": ["ours.alloc(n)", "theirs.allocate(n)"],
    "`pool(n)`, a pyopencl buffer": ["ours(n)", "theirs(n)"],
    "An empty array with `allocator=`": [
        f"cl_array.empty(queue, n, np.uint8, allocator={name})" for name in ("ours", "theirs")
    ],
}


def main() -> None:
    queue = cl.CommandQueue(cl.create_some_context(interactive=False))
    pools = {"ours": dlpool.Pool(queue), "theirs": MemoryPool(ImmediateAllocator(queue))}
    names = {**pools, "queue": queue, "cl_array": cl_array, "np": np}
    rows = []

    def add_row(case: str, n: int, mine: float, theirs: float) -> None:
        rows.append([case, size_text(n), f"{mine:,.0f}", f"{theirs:,.0f} ({theirs / mine:.2f}x)"])

    for case, statements in CASES.items():
        for n in SIZES:
            add_row(case, n, *race(statements, {**names, "n": n}))
    for n in SIZES[:3]:
        arrays = {
            k: cl_array.zeros(queue, n // 4, np.float32, allocator=v) for k, v in pools.items()
        }
        for array in arrays.values():
            (array + 1).finish()  # This builds the kernel.
        add_row(
            "`x + 1`, finished", n, *race([f"({name} + 1).finish()" for name in arrays], arrays)
        )
    show(
        f"On {queue.device.name}, with the drop, in ns (and how many times faster dlpool is)",
        ["Call", "Size", "dlpool", "pyopencl.tools.MemoryPool"],
        rows,
    )


if __name__ == "__main__":
    main()
