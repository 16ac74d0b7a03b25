"""A short run of stress.py. Run that itself for a long one."""

import opencl
from helpers import run


def test_threads_that_do_everything_at_once_see_no_wrong_byte_and_leak_nothing():
    script = "import sys, stress; sys.argv[1:] = ['--seconds=4']; stress.main()"
    assert run(script, JAX_PLATFORMS="cpu").endswith("no wrong byte and no leak")


@opencl.pocl_needed
def test_threads_may_map_one_opencl_buffer_at_once():
    script = """
        import threading, dlpool
        buf, addresses = dlpool.zeros(64, "uint8", device="opencl"), set()

        def look():
            for _ in range(1500):
                addresses.add(buf.numpy().ctypes.data)

        threads = [threading.Thread(target=look) for _ in range(8)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        print(len(addresses))
    """
    assert run(script, AF_OPENCL_CPU_OFFLOAD="1") == "1"
