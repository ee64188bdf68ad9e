"""What `trtbuild package` wrote for one server."""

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
    """False if the latest version was this plan already."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
