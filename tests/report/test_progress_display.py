import itertools
import time

import pytest

from melaflow import events
from melaflow.report import progress_display


@pytest.fixture(autouse=True)
def _unset_terminal_variables(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def test_a_log_gets_a_plain_line_per_interval_with_the_remaining_time(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr("rich.console.monotonic", lambda: now)
    with progress_display.display_events():
        events.emit_event(events.Event("started", "Train"))
        with events.track_progress("Epochs", 100) as advance:
            for _ in itertools.repeat(None, 100):
                now += 1
                advance(1)
        events.emit_event(events.Event("finished", "done"))
    captured = capsys.readouterr()
    assert captured.out == ""
    assert captured.err.splitlines() == [
        "Train",
        "  Epochs: 31%, 1 min 09 s left",
        "  Epochs: 62%, 38 s left",
        "  Epochs: 93%, 7 s left",
        "  done",
    ]


def test_a_terminal_gets_a_bar_and_its_cursor_back_after_an_error(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with (
        pytest.raises(KeyboardInterrupt),
        progress_display.display_events(),
        events.track_progress("[Epochs]", 4, done=1),
    ):
        raise KeyboardInterrupt
    output = capsys.readouterr().err
    assert "[Epochs]" in output
    assert "25%" in output
    assert output.rindex("\x1b[?25h") > output.rindex("\x1b[?25l")


def test_a_users_text_stays_text(capsys):
    path = "/" + "long " * 40 + "[bold]x[/bold] :smile:"
    with progress_display.display_events():
        events.emit_note(f"{path}\x1b[2J\r")
    assert capsys.readouterr().err == f"{path}\\x1b[2J\\x0d\n"
