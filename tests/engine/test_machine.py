"""Machines with several users, or with several releases of CUDA."""

import os
import sys
import threading

import pytest

from trtbuild import MachineError
from trtbuild.engine.locks import taking_turns
from trtbuild.engine.worker.cuda_runtime import folder_for_driver
from trtbuild.engine.worker.process import _times_kernels

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX names and permissions")


def test_the_cuda_runtime_follows_the_driver(tmp_path):
    folders = {major: tmp_path / f"cu{major}" for major in (13, 12)}
    for major, folder in folders.items():
        folder.mkdir()
        (folder / f"libcudart.so.{major}").touch()
    for driver, runtime in [(12, 12), (13, 13), (14, 13)]:
        assert folder_for_driver(folders.values(), driver) == folders[runtime]
    assert folder_for_driver([tmp_path], 12) is None
    with pytest.raises(MachineError, match="pip install nvidia-cuda-runtime-cu12"):
        folder_for_driver([folders[13]], 12)


def test_the_next_user_can_open_the_lock_whatever_the_umask(tmp_path):
    before = os.umask(0o077)
    try:
        with taking_turns(tmp_path / "lock", "timing"):
            assert (tmp_path / "lock").stat().st_mode & 0o044 == 0o044
    finally:
        os.umask(before)


def test_a_lock_file_that_can_only_be_read_still_makes_others_wait(tmp_path, caplog):
    (lock := tmp_path / "lock").touch(0o444)
    order = []

    def second():
        with taking_turns(lock, "timing"):
            order.append("second")

    with taking_turns(lock, "timing"):
        (thread := threading.Thread(target=second)).start()
        thread.join(0.2)
        order.append("first")
    thread.join()
    assert (order, caplog.text) == (["first", "second"], "")


def test_a_stuck_or_unusable_lock_stops_nobody(tmp_path, caplog):
    with taking_turns(tmp_path / "lock", "timing"), taking_turns(tmp_path / "lock", "timing", 0):
        assert "still locked" in caplog.text
    (tmp_path / "link").symlink_to("nowhere")
    with taking_turns(tmp_path / "link", "timing"):
        assert len(caplog.records) == 2
    assert not (tmp_path / "nowhere").exists()


def test_mixed_shapes_are_timed_under_the_lock(monkeypatch):
    from trtbuild.engine.worker.traffic import TrafficJob

    monkeypatch.setattr("trtbuild.engine.worker.process.find_gpu", lambda index: "a GPU")
    fields = {"module": "tensorrt_rtx", "options": {}, "onnx": "a", "plan": "b", "inputs": "c"}
    assert _times_kernels(TrafficJob(**fields, calls=1))
