"""Which TensorRT a recipe is for. It answers what that release can do from the table."""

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
        """Whether the target has what mainline TensorRT gained in that release."""
        return self.flavor == "rtx" or self.version >= mainline

    def has(self, feature: str) -> bool:
        return table.FEATURES[feature].releases.include(self.flavor, self.version)

    def has_fault(self, form: str) -> bool:
        """Whether its parser refuses or misreads that row of the table."""
        return table.FORMS[form].releases.include(self.flavor, self.version)

    def imports(self, op: str) -> bool:
        """Whether its parser knows a standard op."""
        return op in _IMPORTED_SINCE and self.since(*_IMPORTED_SINCE[op])

    @property
    def newest_opset(self) -> int:
        """The newest that its parser is documented to read."""
        known = (opset for release, opset in table.OPSETS.items() if self.since(*release))
        return max(known, default=min(table.OPSETS.values()))

    @property
    def is_newer_than_the_table(self) -> bool:
        return self.flavor == "tensorrt" and self.version > table.NEWEST_READ


def resolve(name: str) -> Target:
    """The target that a recipe's `target` means on this machine. It need not be installed."""
    if name == "auto":
        name = "tensorrt" if find_spec("tensorrt") else "rtx"
    family, _, release = name.partition("-")
    flavor: Flavor = "rtx" if family == "rtx" else "tensorrt"
    wanted, present = _numbers(release), _numbers(installed_release(flavor) or "")
    if present and present[: len(wanted)] == wanted:
        return Target(flavor, present)
    # With nothing to ask, patch for the oldest release that the name covers.
    oldest = _OLDEST_BUILDER[flavor]
    return Target(flavor, oldest if oldest[: len(wanted)] == wanted else (*wanted, 0)[:2])


def of_module(name: str, release: str) -> Target:
    """The target that an imported TensorRT is."""
    return Target("rtx" if name == _MODULES["rtx"] else "tensorrt", _numbers(release))


def installed_release(flavor: Flavor) -> str | None:
    """The full version of an installed TensorRT, read without importing it."""
    module = _MODULES[flavor]
    for distribution in (module, f"{module}_cu13", f"{module}_cu12"):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return None


def require_installed(target: Target) -> None:
    """Fail unless this machine's TensorRT is the target, and one that can build."""
    oldest = Target(target.flavor, _OLDEST_BUILDER[target.flavor])
    if target.version < oldest.version:
        raise MachineError(
            f"building needs {oldest} or newer, and the target is {target}",
            fix="run `trtbuild export`, and give its ONNX file to trtexec on that machine",
            key=("target",),
        )
    require(target.flavor, target.module)
    release = installed_release(target.flavor)
    if release and _numbers(release) != target.version:
        raise MachineError(
            f"the target is {target}, and this machine has {target.module} {release}",
            fix=f"install that release, or write `target: {target.flavor}` to use this one",
            key=("target",),
        )


def _numbers(release: str) -> Version:
    return tuple(int(number) for number in re.findall(r"\d+", release)[:2])
