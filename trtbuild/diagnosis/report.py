"""One report of everything that stands in a model's way."""

from __future__ import annotations

import linecache
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from trtbuild.errors import listed
from trtbuild.records.graph import Origin


@dataclass(frozen=True)
class Blocker:
    op: str
    cause: str
    fix: str
    origin: Origin = field(default_factory=Origin)
    node: str = ""
    evidence: str = ""
    """Another program's own words, which are what people search for."""
    piece: str = ""
    """A small saved graph that shows the fault."""


def report(subject: str, blockers: Iterable[Blocker], notes: Sequence[str] = ()) -> str:
    """A line of the model that blocks in many layers is one entry."""
    groups: dict[tuple[str, ...], list[Blocker]] = {}
    for blocker in blockers:
        groups.setdefault((blocker.op, blocker.origin.line, blocker.cause), []).append(blocker)
    count = f"{len(groups)} blocker{'s' * (len(groups) > 1)}"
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
        "piece": first.piece,
        "fix": first.fix,
    }
    lines = [
        f"{name + ':':8}{text}".replace("\n", "\n" + " " * 8)
        for name, text in fields.items()
        if text
    ]
    heading = f"  {number}. {first.op} {listed(nodes, 3)}".rstrip()
    return "\n".join([heading, textwrap.indent("\n".join(lines), " " * 5)])
