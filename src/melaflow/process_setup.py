"""Interpreter and torch settings, for melaflow's own processes and never the Python API."""

import atexit
import gc
import os
import sys
from pathlib import Path


def tune_process() -> None:
    """Call this before torch is imported."""
    # Importing torch and timm allocates millions of live objects. Traversing them in each garbage
    # collection, and once more at exit, takes longer than the import.
    gc.set_threshold(200_000)
    atexit.register(_skip_final_collection)
    # A network's first batches otherwise spend a second on page faults. torch warns if huge pages
    # are enabled and the kernel lacks them.
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # On a GPU, torch otherwise dispatches outer-product `bmm` calls, as in the GRU's backward pass,
    # to Triton, which needs a C compiler at run time.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    # An OpenMP thread that spins at a barrier takes the core from the thread that it waits for,
    # whenever another process is busy.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def _skip_final_collection() -> None:
    """The last exit handler. Triton would report each uncollected object as a leak on stderr."""
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
