"""Publishing in a subprocess, with fault injection."""

import multiprocessing
import os
import resource
import signal
import sys

from melaflow.errors import Refusal
from melaflow.registry.publish import publish_run

# Forks of one process that has imported the publish step, but not torch, start at once.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["melaflow.registry.publish", "melaflow.store.bucket"])


class Publisher:
    """`before_write(count)` is called in the process before each change to the store."""

    def __init__(self, arguments, *, prepare=None, before_write=None):
        self._refusals = PROCESSES.SimpleQueue()
        process_arguments = (arguments, dict(os.environ), prepare, before_write, self._refusals)
        self._process = PROCESSES.Process(target=_publish, args=process_arguments, daemon=True)
        self._process.start()

    def wait_for_outcome(self):
        """The word "published" or "killed", or the message of a refusal."""
        self._process.join(180)
        if not self._refusals.empty():
            return self._refusals.get()
        return {0: "published", -signal.SIGKILL: "killed"}[self._process.exitcode]


def kill_at_write(write_index, count):
    if count == write_index:
        os.kill(os.getpid(), signal.SIGKILL)


def pause_at_write(write_index, barrier, count):
    """Wait at `barrier` twice, so that the test can act between the two."""
    if count == write_index:
        barrier.wait(120)
        barrier.wait(120)


def limit_file_size(size):
    """The kernel then fails a longer write part of the way through, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def _publish(arguments, environment, prepare, before_write, refusals):
    os.environ.clear()
    os.environ.update(environment)
    location, count = arguments["parameters"].settings["store"], 0

    def audit_write(event, details):
        nonlocal count
        if _is_store_write(location, event, details):
            count += 1
            before_write(count)

    if before_write:
        sys.addaudithook(audit_write)
    if prepare:
        prepare()
    try:
        publish_run(**arguments)
    except Refusal as refusal:
        refusals.put(str(refusal))


def _is_store_write(location, event, details):
    """A rename into the directory, or a request that changes the bucket, except for its lock."""
    if event == "os.rename":
        return str(details[1]).startswith(location)
    if event == "http.client.send":
        request = details[1].partition(b"\r\n")[0]
        return request.startswith((b"PUT /", b"POST /", b"DELETE /")) and b"/lock" not in request
    return False
