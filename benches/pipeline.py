"""Input pipelines on the CPU, beside their peers: a thread, worker processes, and small batches.

The step reads one value in each sample, so that the time is that of feeding and not of computing.
PyTorch is left out if it is not installed.
"""

import argparse
import importlib.util
import itertools
import multiprocessing
import queue
import statistics
import threading
import time
import timeit
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from bench import KIB, MIB, show, size_text
from numpy.typing import NDArray

import dlpool

SAMPLE_BYTES = 160 * KIB
WORKERS = 2
Sample = dict[str, NDArray[Any]]
Pipeline = Callable[["Samples", int], Iterable[Any]]


@cache
def images() -> NDArray[np.float32]:
    return np.random.default_rng(0).random((1200, SAMPLE_BYTES // 4), np.float32)


class Samples:
    """A data set in memory, which is far larger than the processor's cache."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Sample:
        return {"image": images()[index * 7 % len(images())], "label": np.array(index, np.int32)}


@jax.jit
def step(batch: Any) -> jax.Array:
    return (batch["image"][:, 0] > 0.5).sum() + batch["label"].sum()


def lists(samples: Samples, size: int) -> Iterator[list[Sample]]:
    return ([samples[at + i] for i in range(size)] for at in range(0, len(samples), size))


def numpy_stack(samples: list[Sample]) -> Sample:
    return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}


def in_thread(batches: Iterable[Any]) -> Iterator[Any]:
    """`jax.device_put` in a prefetch thread, as people write it."""
    ready: queue.Queue[Any] = queue.Queue(2)

    def produce(source: Iterator[Any]) -> None:
        for batch in source:
            ready.put(jax.device_put(batch))
        ready.put(None)

    threading.Thread(target=produce, args=(iter(batches),), daemon=True).start()
    return iter(ready.get, None)


def with_grain(samples: Samples, size: int, batch_fn: Any = None) -> Iterable[Any]:
    import grain

    data = grain.MapDataset.source(samples).to_iter_dataset(grain.ReadOptions(0, 0))
    options = grain.MultiprocessingOptions(WORKERS, per_worker_buffer_size=2)
    return data.batch(size, batch_fn=batch_fn).mp_prefetch(options)


def with_torch(samples: Samples, size: int, collate_fn: Any = None) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    batches = iter(DataLoader(samples, size, num_workers=WORKERS, collate_fn=collate_fn))
    return batches if collate_fn else ({k: v.numpy() for k, v in b.items()} for b in batches)


def work(ready: Any, samples: Samples, size: int, first: int) -> None:
    for at in range(first * size, len(samples), WORKERS * size):
        ready.put(dlpool.stack([samples[at + i] for i in range(size)]))


def with_processes(samples: Samples, size: int) -> Iterator[Any]:
    context = multiprocessing.get_context("spawn")
    queues = [context.Queue(2) for _ in range(WORKERS)]
    for first, ready in enumerate(queues):
        context.Process(target=work, args=(ready, samples, size, first), daemon=True).start()
    return (queues[index % WORKERS].get() for index in range(len(samples) // size))


def race(pipelines: dict[str, Pipeline], mib: int, rounds: int) -> dict[str, float]:
    """Milliseconds a batch, the median of seven spans a round. Start-up does not count, and
    nor does the odd span in which a pool grows because a queue is fuller than ever before."""
    size, warm_up, span = mib * MIB // SAMPLE_BYTES, max(24, 300 // mib), 2 * max(3, 150 // mib)
    times: dict[str, list[float]] = {name: [] for name in pipelines}
    totals = set()
    for _, (name, pipeline) in itertools.product(range(rounds), pipelines.items()):
        stamps, total = [], 0
        # Batches are left over, since the last ones have been made before they are asked for.
        for batch in pipeline(Samples(size * (warm_up + 7 * span + 8)), size):
            total += int(step(batch))
            stamps.append(time.perf_counter())
        times[name] += list(np.diff(stamps[warm_up::span][:8]) * 1e3 / span)
        totals.add(total)
    assert len(totals) == 1, "the pipelines disagree"
    return {name: statistics.median(each) for name, each in times.items()}


def collate(rounds: int) -> None:
    pipelines: dict[str, Pipeline] = {
        "dlpool": lambda *a: dlpool.prefetch(map(dlpool.stack, lists(*a))),
        "peer": lambda *a: in_thread(map(numpy_stack, lists(*a))),
    }
    rows = []
    for mib in (40, 80, 150):
        ours, theirs = race(pipelines, mib, rounds).values()
        rows.append([f"{mib} MiB", f"{ours:.2f}", f"{theirs:.2f} ({theirs / ours:.1f}x)"])
    title = "Collate and feed, in ms a batch (and how many times faster dlpool is). Target: 4x."
    show(title, ["Batch", "stack + prefetch", "np.stack + jax.device_put in a thread"], rows)


def workers(rounds: int) -> None:
    loaders: dict[str, Any] = {"Grain": with_grain}
    if importlib.util.find_spec("torch"):
        loaders["DataLoader"] = with_torch
    else:
        print("\nPyTorch is left out: it is not installed.")

    def ours(loader: Any, *arguments: Any) -> Iterable[Any]:
        return dlpool.prefetch(loader(*arguments, dlpool.stack))

    pipelines: dict[str, Pipeline] = {}
    for name, loader in loaders.items():
        pipelines[name] = lambda *a, loader=loader: in_thread(loader(*a))
        pipelines[f"{name} + dlpool"] = partial(ours, loader)
    pipelines["Queue + dlpool"] = lambda *a: dlpool.prefetch(with_processes(*a))
    rows = []
    for mib in (5, 40, 150):
        times = race(pipelines, mib, rounds)
        best = min(times[name] for name in loaders)
        ratios = {
            name: f" ({best / ms:.1f}x)" * (name not in loaders) for name, ms in times.items()
        }
        rows.append([f"{mib} MiB", *(f"{ms:.2f}{ratios[name]}" for name, ms in times.items())])
    title = f"From {WORKERS} worker processes, in ms a batch (and against the faster peer)"
    show(f"{title}. Target: 6x.", ["Batch", *pipelines], rows)


def small(rounds: int) -> None:
    def array(nbytes: int) -> NDArray[np.float32]:
        """As `malloc` mostly places one. JAX does not copy one that is aligned to 64 bytes."""
        memory = np.ones(nbytes // 4 + 16, np.float32)
        return memory[(16 - memory.ctypes.data) % 64 // 4 :][: nbytes // 4]

    def loop(feed: Callable[[Iterable[Any]], Iterable[Any]], tree: Any, count: int) -> None:
        for batch in feed(itertools.repeat(tree, count)):
            jax.block_until_ready(batch)

    cases = {size_text(n): array(n) for n in (4 * KIB, 64 * KIB, 512 * KIB, MIB, 5 * MIB)}
    cases["200 leaves of 1 KiB"] = {f"leaf{index}": array(KIB) for index in range(200)}
    feeds = [partial(map, dlpool.device_put), partial(map, jax.device_put)]
    feeds += [dlpool.prefetch, in_thread]
    rows = []
    for name, tree in cases.items():
        count = 20 if isinstance(tree, dict) else 200
        timers = [timeit.Timer(partial(loop, feed, tree, count), "gc.enable()") for feed in feeds]
        runs = [[timer.timeit(1) / count for timer in timers] for _ in range(15 * rounds + 1)]
        rows.append([name])
        for ours, theirs in np.median(runs[1:], axis=0).reshape(2, 2) * 1e6:
            rows[-1] += [f"{ours:.0f}", f"{theirs:.0f} ({theirs / ours:.2f}x)"]
    title = "Small batches, in µs each (and how many times faster dlpool is). Target: 1x."
    headers = ["Batch", "device_put", "jax.device_put", "prefetch", "jax.device_put in a thread"]
    show(title, headers, rows)


def main() -> None:
    cases = {"collate": collate, "workers": workers, "small": small}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases, action="append")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    warnings.filterwarnings("ignore", ".*fork")  # DataLoader's workers never use JAX.
    images()
    for case in options.only or cases:
        cases[case](options.rounds)


if __name__ == "__main__":
    main()
