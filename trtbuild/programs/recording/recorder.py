"""Times the calls to a program's modules, counts their shapes, and keeps some as samples."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trtbuild.errors import MachineError, first_line
from trtbuild.frontends.torch import weights_checksum
from trtbuild.frontends.torch.calling.arrays import dtype_name
from trtbuild.frontends.torch.loading.interception import Forward, Handler, Interceptor
from trtbuild.frontends.torch.loading.widening import widened
from trtbuild.programs.calls import (
    Call,
    CallReader,
    NeedsTorch,
    autocast_dtypes,
    tensors_in,
    wait_for_the_gpu,
)
from trtbuild.programs.recording import samples
from trtbuild.programs.recording.dimensions import CallShapes
from trtbuild.programs.recording.samples import Reservoir, SampleFile
from trtbuild.recipe.schema.program import ModuleName

MOST_RECIPES = 8
"""The most recipes for one module. Each argument structure or set of constants needs one."""
TOO_MANY_GRAPHS = f"is called in more than {MOST_RECIPES} ways, each another graph"
MOST_NUMBER_SETS = 4
"""If a module's Python numbers take more sets of values than this, they become inputs."""
MOST_CALL_BYTES = 1 << 30
MOST_OF_A_CLASS = 256  # A program may make a new module, such as nn.Softmax, for each call.

Numbers = tuple[tuple[str, int | float], ...]


class RecordedCall:
    """One call, with its tensors in a file."""

    def __init__(self, call: Call, folder: Path) -> None:
        self.file = SampleFile(folder, {n: widened(t).numpy() for n, t in call.tensors.items()})
        self._devices = {name: each.device for name, each in call.tensors.items()}
        self.outline = call.with_tensors(
            {n: t.detach().to("meta") for n, t in call.tensors.items()}
        )
        """The call, with tensors that have a shape and a dtype but no data."""
        self._autocast = next(iter(autocast_dtypes().items()), None)

    @contextmanager
    def restored(self) -> Iterator[Call]:
        """Yield the call as it was made, and turn autocast on again if it was on."""
        tensors = {
            name: torch.from_numpy(array).to(self._devices[name], self.outline.tensors[name].dtype)
            for name, array in samples.read(self.file.path).items()
        }
        with torch.autocast(*self._autocast) if self._autocast else nullcontext():
            yield self.outline.with_tensors(tensors)


@dataclass
class CallGroup:
    """The calls to a module that differ only in their tensors and in their Python numbers."""

    shapes: dict[Numbers, Counter[CallShapes]] = field(default_factory=dict)
    """How often each set of shapes was seen. Past the first few sets of numbers, the key is ()."""
    samples: Reservoir[RecordedCall] = field(default_factory=Reservoir)
    varying: set[str] = field(default_factory=set)
    """The names of the Python numbers that have had more than one value."""

    @property
    def seen(self) -> Counter[CallShapes]:
        """How often each set of shapes was seen, with any Python numbers."""
        return sum(self.shapes.values(), Counter[CallShapes]())

    def add(self, call: Call, weight: int, folder: Path) -> None:
        """Count a call `weight` times, and offer it as a sample, which is saved in `folder`."""
        size = sum(each.nbytes for each in call.tensors.values())
        if size > MOST_CALL_BYTES:
            raise NeedsTorch(f"takes {size >> 20} MiB in one call, and the limit is 1 GiB")
        numbers = numbers_in(call)
        self.varying |= {name for name, _ in set(numbers) - set(next(iter(self.shapes), numbers))}
        if numbers not in self.shapes and len(self.shapes) > MOST_NUMBER_SETS:
            numbers = ()
        self.shapes.setdefault(numbers, Counter())[call.shapes] += weight
        shapes = dict(zip(call.tensors, call.shapes, strict=True))
        magnitudes = {name: _magnitude(each) for name, each in call.tensors.items()}
        magnitudes |= {name: abs(number) for name, number in numbers_in(call)}
        scores = {(numbers, key): score for key, score in samples.scores_of(shapes, magnitudes)}
        self.samples.offer(scores, size, partial(RecordedCall, call, folder))


@dataclass(eq=False)
class RecordedModule:
    """One module of the program, with the time and the samples of the calls to it."""

    name: ModuleName
    module: Any
    parent: RecordedModule | None
    """The module that stays in torch and that calls this one, if any."""
    forward: Forward
    calls: int = 0
    seconds: float = 0
    sampled_seconds: float = 0
    """The time of the calls in `groups`. For other calls, the submodules were recorded instead."""
    groups: dict[Hashable, CallGroup] = field(default_factory=dict)
    obstacle: str = ""
    """Why the module must stay in torch, if a call has shown that."""
    is_backpropagated: bool = False

    def __post_init__(self) -> None:
        self.reader = CallReader(self.forward)
        self._first_checksum = self._checksum()

    def is_being_trained(self) -> bool:
        """Return whether the program has changed the module's parameters, or used its gradients."""
        return self.is_backpropagated or self._checksum() != self._first_checksum

    def _checksum(self) -> str:
        weights = weights_checksum.weights_of(self.module)  # A buffer may be a cache that grows.
        return weights_checksum.of_tensors(
            [w for w in weights if isinstance(w, torch.nn.Parameter)]
        )

    def add(self, call: Call, weight: int, folder: Path) -> None:
        if not call.tensors:
            raise NeedsTorch("takes no tensor")
        tensors = tuple((name, dtype_name(each), each.ndim) for name, each in call.tensors.items())
        kinds = {name: type(value) for name, value in numbers_in(call)}
        key = tensors, repr(sorted((call.constants | kinds).items()))
        if key not in self.groups and len(self.groups) == MOST_RECIPES:
            raise NeedsTorch(TOO_MANY_GRAPHS)
        group = self.groups.get(key) or CallGroup()
        group.add(call, weight, folder)
        self.groups[key] = group


class Recorder:
    """Records the outermost modules that are called, and the children of those that stay in torch.

    If `only` names modules, the modules that contain them are treated as staying in torch.
    """

    def __init__(self, folder: Path, only: Collection[ModuleName] = ()) -> None:
        self.modules: dict[ModuleName, RecordedModule] = {}
        self.interceptor = Interceptor(self._handler_for)
        self._folder, self._only, self._weight = folder, only, 1
        self._thread, self._lock = _ThreadState(), threading.Lock()

    def installed(self) -> AbstractContextManager[None]:
        return self.interceptor.installed()

    def share_of(self, recorded: RecordedModule) -> float:
        """Return a module's fraction of all the time that the program spent in modules."""
        return recorded.seconds / sum(m.seconds for m in self.modules.values() if not m.parent)

    def children_of(self, parent: RecordedModule | None) -> list[RecordedModule]:
        """Return the modules that `parent` calls, the slowest first. None means the program."""
        found = (each for each in self.modules.values() if each.parent is parent)
        return sorted(found, key=lambda each: -each.seconds)

    def record_children(self, parent: RecordedModule) -> None:
        """Record the modules that `parent` calls, by making its sampled calls again.

        Each sample stands for several of the program's calls, and is counted that many times.
        """
        before, replayed = {each: each.seconds for each in self.modules.values()}, 0.0
        with self.installed(), self.interceptor.inside(parent.name, parent.module), torch.no_grad():
            for sample, self._weight in _weighted_samples(parent):
                with sample.restored() as call, self._inside(parent):
                    replayed += self._weight * self._timed(partial(call.pass_to, parent.forward))[1]
        # Scale the replayed times to the program's, whose first calls also warmed the module up.
        scale = parent.sampled_seconds / replayed if replayed else 1
        for each in self.modules.values():
            added = each.seconds - before.get(each, 0)
            each.seconds += added * (scale - 1)
            each.sampled_seconds += added * (scale - 1) if not each.obstacle else 0

    def _handler_for(self, name: ModuleName, module: Any) -> Handler | None:
        if self._thread.is_inside_a_sampled_call or name.number > MOST_OF_A_CLASS:
            return None
        return partial(self._record, name, module)

    def _record(
        self, name: ModuleName, module: Any, forward: Forward, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        wait_for_the_gpu()
        started = time.perf_counter()
        with self._lock:
            if name not in self.modules:
                self.modules[name] = RecordedModule(name, module, self._thread.parent, forward)
            is_sampled = self._sample(recorded := self.modules[name], args, kwargs)
        self._thread.overhead += time.perf_counter() - started
        with self._inside(recorded, is_sampled=is_sampled):
            result, seconds = self._timed(partial(forward, *args, **kwargs))
        recorded.calls += self._weight
        recorded.seconds += self._weight * seconds
        recorded.sampled_seconds += self._weight * seconds if is_sampled else 0
        for tensor in tensors_in(result):
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda _: setattr(recorded, "is_backpropagated", True))
        return result

    def _sample(self, recorded: RecordedModule, args: Any, kwargs: dict[str, Any]) -> bool:
        """Add a call to its module's record. Return False if its submodules must be recorded."""
        if recorded.obstacle or any(map(recorded.name.holds, self._only)):
            return False
        try:
            recorded.add(recorded.reader.read(args, kwargs), self._weight, self._folder)
        except NeedsTorch as obstacle:
            recorded.obstacle = str(obstacle)
        except OSError as error:
            raise MachineError(
                f"cannot write a sample to {self._folder}: {error.strerror}",
                fix="free some space there, or name another folder in TMPDIR",
            ) from error
        except Exception as error:  # A container of the user's own may refuse to be copied.
            recorded.obstacle = f"takes arguments that cannot be copied: {first_line(error)}"
        return not recorded.obstacle

    @contextmanager
    def _inside(self, parent: RecordedModule, *, is_sampled: bool = False) -> Iterator[None]:
        thread, outer = self._thread, self._thread.parent
        thread.parent, thread.is_inside_a_sampled_call = parent, is_sampled
        try:
            yield
        finally:
            thread.parent, thread.is_inside_a_sampled_call = outer, False

    def _timed(self, call: Callable[[], Any]) -> tuple[Any, float]:
        """Return a call's result, and its seconds without those spent on recording submodules."""
        started = time.perf_counter() - self._thread.overhead
        result = call()
        wait_for_the_gpu()
        return result, time.perf_counter() - self._thread.overhead - started


class _ThreadState(threading.local):
    parent: RecordedModule | None = None
    is_inside_a_sampled_call = False
    overhead = 0.0


def numbers_in(call: Call) -> Numbers:
    """Return the Python numbers among a call's constants, such as a timestep or a scale."""
    return tuple(sorted((n, v) for n, v in call.constants.items() if type(v) in (int, float)))


def _weighted_samples(recorded: RecordedModule) -> Iterator[tuple[RecordedCall, int]]:
    """Yield a module's samples, each with the number of the program's calls that it stands for."""
    for group in recorded.groups.values():
        seen, kept = group.seen, group.samples.kept()
        copies = Counter(each.outline.shapes for each in kept)
        scale = seen.total() / sum(seen[shapes] for shapes in copies)
        exact = counted = 0.0
        for each in kept:  # Rounding the running total keeps the sum right.
            exact += scale * seen[each.outline.shapes] / copies[each.outline.shapes]
            weight = max(round(exact - counted), 1)
            counted += weight
            yield each, weight


def _magnitude(tensor: Any) -> float:
    if not tensor.is_floating_point() or not tensor.numel():
        return 0
    return float(tensor.detach().nan_to_num(0, 0, 0).abs().max())
