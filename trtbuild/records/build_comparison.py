"""Defines the result of `trtbuild compare`."""

from __future__ import annotations

from typing import Literal

from trtbuild.records import Record

GateStatus = Literal["passed", "failed", "accepted", "not run"]


class Gate(Record):
    """The result of one check of `trtbuild compare`: of the interface, the results or the speed."""

    name: Literal["interface", "results", "speed"]
    status: GateStatus
    details: tuple[str, ...] = ()


class Change(Record):
    """A difference between two builds, which is reported but fails nothing."""

    of: Literal["recipe", "weights", "versions", "precision"]
    what: str


class Compared(Record):
    name: str
    old: str
    new: str
    exit_code: int
    gates: tuple[Gate, ...]
    changes: tuple[Change, ...]
