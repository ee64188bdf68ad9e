"""Runs a program for `trtbuild run`, with plans in place of the modules that were built."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from trtbuild.engine.runtime.pairing import is_a_manifest
from trtbuild.errors import MachineError, RecipeError, TrtbuildError, suggest
from trtbuild.frontends.torch import weights_checksum
from trtbuild.frontends.torch.loading.interception import Forward, Handler, Interceptor
from trtbuild.programs.swapping.backends import backend
from trtbuild.programs.swapping.offloading import Offloader
from trtbuild.programs.swapping.plan import Plan, recipe_of, weights_differ
from trtbuild.programs.swapping.swap import NoPlanTakes, Swap
from trtbuild.recipe.paths import program_of
from trtbuild.recipe.schema.program import ModuleName
from trtbuild.records.manifest import Manifest
from trtbuild.tracking.program import Program, as_main, calling_line


def plans_for(program: Program, out: Path, only: Sequence[str], *, emulate: bool) -> list[Plan]:
    """Return the builds in `out` that were made from this program or, if none was, from any."""
    manifests = {
        path: Manifest.read(path) for path in sorted(out.glob("*.json")) if is_a_manifest(path)
    }
    sources = {
        path: source
        for path, manifest in manifests.items()
        if "program" in manifest.recipe["model"]
        and (source := program_of(recipe_of(path, manifest)))
    }
    if not sources:
        raise RecipeError(
            f"{out} holds no build whose model comes from a program",
            fix=f"run `trtbuild record -- {program}` and `trtbuild build recipes/*.yaml` first, "
            "or name the builds' folder with `--out`",
        )
    names = [path.stem for path in sources]
    for pattern in only:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise RecipeError(f"`--only {pattern}` matches no build", fix=suggest(pattern, names))
    chosen = [path for path in sources if any(fnmatchcase(path.stem, each) for each in only)]
    chosen = chosen or [path for path, each in sources.items() if each.has_the_code_of(program)]
    runner = backend(emulate=emulate)
    return [Plan(path, manifests[path], runner) for path in chosen or sources]


class SwappedRun:
    """Runs a program once with `plans` in place, and counts what ran where."""

    def __init__(self, plans: list[Plan], *, check: bool, fallback: bool, offload: bool) -> None:
        self.plans, self._check, self._fallback = plans, check, fallback
        self._offloader = Offloader() if offload else None
        self._thread = _ThreadState()
        self._names = {plan: ModuleName.parse(plan.recipe.model.module or "") for plan in plans}
        self._interceptor = Interceptor(self._handler_for)
        self._wanted = {(name.class_name, name.path) for name in self._names.values()}
        self.swaps: dict[ModuleName, Swap | None] = {}
        self.fallbacks = Counter[ModuleName]()
        self.in_torch = Counter[str]()
        """The calls to outermost modules that have no plan, by the modules' class."""
        self.notes: list[str] = []
        self.errors: list[TrtbuildError] = []
        """What has gone wrong, even if the program has caught the exception."""

    def run(self, program: Program) -> int:
        """Run the program, and return its exit code. trtbuild's errors are added to `errors`."""
        with as_main() as main, self._interceptor.installed():
            try:
                status = program.run(main)
            except TrtbuildError as error:
                self.errors.append(error)
                return error.exit_code
        if not status and not self.errors and not any(self.swaps.values()):
            name = next(iter(self._names.values()))
            self.errors.append(
                RecipeError(
                    f"{program.name} never calls `{name}`, or any other module that was built"
                    if self._interceptor.saw_a_call
                    else f"{program.name} calls no torch module, so no plan was used",
                    fix="give it the arguments that it was recorded with, or record it again",
                )
            )
        return status

    def _handler_for(self, name: ModuleName, module: Any) -> Handler | None:
        if (name.class_name, name.path) in self._wanted and self.swaps.get(name, True):
            return partial(self._call, name, module)
        self._runs_in_torch(name, module)
        return None

    def _runs_in_torch(self, name: ModuleName, module: Any) -> None:
        if not name.path:
            self.in_torch[name.class_name] += 1
        if self._offloader and not self._thread.is_in_a_swap:
            self._offloader.keep(module)

    def _call(
        self, name: ModuleName, module: Any, forward: Forward, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        try:
            if name not in self.swaps:
                self.swaps[name] = self._swap_for(name, module, forward)
            if (swap := self.swaps[name]) is None:
                self._runs_in_torch(name, module)
                return forward(*args, **kwargs)
            swap.follow(forward)
            return self._through(swap, name, args, kwargs)
        except TrtbuildError as error:
            error.where = error.where or calling_line()
            self.errors = self.errors or [error]
            raise

    def _through(self, swap: Swap, name: ModuleName, args: Any, kwargs: dict[str, Any]) -> Any:
        was_in_a_swap, self._thread.is_in_a_swap = self._thread.is_in_a_swap, True
        try:
            return swap(args, kwargs)
        except NoPlanTakes as refusal:
            if not self._fallback:
                refusal.fix = (
                    f"{refusal.fix}.\nRecording with these arguments updates the recipes; then "
                    "build again. Or pass `--fallback` to make such calls in torch"
                )
                raise
            if not self.fallbacks[name]:
                self.notes.append(str(refusal))
        finally:
            self._thread.is_in_a_swap = was_in_a_swap
        self.fallbacks[name] += 1
        return swap.in_torch(args, kwargs)

    def _swap_for(self, name: ModuleName, module: Any, forward: Forward) -> Swap | None:
        """Return the swap for a module that has just been called, or None if it has no plan.

        With other arguments, a program may call two modules of one class in another order. So a
        plan with this module's weights is used even if it was built under another number.
        """
        checksum = weights_checksum.of(module)
        alike = [p for p, n in self._names.items() if n._replace(number=name.number) == name]
        named = [plan for plan in alike if self._names[plan] == name]
        by_weights = alike if weights_checksum.weights_of(module) else named
        plans = [p for p in named if checksum in p.checksums]
        if plans := plans or [p for p in by_weights if checksum in p.checksums]:
            room = partial(self._make_room, module)
            return Swap(str(name), module, forward, plans, check=self._check, make_room=room)
        if named:
            raise weights_differ(name, named)
        return None

    def _make_room(self, module: Any) -> None:
        try:
            if self._offloader:
                self._offloader.move_out(module)
        except MachineError as error:  # Pinned memory is limited, above all in WSL.
            self.notes.append(f"the weights of {type(module).__name__} stay on the GPU: {error}")


class _ThreadState(threading.local):
    is_in_a_swap = False
    """Whether a `Swap` is running. Its torch calls are only checks, so weights stay offloaded."""
