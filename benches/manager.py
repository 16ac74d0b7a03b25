"""The calls around allocation: copies, `dlpool.af`, sharing, listing, and starting up."""

import ctypes
import subprocess
import sys
import time
from multiprocessing import shared_memory

import numpy as np
from bench import KIB, MIB, race, show, size_text

import dlpool


def open_by_name(name: str) -> None:
    shared_memory.SharedMemory(name).close()


def against_peers() -> None:
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    pool = dlpool.get_pool("host")
    names = {**globals(), "pool": pool, "af": dlpool.af, "libc": libc}
    pairs = {
        "pool.asarray(x)": "x.copy()",
        "buf[...] = x": "y[...] = x",
        "pool.zeros(n, 'uint8').numpy()[::4096] = 1": "np.zeros(n, 'uint8')[::4096] = 1",
        "buf.numpy()": "np.frombuffer(y, 'uint8')",
        "np.from_dlpack(buf)": "np.from_dlpack(y)",
        "af.free_host(af.alloc_host(n))": "libc.free(libc.malloc(n))",
        "dlpool.open(shared.share())": "open_by_name(segment.name)",
    }
    columns = []
    for n in (sizes := [4 * KIB, MIB, 64 * MIB]):
        x, segment = np.ones(n, "uint8"), shared_memory.SharedMemory(create=True, size=n)
        made = {"buf": pool.asarray(x), "shared": pool.asarray(x, shared=True), "y": x.copy()}
        given = {**names, **made, "n": n, "x": x, "segment": segment}
        times = [race([ours, peer], given) for ours, peer in pairs.items()]
        columns.append([f"{ours:,.0f} ({peer / ours:.2f}x)" for ours, peer in times])
        segment.unlink()
    rows = [
        [f"`{a}`", f"`{b}`", *cells] for (a, b), *cells in zip(pairs.items(), *columns, strict=True)
    ]
    title = "Calls on the host, in ns (and how many times faster than the peer)"
    show(title, ["Call", "Peer", *map(size_text, sizes)], rows)


def listing() -> None:
    rows = []
    for count in (10, 100_000):
        pool = dlpool.Pool("host")
        buffers = [pool.alloc(KIB, tag="block") for _ in range(count)]
        stats, objects = race(["pool.stats()", "pool.objects()"], {"pool": pool})
        rows.append([f"{len(buffers):,}", f"{stats:,.0f} ns", f"{objects / 1e6:.3f} ms"])
    show("Looking into a pool", ["Blocks", "`stats()`", "`objects()`"], rows)


def starting() -> None:
    def milliseconds(args: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *args.split()], check=True, stdout=subprocess.DEVNULL)
        return 1e3 * (time.perf_counter() - start)

    commands = [
        "-c __import__('numpy')",
        "-c __import__('numpy'),__import__('dlpool')",
        "-m this",
        "-m dlpool run -m this",
        "-m dlpool info",
    ]
    rounds = [[milliseconds(command) for command in commands] for _ in range(15)]
    best = [f"{min(column):.0f}" for column in zip(*rounds, strict=True)]
    show("Starting Python, in ms", ["Arguments", "ms"], list(zip(commands, best, strict=True)))


if __name__ == "__main__":
    against_peers()
    listing()
    starting()
