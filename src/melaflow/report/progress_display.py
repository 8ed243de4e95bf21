"""Displays events on standard error: progress bars in a terminal, plain lines in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress
from rich.console import Console
from rich.text import Text

from melaflow import events
from melaflow.report.escaping import escape_text

_LOG_INTERVAL_SECONDS = 30


class _EscapingConsole(Console):
    """Escapes every string that it renders, so that no caller can forget to."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escape_text(text), **options)


def create_console(*, stderr: bool = False) -> Console:
    """A console without markup or line breaks inside a path, which escapes control characters."""
    return _EscapingConsole(
        stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True
    )


def format_duration(seconds: float) -> str:
    minutes, remainder = divmod(round(seconds), 60)
    return f"{minutes} min {remainder:02d} s" if minutes else f"{remainder} s"


@contextmanager
def display_events() -> Iterator[None]:
    """Display the events that are emitted inside the block."""
    display = _ProgressDisplay(create_console(stderr=True))
    try:
        with events.add_listener(display.handle_event):
            yield
    finally:
        display.clear_tasks()


class _ProgressDisplay:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(text_format_no_percentage="{task.completed:,.0f}"),
            progress.TimeRemainingColumn(compact=True),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            speed_estimate_period=300,
            disable=not console.is_interactive,
        )
        self._tasks: dict[str, progress.TaskID] = {}
        self._logged_at = time.monotonic()
        self._indent = ""

    def handle_event(self, event: events.Event) -> None:
        text = escape_text(event.text)
        if event.kind == "progress":
            self._update_task(self._indent + text, event.done, event.total)
        elif event.kind == "started":
            self._console.print(text, style="bold")
            self._indent = "  "
            self._logged_at = time.monotonic()
        elif event.kind == "finished":
            self.clear_tasks()
            self._console.print(self._indent + text, style="dim")
            self._indent = ""
        elif event.kind == "refused":
            self.clear_tasks()
            self._console.print(text, style="red")
        else:
            self._console.print(self._indent + text)

    def clear_tasks(self) -> None:
        for text in list(self._tasks):
            self._remove_task(text)

    def _update_task(self, text: str, done: int, total: int | None) -> None:
        if text not in self._tasks:
            self._tasks[text] = self._bars.add_task(text, total=total, completed=done)
            self._bars.start()
        self._bars.update(self._tasks[text], total=total, completed=done)
        if done == total:
            self._remove_task(text)
        elif self._bars.disable and time.monotonic() - self._logged_at > _LOG_INTERVAL_SECONDS:
            self._logged_at = time.monotonic()
            [task] = [task for task in self._bars.tasks if task.id == self._tasks[text]]
            count = f"{done / total:.0%}" if total else f"{done:,}"
            eta = f", {format_duration(task.time_remaining)} left" if task.time_remaining else ""
            self._console.print(f"{text}: {count}{eta}")

    def _remove_task(self, text: str) -> None:
        self._bars.remove_task(self._tasks.pop(text))
        if not self._tasks and self._bars.live.is_started:
            self._bars.stop()
