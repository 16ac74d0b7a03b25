"""The parent allocates each batch, and worker processes fill its rows in place."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor

import dlpool

ROWS = 10


def fill(handle: dlpool.Handle, row: int, index: int) -> None:
    with dlpool.open(handle) as batch:
        batch[row] = index


def batches(workers: Executor) -> Iterator[dlpool.Buffer]:
    for start in range(0, 100, ROWS):
        batch = dlpool.empty((ROWS, 64, 64, 3), "float32", device="host", shared=True)
        list(workers.map(fill, [batch.share()] * ROWS, range(ROWS), range(start, start + ROWS)))
        yield batch


def main() -> None:
    import jax  # The workers have no need of it.

    step = jax.jit(lambda batch: batch[:, -1, -1, -1].sum())
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as workers:
        print(int(sum(step(batch) for batch in dlpool.prefetch(batches(workers)))))


if __name__ == "__main__":
    main()
