"""Checks that torch is new enough, since JetPack and NGC containers bundle their own version."""

from __future__ import annotations

import re

import torch

from trtbuild.errors import MachineError

_OLDEST = (2, 11)


def require_supported_torch() -> None:
    """Raise MachineError if torch is too old.

    A pre-release counts as its release, since NVIDIA's builds have versions such as 2.11.0a0+nv.
    """
    found = tuple(map(int, re.findall(r"\d+", str(torch.__version__))[:2]))
    if found < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise MachineError(
            f"a torch model needs torch {oldest} or newer, but this machine has "
            f"{torch.__version__}",
            fix="upgrade torch. Where it comes with the system, as in JetPack or an NGC container, "
            "run `trtbuild export` on another machine, and build from its ONNX file here",
        )
