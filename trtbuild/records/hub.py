"""Where on the Hugging Face hub a model comes from."""

from __future__ import annotations

from trtbuild.records import Record


class HubLocation(Record):
    """What a model library asks the hub for."""

    repository: str
    revision: str | None
    files: tuple[str, ...]
    """The library loads the first of these that the repository has."""


class HubCommit(Record):
    repository: str
    commit: str

    def __str__(self) -> str:
        return f"{self.repository} at commit {self.commit}"
