import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial

from melaflow.parallel import map_in_processes
from tests.samples import capture_refusal

KILLED_SCRIPT = """
import contextlib, functools, os, signal
from melaflow.parallel import map_in_processes
results = map_in_processes(functools.partial(contextlib.nullcontext, abs), range(-9, 10**6))
print(next(results), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_worker_processes_need_no_main_guard_and_exit_with_a_killed_parent(tmp_path):
    """The workers inherit standard output, so it closes only when all of them have exited."""
    (tmp_path / "script.py").write_text(KILLED_SCRIPT)
    working_directory = tmp_path / "project"
    working_directory.mkdir()
    (working_directory / "numpy.py").write_text("print('shadowed', flush=True); raise SystemExit")
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"],
        cwd=working_directory,
        capture_output=True,
        text=True,
        timeout=30,
    )
    assert (result.returncode, result.stdout) == (-signal.SIGKILL, "9\n")


def test_a_killed_worker_process_is_reported_as_a_refusal():
    results = map_in_processes(partial(nullcontext, signal.raise_signal), [signal.SIGKILL])
    assert "LOKY_MAX_CPU_COUNT" in capture_refusal(list, results)


def test_an_interrupted_map_skips_the_queued_items():
    """The first chunk takes no time, and each later one would take 16 seconds."""
    results = map_in_processes(partial(nullcontext, time.sleep), [0] * 32 + [0.5] * 200)
    next(results)
    start_time = time.monotonic()
    results.close()
    assert time.monotonic() - start_time < 12
