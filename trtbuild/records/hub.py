"""Identifies a model on the Hugging Face hub."""

from __future__ import annotations

from trtbuild.records import Record


class HubLocation(Record):
    """The repository, revision and files that a model library requests from the hub."""

    repository: str
    revision: str | None
    files: tuple[str, ...]
    """Candidate file names. The library loads the first one that the repository has."""


class HubCommit(Record):
    repository: str
    commit: str

    def __str__(self) -> str:
        return f"{self.repository} at commit {self.commit}"
