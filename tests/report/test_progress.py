import io
import time

from rich.console import Console

from trtbuild.report import terminal


def test_a_long_step_keeps_writing_to_a_log(monkeypatch):
    monkeypatch.setattr(terminal, "SECONDS_BETWEEN_LINES", 0.01)
    bars, deadline = (
        terminal.ProgressBars(Console(file=(log := io.StringIO()))),
        time.monotonic() + 30,
    )
    with bars:
        bars.show("net", "searching", 3, 150)
        while "after" not in log.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    first, second, *_ = log.getvalue().splitlines()
    assert first == "net: searching" and second.startswith("net: searching, 3 of 150, after ")
