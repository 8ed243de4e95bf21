"""Starts the processes of a local run, replacing kfp.local's own launcher.

That one rewrites `python3` inside parameters, fails on a space in the interpreter's path, hides a
failure's cause, and orphans a step when the runner dies.
"""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from melaflow import events, resource_errors
from melaflow.components.runtime import REFUSAL_EXIT_STATUS, RUNNER_SOCKET
from melaflow.registry.runs import POD_VARIABLES

_MIN_FREE_BYTES = 1 << 20
# The shell reports a signal as 128 plus its number.
_SIGKILL_STATUSES = (128 + signal.SIGKILL, -signal.SIGKILL)


class Launcher:
    """Runs one step at a time and relays its events. After a failure it starts no more."""

    def __init__(self, log: TextIO, script_directory: Path) -> None:
        self.failure: str | None = None
        self._log = log
        self._script_directory = script_directory
        self._stopped = False
        self._socket: socket.socket | None = None

    def run(self, command: Sequence[str]) -> bool:
        """Run a lightweight component's command line, and return whether it succeeded."""
        # Even in a notebook's pod, the steps share one disk and may use a directory as the store.
        environment = {k: value for k, value in os.environ.items() if k not in POD_VARIABLES}
        self._socket, child_socket = socket.socketpair()
        with self._socket, child_socket:
            if self._stopped or self.failure:
                return False
            process = subprocess.Popen(
                self._adapt_command(command),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[child_socket.fileno()],
                env=environment | {RUNNER_SOCKET: str(child_socket.fileno())},
            )
            child_socket.close()
            title, cause = self._relay_events(self._socket)
            status = process.wait()
        if status != 0:
            inputs = json.loads(command[command.index("--executor_input") + 1])
            output_directory = Path(inputs["outputs"]["outputFile"]).parent
            self.failure = self._describe_failure(status, title, cause, output_directory)
            shutil.rmtree(output_directory, ignore_errors=True)
        return status == 0

    def stop(self) -> None:
        """Terminate the running step, from any thread."""
        self._stopped = True
        if self._socket:
            with suppress(OSError):  # It has already exited.
                self._socket.shutdown(socket.SHUT_WR)

    def _adapt_command(self, command: Sequence[str]) -> list[str]:
        shell, flags, script, *arguments = command
        # KFP never removes that directory. -P stops the user's modules from shadowing ours.
        script = script.replace("python3", f"{shlex.quote(sys.executable)} -P", 1)
        script = script.replace("$(mktemp -d)", shlex.quote(str(self._script_directory)), 1)
        return [shell, flags, script, *arguments]

    def _relay_events(self, connection: socket.socket) -> tuple[str, str]:
        """Emit the step's events until it exits. Returns its title and its error message."""
        title, cause = "A step", ""
        with connection.makefile("rb") as lines:
            for line in lines:
                event = events.Event(**json.loads(line))
                if event.kind == "refused":
                    cause = event.text
                    continue
                if event.kind == "started":
                    title = event.text
                events.emit_event(event)
        return title, cause

    def _describe_failure(self, status: int, title: str, cause: str, output_directory: Path) -> str:
        if status == REFUSAL_EXIT_STATUS:
            return cause
        # Libraries report a full disk in many ways, down to a signal from a mapped file.
        paths = [self._script_directory, next(filter(Path.exists, output_directory.parents))]
        if any(shutil.disk_usage(path).free < _MIN_FREE_BYTES for path in paths):
            return resource_errors.DISK_FULL
        if status in _SIGKILL_STATUSES:
            return f"{title} was killed, probably out of memory. Lower batch_size or image_size."
        return f"{title} failed: {cause or f'exit status {status}'}\nDetails: {self._log.name}"
