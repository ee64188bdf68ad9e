"""Formats all the reasons why a model cannot be exported or built as one error report."""

from __future__ import annotations

import linecache
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from trtbuild.diagnosis import replace_entries
from trtbuild.errors import listed
from trtbuild.records.graph import Origin


@dataclass(frozen=True)
class Blocker:
    """One reason why a model cannot be exported or built, with its location and a fix."""

    op: str
    cause: str
    fix: str
    origin: Origin = field(default_factory=Origin)
    node: str = ""
    evidence: str = ""
    """The original error text from TensorRT or torch, kept because people search for it."""
    subgraph: str = ""
    """Describes a small saved graph that reproduces the failure."""
    is_replaceable: bool = True
    """Whether to offer a `model.replace` entry for the function that holds the line."""
    is_unproven: bool = False
    """Whether this is only expected to stop the build, since a pass may yet rewrite the op."""


def report(subject: str, blockers: Iterable[Blocker], notes: Sequence[str] = ()) -> str:
    """Format the blockers as a numbered list, merging those with the same op, line and cause."""
    groups: dict[tuple[str, ...], list[Blocker]] = {}
    for blocker in blockers:
        groups.setdefault((blocker.op, blocker.origin.line, blocker.cause), []).append(blocker)
    count = "1 blocker" if len(groups) == 1 else f"{len(groups)} blockers"
    entries = (_entry(number, group) for number, group in enumerate(groups.values(), 1))
    return "\n".join([f"{subject}: {count}", *entries, *(f"  {note}" for note in notes)])


def _entry(number: int, group: list[Blocker]) -> str:
    first = group[0]
    nodes = dict.fromkeys(f"`{each.node}`" for each in group if each.node)
    modules = dict.fromkeys(each.origin.module for each in group if each.origin.module)
    file, _, line = first.origin.line.rpartition(":")
    linecache.checkcache(file)
    code = linecache.getline(file, int(line)).strip() if line.isdecimal() else ""
    fields = {
        "module": listed(modules, 3),
        "line": ": ".join(filter(None, [first.origin.line, code])),
        "cause": first.cause,
        "detail": first.evidence,
        "repro": first.subgraph,
        "fix": first.fix,
        "or": replace_entries.advice_for(first.origin.line) if first.is_replaceable else "",
    }
    lines = [
        f"{name + ':':8}{text}".replace("\n", "\n" + " " * 8)
        for name, text in fields.items()
        if text
    ]
    heading = f"  {number}. {first.op} {listed(nodes, 3)}".rstrip()
    return "\n".join([heading, textwrap.indent("\n".join(lines), " " * 5)])
