"""Loads TensorRT, plugins and plans, and collects TensorRT's log messages."""

from __future__ import annotations

import ctypes
import importlib
import logging
import re
from collections import deque
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from trtbuild.engine.gpu import driver
from trtbuild.engine.plan_file import open_plan
from trtbuild.errors import MachineError, RecipeError, first_line
from trtbuild.targets.target import Target, of_module

logger = logging.getLogger(__name__)
_MAX_MESSAGES = 4096  # The limit keeps a long-running server's memory bounded.
# Without a GPU, TensorRT-RTX logs these even when a build succeeds. On mainline they are real.
_SPURIOUS = re.compile(
    r"cudaError 35|cudaError 100|CUDA driver version is insuff|CUDA initializ", re.I
)


def load_tensorrt(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise MachineError(f"cannot import {module}: {first_line(error)}") from error


def target_of(trt: Any) -> Target:
    return of_module(trt.__name__, trt.__version__)


@cache
def log_of(trt: Any) -> Any:
    """Return this process's TensorRT logger, which keeps recent `errors` and `warnings`."""

    needs_no_gpu = target_of(trt).has("cpu_builds")

    class Log(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=_MAX_MESSAGES)
            self.warnings: deque[str] = deque(maxlen=_MAX_MESSAGES)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.INFO):
                logger.info(message)
            is_spurious = needs_no_gpu and _SPURIOUS.search(message)
            if int(severity) <= int(trt.ILogger.WARNING) and not is_spurious:
                (self.warnings if severity == trt.ILogger.WARNING else self.errors).append(message)

        def last_error(self) -> str:
            return self.errors[-1] if self.errors else "TensorRT gives no reason"

    return Log()


def load_plugins(trt: Any, libraries: Sequence[Path]) -> None:
    trt.init_libnvinfer_plugins(log_of(trt), "")
    for index, path in enumerate(libraries):
        try:
            library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)  # Older plugins register on load.
        except OSError as error:
            raise RecipeError(
                f"cannot load the plugin library: {error}", key=("builder", "plugins", index)
            ) from error
        if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
            registry = trt.get_plugin_registry()
            registry.load_library(str(path))


def load_plan(trt: Any, path: Path, *, host_code: bool = False, dla_core: int | None = None) -> Any:
    plan = open_plan(path).content()
    runtime = _runtime(trt)
    runtime.engine_host_code_allowed = host_code
    if dla_core is not None:
        runtime.DLA_core = dla_core
    if (engine := runtime.deserialize_cuda_engine(plan)) is not None:
        return engine
    raise MachineError(
        f"{trt.__name__} {trt.__version__} cannot load {path}: {log_of(trt).last_error()}",
        fix="use the TensorRT release and the type of GPU that the plan was built for",
    )


def refit(trt: Any, engine: Any, onnx: Path) -> None:
    """Load the weights from an ONNX file into a plan that was built without them."""
    log = log_of(trt)
    refitter = trt.Refitter(engine, log)
    weights_parser = trt.OnnxParserRefitter(refitter, log)
    if not (weights_parser.refit_from_file(str(onnx)) and refitter.refit_cuda_engine()):
        raise RecipeError(f"the weights of {onnx} do not match the plan: {log.last_error()}")


def is_stripped(trt: Any, engine: Any) -> bool:
    """Return whether the plan was built without weights.

    TensorRT before 10.14 cannot report this, so the result there is always False.
    """
    if not hasattr(trt, "EngineStat"):
        return False
    return bool(engine.get_engine_stat(trt.EngineStat.STRIPPED_WEIGHTS_SIZE) > 0)


def stream_weights(engine: Any) -> None:
    """Set the weight streaming budget, without which TensorRT loads every weight onto the GPU.

    Call this before creating an execution context, since the budget is fixed after that.
    """
    if not (size := engine.streamable_weights_size):
        return
    if size < 1 << 31:
        engine.weight_streaming_budget_v2 = engine.get_weight_streaming_automatic_budget()
    else:  # The bindings return the automatic budget as an int32, which would overflow.
        _, free, _ = driver().cuMemGetInfo()
        engine.weight_streaming_budget_v2 = min(size, (free or 0) // 2)


@cache
def _runtime(trt: Any) -> Any:
    """Return the process's one TensorRT runtime. It is cached since it must outlive its engines."""
    return trt.Runtime(log_of(trt))
