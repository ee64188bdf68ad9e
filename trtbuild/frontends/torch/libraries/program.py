"""Takes a model from the user's program, which runs until it first calls that module."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from trtbuild.errors import RecipeError
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch import weights_checksum
from trtbuild.frontends.torch.calling import arguments
from trtbuild.frontends.torch.loading import widening
from trtbuild.frontends.torch.loading.interception import Forward, Handler, Interceptor
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.recipe.schema.program import ModuleName
from trtbuild.tracking import file_reads, usercode
from trtbuild.tracking.program import (
    INTERRUPTED,
    KEY,
    Program,
    SharedRun,
    Stop,
    as_main,
    shared_run,
)


@contextmanager
def load(settings: SourceSettings) -> Iterator[LoadedModel]:
    assert settings.model.program and settings.model.module
    program, name = Program(settings.model.program, settings.root), settings.model.module
    shared = shared_run.get() or SharedRun()
    run = shared.result = shared.result or _Run(program, {name, *shared.wanted})
    if run.has_changed(name):  # The program went on to other modules, and trained this one.
        run = _Run(program, {name})
    found = run.captured(name)
    shared.wanted[name] -= 1
    if shared.wanted[name] <= 0:
        del run.found[name]
    with run.resumed():
        widening.widen(found.module)
        widening.remove_own_hooks(found.module)
        found.checksum = weights_checksum.of(found.module)
        yield LoadedModel(found.module.eval(), containers=found.containers)


@dataclass
class _Captured:
    module: Any
    checksum: str
    """The checksum of its weights when it was first called."""
    containers: dict[str, Any]


class _Run:
    """Runs a program until it has called each of the `wanted` modules, and keeps those modules."""

    def __init__(self, program: Program, wanted: Collection[str]) -> None:
        self._program, self._wanted = program, wanted
        self.found: dict[str, _Captured] = {}
        self._interceptor = Interceptor(self._handler_for)
        loaded = usercode.local_modules()
        with (
            as_main() as self._main,
            file_reads.recording() as self._read,
            widening.export_defaults(),
            self._interceptor.installed(),
        ):
            self._status = program.run(self._main)
        if self._status == INTERRUPTED:
            raise KeyboardInterrupt
        self._path = list(sys.path)
        self._modules = {n: sys.modules[n] for n in usercode.local_modules() if n not in loaded}
        if program.script and program.script.stem not in sys.modules:
            # `replace` may name the script, and importing it would run it again.
            self._modules[program.script.stem] = self._main

    def has_changed(self, name: str) -> bool:
        found = self.found.get(name)
        return found is not None and found.checksum != weights_checksum.of(found.module)

    def captured(self, name: str) -> _Captured:
        """Return a module that the program has called, or raise RecipeError if it has not."""
        if name in self.found:
            return self.found[name]
        if self._status:
            raise RecipeError(
                f"{self._program.name} failed with exit code {self._status} before it called "
                f"`{name}`; its own output is above",
                fix=f"make `python {self._program}` work in {self._program.folder}, or name "
                "another working folder with `model.root`",
                key=KEY,
            )
        if not self._interceptor.saw_a_call:
            raise RecipeError(f"{self._program.name} calls no torch module", key=KEY)
        raise RecipeError(
            f"{self._program.name} never calls `{name}`",
            fix=self._interceptor.advice_on(ModuleName.parse(name)),
            key=("model", "module"),
        )

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Put the program's imports in place, and record its files as sources of this build.

        The loader's `Importer` removes those imports again after each recipe.
        """
        sys.modules.update(self._modules)
        sys.path[:] = self._path
        for path in self._read:
            file_reads.note(path, declared=path in self._read.declared)
        with as_main(self._main):
            yield

    def _handler_for(self, name: ModuleName, module: Any) -> Handler | None:
        if len(self.found) == len(self._wanted):  # The program has caught the first Stop.
            raise Stop
        is_new = str(name) in self._wanted and str(name) not in self.found
        return partial(self._capture, str(name), module) if is_new else None

    def _capture(
        self, name: str, module: Any, forward: Forward, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        containers = arguments.containers_in(arguments.by_name(forward, args, kwargs))
        self.found[name] = _Captured(module, weights_checksum.of(module), containers)
        if len(self.found) == len(self._wanted):
            raise Stop
        return forward(*args, **kwargs)
