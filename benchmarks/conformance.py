"""Scores `trtbuild build` on ONNX's node conformance cases.

    python benchmarks/conformance.py --table conformance.tsv
    python benchmarks/conformance.py --table conformance.tsv --gpu --jobs 16 --minutes 3

A case is `ok` if it builds, and its patched graph gives the expected output in onnxruntime or in
ONNX's reference code. With --gpu its plan must give that output too. It is `refused` if
trtbuild names a cause in the model. These fail the run: `wrong`, `recovered` (it built only without
one of our optional steps), `traceback` (an internal error) and `hang`.

The cases run in forked processes, so this needs POSIX.
"""

from __future__ import annotations

import argparse
import csv
import importlib
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import conformance_cases as cases
import numpy as np
from onnx.reference import ReferenceEvaluator, ops

import trtbuild
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import RunFailed, Session
from trtbuild.accuracy.verdict import trim_padding
from trtbuild.data import Array, Arrays, archive
from trtbuild.engine.gpu import driver
from trtbuild.engine.library import load_tensorrt
from trtbuild.engine.worker import process
from trtbuild.engine.worker.jobs import RunJob, RunResult
from trtbuild.graph import walk
from trtbuild.graph.io import files
from trtbuild.graph.io.skeleton import Skeleton
from trtbuild.passes.simplify import load_onnxsim
from trtbuild.recipe.schema.builder import Builder
from trtbuild.records.manifest import Manifest
from trtbuild.targets.target import resolve

_SECONDS_A_CASE = 120
_GROUP = 16  # This many cases share a process, so that CUDA starts only once for them.
_TF32_OPS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN")
_FAILURES = ("wrong", "recovered", "traceback", "hang")
_GENERATOR = """
import numpy as np
def samples():
    yield {k: v.view("bfloat16") if v.dtype.kind == "V" else v for k, v in np.load(%r).items()}
"""


class Row(NamedTuple):
    name: str
    op: str
    status: str
    passes: str = ""
    detail: str = ""


def close(actual: Array, expected: Array, *, tf32: bool) -> bool:
    """Integers must be equal. Floats get an absolute tolerance that scales with the tensor."""
    if actual.shape != expected.shape:
        return False
    if expected.dtype.kind in "biu":
        return bool((actual == expected).all())
    relative, absolute = (1e-3, 1e-6) if expected.itemsize == 4 else (1e-2, 1e-3)
    if tf32:
        relative, absolute = max(relative, 5e-3), 2e-3
    actual, expected = actual.astype(float), expected.astype(float)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
    return np.allclose(actual, expected, relative, absolute * scale, equal_nan=True)


def difference(actual: Arrays, expected: Arrays, *, tf32: bool = False) -> str | None:
    actual = trim_padding(actual, expected)
    for name, values in expected.items():
        if not close(found := actual[name], values, tf32=tf32):
            return f"`{name}` is {_sketch(found)}, not {_sketch(values)}"
    return None


def _sketch(values: Array) -> str:
    return f"{list(values.shape)} {values.ravel()[:16].astype(float).round(4).tolist()}"


def build(case: Path, inputs: Arrays, out: Path) -> Manifest:
    """Build a case as a user would, adding each input's shape or `values` when an error asks."""
    recipe: dict[str, Any] = {
        "model": {"onnx": str(case / cases.MODEL)},
        "inputs": {},
        "data": _write_sample(inputs, out),
    }
    while True:
        (out / "case.yaml").write_text(json.dumps(recipe))
        try:
            return trtbuild.build(out / "case.yaml", out)
        except trtbuild.RecipeError as error:
            name = str(error.key[1]) if error.key[:1] == ("inputs",) and error.key[1:] else ""
            if name not in inputs or name in recipe["inputs"]:
                raise
            recipe["inputs"][name] = {"shape": list(inputs[name].shape)}
            if "values" in (error.fix or ""):
                recipe["inputs"][name]["values"] = inputs[name].ravel().tolist()


def _write_sample(inputs: Arrays, out: Path) -> str:
    """Write the inputs as a sample, with 1 in place of NaN and infinity. Return the `data` key."""
    path = out / "sample.npz"
    np.savez(
        path, **{name: np.where(np.isfinite(v), v, np.ones_like(v)) for name, v in inputs.items()}
    )
    if all(values.dtype.isbuiltin == 1 for values in inputs.values()):
        return path.name if inputs else "random"
    (out / "sample.py").write_text(_GENERATOR % str(path))  # A .npz file loses bfloat16.
    return "sample.py:samples"


def graph_difference(onnx: Path, inputs: Arrays, expected: Arrays) -> str | None:
    """Describe how the graph's outputs differ from `expected`, or return None.

    Both onnxruntime and ONNX's reference code have bugs, so it is enough that one of them agrees.
    """
    graph = files.load(onnx)
    try:
        found = difference(Session(emulated(graph))(inputs), expected)
    except RunFailed as error:
        found = str(error)
    if found is None:
        return None
    feeds = {t.name: inputs[t.name].astype(walk.dtype_of(t)) for t in graph.inputs}
    results = ReferenceEvaluator(Skeleton.of(graph).whole()).run(list(expected), feeds)
    return (
        difference(dict(zip(expected, map(np.asarray, results), strict=True)), expected) and found
    )


def plan_difference(manifest: Manifest, out: Path, inputs: Arrays, expected: Arrays) -> str | None:
    paths = {role: out / f"case.{role}" for role in ("onnx", "plan", "inputs", "outputs")}
    job = RunJob(module=manifest.tensorrt_module, options=Builder(), **paths)
    archive.save(job.inputs, [inputs])
    if crash := process.run_job(job, RunResult).crash:
        return f"a kernel crashed with {crash}"
    uses_tf32 = any(node.op in _TF32_OPS for node in walk.nodes(files.load(job.onnx)))
    return difference(archive.load(job.outputs)[0][0], expected, tf32=uses_tf32)


def score(case: Path, out: Path, *, gpu: bool) -> tuple[str, str, str]:
    (inputs, expected), passes = archive.load(case / cases.ARRAYS)[0], ""
    try:
        manifest = build(case, inputs, out)
        passes = " ".join(each.name for each in manifest.passes if each.changes)
        if manifest.left_out:
            return "recovered", passes, "; ".join(map(str, manifest.left_out))
        if found := graph_difference(out / "case.onnx", inputs, expected):
            return "wrong", passes, f"in the graph, {found}"
        if gpu and (found := plan_difference(manifest, out, inputs, expected)):
            return "wrong", passes, f"in the plan, {found}"
    except trtbuild.InternalError as error:
        return "traceback", passes, error.what
    except trtbuild.TrtbuildError as error:
        # The source is ONNX, so a mismatch at any stage is a fault of our passes or of the plan.
        is_ours = isinstance(error, trtbuild.AccuracyError) or error.key == ("passes",)
        return "wrong" if is_ours else "refused", passes, error.what
    except Exception:
        return "traceback", passes, traceback.format_exc(limit=-4)
    return "ok", passes, ""


def _run_here(job: Any, answer: type, timeout: float | None = None) -> Any:
    handler = importlib.import_module(f"trtbuild.engine.worker.{job.handler}")
    return handler.handle(load_tensorrt(job.module), job)


def _forked(pending: list[Path], *, gpu: bool, shortcut: bool) -> Iterator[tuple[str, str, str]]:
    """Score cases in one forked process, until a case is not ok or kills the process.

    With `shortcut`, TensorRT runs in that process too, which saves starting a worker for each job.
    """
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child(root: str) -> None:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        run_job = process.run_job
        for name, module in list(sys.modules.items()):
            if shortcut and name.startswith("trtbuild.") and vars(module).get("run_job") is run_job:
                vars(module)["run_job"] = _run_here
        for case in pending:
            os.environ["TRTBUILD_CACHE_DIR"] = f"{root}/cache"
            sender.send(score(case, Path(tempfile.mkdtemp(dir=root)), gpu=gpu))

    with tempfile.TemporaryDirectory() as root:
        worker = multiprocessing.get_context("fork").Process(target=child, args=[root])
        worker.start()
        sender.close()
        try:
            result = ("ok", "", "")
            while result[0] == "ok":
                result = receiver.recv() if receiver.poll(_SECONDS_A_CASE) else ("hang", "", "")
                yield result
        except EOFError:
            return
        finally:
            worker.kill()
            worker.join()


def run_cases(group: list[Path], *, gpu: bool, deadline: float) -> list[Row]:
    results: list[tuple[str, str, str]] = []
    while (pending := group[len(results) :]) and time.monotonic() < deadline:
        results += (
            list(_forked(pending, gpu=gpu, shortcut=True))
            or list(_forked(pending[:1], gpu=gpu, shortcut=False))
            or [("traceback", "", "the process died")]
        )
    results += [("not run", "", "")] * len(pending)
    return [
        Row(case.name, cases.op_of(case), status, passes, " ".join(detail.split()))
        for case, (status, passes, detail) in zip(group, results, strict=True)
    ]


def _import_once() -> None:
    """Import what every case would otherwise import again after its fork."""
    module = resolve("auto").module
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(module == "tensorrt_rtx"))
    load_tensorrt(module)
    load_onnxsim()
    driver()
    ops.load_op("", "Add", None)
    for name in (
        "pipeline.build",
        "pipeline.exporting.whole_model",
        "precision.lowering",
        "passes.registry",
        "engine.worker.builder",
        "frontends.onnx",
    ):
        importlib.import_module(f"trtbuild.{name}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--table", type=Path, required=True, help="where to write one row a case")
    add("--cases", type=Path, default=Path(tempfile.gettempdir(), "onnx-node-cases"))
    add("--match", default="", help="only the cases whose name this regular expression finds")
    add("--again", action="store_true", help="keep the table's rows, but redo those not ok")
    add("--gpu", action="store_true", help="also run each plan")
    add("--jobs", type=int, default=1)
    add("--minutes", type=float, default=float("inf"), help="start no more cases after this long")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes

    rows: dict[str, Row] = {}
    if args.again:
        with args.table.open(newline="") as file:
            rows = {row[0]: Row(*row) for row in list(csv.reader(file, "excel-tab"))[1:]}
    done = {name for name, row in rows.items() if row.status == "ok"}
    chosen = [
        c for c in cases.folders(args.cases) if re.search(args.match, c.name) and c.name not in done
    ]
    _import_once()
    ordered = cases.varied_first(chosen)
    groups = [ordered[at : at + _GROUP] for at in range(0, len(ordered), _GROUP)]
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
        scoring = [pool.submit(run_cases, each, gpu=args.gpu, deadline=deadline) for each in groups]
        for finished in as_completed(scoring):
            for row in finished.result():
                rows[row.name] = row
                if row.status not in ("ok", "not run"):
                    print(f"{row.status}: {row.name}: {row.detail[:400]}", flush=True)
            with args.table.open("w", newline="") as file:
                csv.writer(file, "excel-tab").writerows([Row._fields, *sorted(rows.values())])
    counts = Counter(row.status for row in rows.values())
    print(f"{counts['ok']} of {counts.total()} are ok: {dict(counts)}")
    sys.exit(any(counts[status] for status in _FAILURES))


if __name__ == "__main__":
    main()
