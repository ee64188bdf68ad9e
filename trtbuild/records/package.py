"""Defines the result of `trtbuild package` for one server."""

from __future__ import annotations

from typing import Literal

from trtbuild.records import Record

Server = Literal["triton", "deepstream"]


class Packaged(Record):
    server: Server
    config: str
    plan: str
    version: int
    is_new: bool
    """Whether a new version was written. It is false if the latest version has this plan."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
