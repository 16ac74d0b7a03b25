"""Says where figures were taken."""

import os
import platform
import re
import sys
from pathlib import Path

from harness import CORES, QUICK
from results import Results

PACKAGES = ["jax", "numpy", "pyarrow", "torch", "grain", "pyopencl", "cupy"]


def processor() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {CORES} cores"


def caption(*, on_gpu: bool) -> str:
    """Names the packages that this process has used."""
    used = [f"{name} {sys.modules[name].__version__}" for name in PACKAGES if name in sys.modules]
    versions = ", ".join([f"Python {platform.python_version()}", *used])
    source = "From a GPU, with" if on_gpu else "From the CPU:"
    return f"*{source} {processor()}; {versions}.{' A quick run, of few rounds.' * QUICK}*"


def describe() -> Results:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    virtual = " hypervisor" in Path("/proc/cpuinfo").read_text()
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    mode = re.findall(r"\[(\w+)]", setting.read_text())[0] if setting.exists() else "never"
    kernel = ".".join(platform.release().split(".")[:2])
    yield (
        f"The {'virtual ' * virtual}machine: {processor()}, {memory:.0f} GiB, Linux {kernel} with "
        f"huge pages set to `{mode}`, and {' '.join(platform.libc_ver())}."
    )
