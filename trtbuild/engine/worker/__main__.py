"""Runs the worker process, which reads one job from stdin and writes events as lines of JSON."""

from __future__ import annotations

import importlib
import json
import logging
import os
import pkgutil
import sys
import threading
import traceback
from typing import Any

from trtbuild import progress
from trtbuild.engine.library import load_tensorrt
from trtbuild.errors import InternalError, TrtbuildError


class _Events(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.stream = os.fdopen(os.dup(1), "w", encoding="utf-8", buffering=1)
        os.dup2(2, 1)  # Libraries print to stdout, which must not mix with the events.

    def send(self, kind: str, content: Any) -> None:
        self.stream.write(json.dumps({kind: content}) + "\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", record.getMessage())


def _exit_with_parent(pipe: int) -> None:
    os.read(pipe, 1)  # This returns when the parent exits, even if it was killed by SIGKILL.
    os._exit(1)


def main(kind: str) -> None:
    events = _Events()
    logging.getLogger("trtbuild").addHandler(events)
    logging.getLogger("trtbuild").setLevel(logging.INFO)
    job = pkgutil.resolve_name(kind).model_validate_json(sys.stdin.buffer.readline())
    pipe = os.dup(0)  # On Windows, a blocking read on descriptor 0 stalls the loading of DLLs.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_exit_with_parent, args=[pipe], daemon=True).start()
    try:
        with progress.listening(lambda *step: events.send("progress", step)):
            handler = importlib.import_module(f".{job.handler}", __package__)
            result = handler.handle(load_tensorrt(job.module), job)
        events.send("result", result.model_dump(mode="json"))
    except TrtbuildError as error:
        events.send("error", [type(error).__name__, error.what, error.fix, error.key])
    except OSError as error:
        events.send("error", ["MachineError", str(error), None, []])
    except MemoryError:
        events.send("error", ["MachineError", "this machine ran out of memory", None, []])
    except Exception as error:
        events.send("log", traceback.format_exc())
        bug = InternalError.of(error)
        events.send("error", ["InternalError", bug.what, bug.fix, []])


if __name__ == "__main__":
    main(sys.argv[1])
