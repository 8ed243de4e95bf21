"""The settings that melaflow's processes apply before they import torch."""

import os
import subprocess
import sys

import pytest


def test_a_tuned_process_dispatches_no_operator_to_triton():
    """Triton needs a C compiler. A CUDA build registers its operators even without a GPU."""
    code = (
        "from melaflow.process_setup import tune_process; tune_process();"
        " from torch._native.registry import get_dsl_operations;"
        " print(get_dsl_operations('triton'))"
    )
    environment = {k: v for k, v in os.environ.items() if k != "TORCH_DISABLE_NATIVE_JIT"}
    output = subprocess.check_output([sys.executable, "-P", "-c", code], env=environment, text=True)
    assert output == "[]\n"


def run_python(code, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "OPEN"))}
    command = [sys.executable, "-P", "-c", code]
    return subprocess.check_output(command, env=inherited | variables, text=True).split()


@pytest.mark.parametrize(
    ("variables", "expected"), [({}, "PASSIVE"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE")]
)
def test_openmp_threads_sleep_unless_the_user_sets_a_wait_policy(variables, expected):
    code = (
        "from melaflow.process_setup import tune_process; tune_process();"
        " import os; print(os.environ['OMP_WAIT_POLICY'])"
    )
    assert run_python(code, **variables) == [expected]


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "1"), ({"OMP_NUM_THREADS": "2", "OPENCV_FOR_THREADS_NUM": "2"}, "2")],
)
def test_thread_pools_follow_the_core_count_unless_the_user_sizes_them(variables, expected):
    """loky's variable stands for a cgroup quota, which the libraries can't see either."""
    code = (
        "from melaflow import parallel;"
        " parallel.limit_thread_pools();"
        " import threadpoolctl; (blas,) = threadpoolctl.threadpool_info(); import cv2, pyarrow;"
        " print(blas['num_threads'], cv2.getNumThreads(), pyarrow.cpu_count())"
    )
    assert run_python(code, LOKY_MAX_CPU_COUNT="1", **variables) == [expected] * 3
