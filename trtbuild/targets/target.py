"""Resolves a recipe's `target` to a TensorRT release, and looks up what that release supports."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec

from trtbuild.errors import MachineError, require
from trtbuild.targets import table
from trtbuild.targets.row_types import Flavor as Flavor
from trtbuild.targets.row_types import Version

_MODULES = {"rtx": "tensorrt_rtx", "tensorrt": "tensorrt"}
_OLDEST_BUILDER: dict[str, Version] = {"rtx": (1, 6), "tensorrt": (10, 3)}
_IMPORTED_SINCE = {op: release for release, ops in table.IMPORTERS.items() for op in ops.split()}


@dataclass(frozen=True)
class Target:
    flavor: Flavor
    version: Version

    def __str__(self) -> str:
        return f"{self.flavor}-{'.'.join(map(str, self.version))}"

    @property
    def module(self) -> str:
        return _MODULES[self.flavor]

    def since(self, *mainline: int) -> bool:
        """Return whether the target is at least this TensorRT version, as in `since(10, 3)`.

        TensorRT-RTX has its own version numbers, and always counts as new enough.
        """
        return self.flavor == "rtx" or self.version >= mainline

    def has(self, feature: str) -> bool:
        return table.FEATURES[feature].releases.include(self.flavor, self.version)

    def has_fault(self, form: str) -> bool:
        """Return whether the target's ONNX parser rejects or misreads an op variant.

        `form` names the variant, and is a key of `FORMS` in `table.py`.
        """
        return table.FORMS[form].releases.include(self.flavor, self.version)

    def imports(self, op: str) -> bool:
        """Return whether the target's ONNX parser supports a standard op."""
        return op in _IMPORTED_SINCE and self.since(*_IMPORTED_SINCE[op])

    @property
    def newest_opset(self) -> int:
        """The newest opset that the target's parser is documented to support."""
        known = (opset for release, opset in table.OPSETS.items() if self.since(*release))
        return max(known, default=min(table.OPSETS.values()))

    @property
    def is_newer_than_the_table(self) -> bool:
        return self.flavor == "tensorrt" and self.version > table.NEWEST_READ


def resolve(name: str) -> Target:
    """Turn a recipe's `target`, such as "auto" or "rtx", into a specific TensorRT release.

    This is the installed release if it matches the name. Otherwise it is the oldest release that
    the name covers.
    """
    if name == "auto":
        name = "tensorrt" if find_spec("tensorrt") else "rtx"
    family, _, release = name.partition("-")
    flavor: Flavor = "rtx" if family == "rtx" else "tensorrt"
    wanted, present = _numbers(release), _numbers(installed_release(flavor) or "")
    if present and present[: len(wanted)] == wanted:
        return Target(flavor, present)
    # No installed release matches, so assume the oldest release that the name covers.
    oldest = _OLDEST_BUILDER[flavor]
    return Target(flavor, oldest if oldest[: len(wanted)] == wanted else (*wanted, 0)[:2])


def of_module(name: str, release: str) -> Target:
    """Return the target for an imported TensorRT module, given the module's name and version."""
    return Target("rtx" if name == _MODULES["rtx"] else "tensorrt", _numbers(release))


def installed_release(flavor: Flavor) -> str | None:
    """Return the version of the installed TensorRT package, or None, without importing it."""
    module = _MODULES[flavor]
    for distribution in (module, f"{module}_cu13", f"{module}_cu12"):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return None


def require_installed(target: Target) -> None:
    """Raise unless the installed TensorRT matches the target and is new enough to build with."""
    oldest = Target(target.flavor, _OLDEST_BUILDER[target.flavor])
    if target.version < oldest.version:
        raise MachineError(
            f"building needs {oldest} or newer, but the target is {target}",
            fix="run `trtbuild export`, then build the exported ONNX file with trtexec "
            "on a machine that has the target release",
            key=("target",),
        )
    require(target.flavor, target.module)
    release = installed_release(target.flavor)
    if release and _numbers(release) != target.version:
        raise MachineError(
            f"the target is {target}, but this machine has {target.module} {release}",
            fix=f"install {target}, or write `target: {target.flavor}` to use the installed one",
            key=("target",),
        )


def _numbers(release: str) -> Version:
    return tuple(int(number) for number in re.findall(r"\d+", release)[:2])
