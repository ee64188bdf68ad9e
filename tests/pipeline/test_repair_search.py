"""The search for a repair finds the same nodes in parallel, and uses the time that it has."""

import math
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import graphs
from trtbuild import stopwatch
from trtbuild.diagnosis.subgraphs import SubgraphExtractor
from trtbuild.engine.worker.jobs import BuildJob
from trtbuild.errors import MachineError, ModelError
from trtbuild.graph.sizes import shapes
from trtbuild.pipeline.repair import faults, trials
from trtbuild.pipeline.repair.trials import BuildTrials, OutOfTime, Trial, TrialResult
from trtbuild.recipe.schema.builder import Builder

LENGTH = 40


@dataclass(kw_only=True)
class WrongWhenFused(BuildTrials):
    """Calls a subgraph wrong if its node `culprit` feeds the next one directly."""

    culprit: int

    def _result(self, piece, graph, job, seconds):
        pairs = {(n.name, user.name) for n in graph.nodes for user in n.outputs[0].outputs}
        is_fused = (f"n{self.culprit}", f"n{self.culprit + 1}") in pairs
        return TrialResult.WRONG if is_fused else TrialResult.RIGHT


def search(folder, culprit, at_once=1, deadline=math.inf, kind=WrongWhenFused):
    steps = " ".join(f"[n{n}] t{n + 1} = Sin(t{n})" for n in range(LENGTH))
    net = graphs.graph(f"(float[2, 3] t0) => (float[2, 3] t{LENGTH}) {{ {steps} }}")
    inputs = tuple(map(shapes.spec_of, net.inputs))
    job = BuildJob(module="", options=Builder(), onnx=Path(), plan=Path(), inputs=(), profiles=())
    return SubgraphExtractor(net, inputs, []), kind(job, folder, deadline, at_once, culprit=culprit)


@settings(max_examples=12)
@given(st.integers(0, LENGTH - 2), st.integers(1, 4))
def test_the_pair_is_found_however_many_trials_run_at_once(culprit, at_once):
    with TemporaryDirectory() as folder:
        extractor, tried = search(Path(folder), culprit, at_once)
        piece = faults.locate(extractor, tried)
        assert [node.name for node in piece.graph.nodes] == [f"n{culprit}", f"n{culprit + 1}"]
        whole = extractor.extract(extractor.graph.nodes)
        found = faults.cheapest_workaround(whole, tried, ())
        assert found == faults.Workaround({f"n{culprit}": "barrier"}, is_minimal=True)
        assert not list(Path(folder).iterdir())


def tick_at_each_trial(monkeypatch, tried):
    clock = SimpleNamespace(monotonic=lambda: tried.count)
    monkeypatch.setattr(faults, "time", clock)
    monkeypatch.setattr(trials, "time", clock)


def test_a_search_that_is_short_of_time_still_gives_a_workaround(tmp_path, monkeypatch):
    extractor, tried = search(tmp_path, culprit=33, deadline=6)
    tick_at_each_trial(monkeypatch, tried)
    piece = faults.locate(extractor, tried)
    assert 2 < len(piece.graph.nodes) < LENGTH
    found = faults.cheapest_workaround(piece, tried, ())
    assert found.forms["n33"] == "barrier" and len(found.forms) > 1 and not found.is_minimal
    with pytest.raises(OutOfTime):
        faults.cheapest_workaround(piece, tried, ())


def test_trials_take_turns_once_the_gpu_has_no_room_for_several(tmp_path):
    class Crowded(WrongWhenFused):
        def _result(self, *arguments):
            if self.at_once > 1:
                raise MachineError("out of memory")
            return super()._result(*arguments)

    extractor, tried = search(tmp_path, culprit=25, at_once=4, kind=Crowded)
    quarters = [extractor.graph.nodes[start : start + 10] for start in range(0, LENGTH, 10)]
    assert (
        tried.first(TrialResult.WRONG, [Trial(extractor.extract(each)) for each in quarters]) == 2
    )


def test_a_trial_that_the_deadline_ends_does_not_rule_its_form_out(tmp_path, monkeypatch):
    class Slow(WrongWhenFused):
        def _result(self, *arguments):
            raise ModelError("TensorRT did not finish")

    extractor, tried = search(tmp_path, culprit=0, deadline=1, kind=Slow)
    tick_at_each_trial(monkeypatch, tried)
    with pytest.raises(OutOfTime):
        tried.first(TrialResult.RIGHT, [Trial(extractor.extract(extractor.graph.nodes))])


def test_the_time_of_trials_counts_as_repair(tmp_path):
    extractor, tried = search(tmp_path, culprit=0)
    with stopwatch.recording() as laps:
        faults.locate(extractor, tried)
    assert [stage for stage, _ in laps.runs] == ["repair"] * tried.count
