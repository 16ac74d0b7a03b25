"""Threads, fork, import and exit."""

import random
from concurrent.futures import ThreadPoolExecutor

import capsules
import gpu
import numpy as np
import pytest
from helpers import MIB, run


def test_threads_never_share_a_block_while_others_collect_and_delete(pool):
    pool.limit = 32 * MIB

    def work(seed):
        rng = random.Random(seed)
        for _ in range(150):
            data = np.full(rng.choice([10, 5000, 300_000, 3 * MIB]), seed, np.uint8)
            buf = pool.asarray(data, timeout=60)
            managed = capsules.consume(
                buf.__dlpack__(dl_device=(1, 0) if pool.device == "opencl:0" else None)
            )
            if rng.random() < 0.1:
                pool.collect()
            assert np.array_equal(buf.numpy(), data)
            del buf
            capsules.delete_on_a_native_thread(managed)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    pool.collect()
    stats = pool.stats()
    assert (stats.lock_buffers, stats.reserved_bytes, stats.hits + stats.misses) == (0, 0, 900)
    assert stats.peak_reserved_bytes <= 32 * MIB


def test_import_loads_no_framework_no_driver_and_starts_no_thread():
    script = """
        import os, sys, numpy
        threads = os.listdir("/proc/self/task")
        import dlpool
        assert os.listdir("/proc/self/task") == threads
        dlpool.zeros(3, "float32", device="host")
        print({"jax", "ml_dtypes"} & set(sys.modules), "libcuda" in open("/proc/self/maps").read())
    """
    assert run(script) == "set() False"


def test_fork_at_any_moment_gives_the_child_a_working_pool():
    script = """
        import os, threading, dlpool
        from helpers import eventually
        pool, running = dlpool.Pool("host", idle_timeout=0.02), True
        kept = pool.asarray([1, 2, 3])

        def churn():
            while running:
                pool.zeros(5 << 20, "uint8")
                pool.collect()

        threads = [threading.Thread(target=churn) for _ in range(2)]
        [thread.start() for thread in threads]
        statuses = set()
        for _ in range(30):
            if (pid := os.fork()) == 0:
                assert kept.numpy().tolist() == [1, 2, 3]
                kept[...] = 0
                assert not pool.zeros(40 << 20, "uint8").numpy().any()
                eventually(lambda: pool.stats().reserved_bytes < 40 << 20)
                os._exit(0)
            statuses.add(os.waitpid(pid, 0)[1])
        running = False
        print(statuses, kept.numpy().tolist())
    """
    assert run(script) == "{0} [1, 2, 3]"


@gpu.needed
@pytest.mark.parametrize("name", ["cuda", "pinned"])
def test_a_forked_child_is_refused_driver_memory_and_leaves_it_alone(name):
    script = f"""
        import os, sys, dlpool, pytest
        pool = dlpool.Pool({name!r})
        kept = pool.asarray([1, 2, 3])
        pool.alloc(100)
        if (pid := os.fork()) == 0:
            uses = [kept.numpy, pool.collect, lambda: pool.alloc(100)]
            for use in [*uses, lambda: dlpool.Pool({name!r})]:
                with pytest.raises(dlpool.DeviceError, match="spawn"):
                    use()
            del kept, pool
            assert dlpool.zeros(2, "int8", device="host").nbytes == 2
            sys.exit()
        print(os.waitpid(pid, 0)[1], kept.numpy().tolist())
    """
    assert run(script) == "0 [1, 2, 3]"


def test_the_process_exits_cleanly_in_any_state(device):
    script = f"""
        import threading, jax, dlpool
        pool = dlpool.Pool({device!r}, limit="8MiB", idle_timeout=0.01)
        locked = pool.alloc("4MiB")
        cycle = [pool(100) if {device == "opencl"} else pool.alloc(100).__dlpack__()]
        locked.lock()
        cycle.append(cycle)
        array = jax.jit(lambda x: x @ x)(dlpool.zeros((900, 900), "f4", device="host").to_jax())

        def churn():
            while True:
                pool.zeros(1 << 20, "uint8")
                pool.collect()

        for target in (churn, lambda: pool.alloc("8MiB", timeout=None)):
            threading.Thread(target=target, daemon=True).start()
        raise SystemExit(3)
    """
    assert run(script, status=3) == ""


@gpu.needed
@pytest.mark.parametrize("call", ["pool.alloc(1, stream=Slow())", "pool.empty(1, Slow())"])
def test_a_daemon_thread_in_a_callback_does_not_abort_the_exit(call):
    script = f"""
        import threading, time, numpy, dlpool
        pool = dlpool.Pool("cuda")

        class Slow:
            dtype = property(lambda self: time.sleep(0.001) or numpy.dtype("f4"))
            __cuda_stream__ = lambda self: time.sleep(0.001) or (0, 1)
            __del__ = lambda self, sleep=time.sleep: sleep(0.001)

        def churn():
            while True:
                {call}

        for _ in range(4):
            threading.Thread(target=churn, daemon=True).start()
        time.sleep(0.2)
    """
    assert run(script) == ""
