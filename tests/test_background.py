"""A background task reports to its caller, and stops when it is cancelled."""

import itertools
import threading

import pytest

from trtbuild import background, progress, stopwatch


def test_progress_is_held_back_until_the_caller_waits():
    heard, has_stepped = [], threading.Event()

    def work():
        progress.step("building", 1, 2)
        has_stepped.set()
        return "plan"

    with progress.listening(lambda *step: heard.append((*step, threading.current_thread()))):
        task = background.Task(work)
        has_stepped.wait()
        assert heard == []
        assert task.result() == "plan"
    assert heard == [("building", 1, 2, threading.current_thread())]


def test_an_error_is_raised_only_by_result():
    with background.Task(lambda: 1 / 0) as task:
        task.wait()
        with pytest.raises(ZeroDivisionError):
            task.result()


def test_leaving_the_block_stops_the_task_at_its_next_step():
    def endless():
        for done in itertools.count():
            try:
                progress.step("searching", done)
            except Exception:
                continue

    with pytest.raises(KeyboardInterrupt), background.Task(endless) as task:
        raise KeyboardInterrupt
    with pytest.raises(background.Cancelled):
        task.result()


def test_a_task_that_waits_for_another_can_be_cancelled():
    release = threading.Event()
    slow = background.Task(lambda: release.wait(60))
    waiting = background.Task(slow.wait)
    waiting.cancel()
    release.set()
    assert slow.result() is True
    with pytest.raises(background.Cancelled):
        waiting.result()


def test_a_stuck_task_is_interrupted_and_its_own_error_is_dropped():
    is_stuck, released = threading.Event(), threading.Event()

    def stuck():
        with background.interruptible(released.set):
            is_stuck.set()
            released.wait()
            raise OSError("killed")

    with background.Task(stuck) as task:
        is_stuck.wait()
    with pytest.raises(background.Cancelled):
        task.result()


def test_a_stage_counts_neither_inner_stages_nor_waiting(monkeypatch):
    now, may_finish = [0.0], threading.Event()
    monkeypatch.setattr(stopwatch.time, "perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds

    @stopwatch.stage("plan")
    def plan():
        progress.step("building")
        may_finish.wait()
        spend(4)

    with stopwatch.recording() as laps, stopwatch.stage("precision"):
        spend(1)
        with stopwatch.stage("passes"):
            spend(2)
        with progress.listening(lambda *_: may_finish.set()):
            background.Task(plan).wait()
    assert list(laps.totals().items()) == [("passes", 2), ("precision", 1), ("plan", 4)]
