"""What `trtbuild compare` found: for a terminal, a pull request and a CI system."""

from __future__ import annotations

from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement

from trtbuild.records.comparison import Compared
from trtbuild.report import junit, markdown
from trtbuild.report.terminal import Row, status_text
from trtbuild.report.wording import printable


def rows(found: Compared) -> Iterator[Row]:
    yield from ((change.of, change.what) for change in found.changes)
    for gate in found.gates:
        details = list(gate.details)
        if gate.name == "results" and gate.status == "failed":
            details.append("if this change is intended, run again with --accept-drift")
        yield gate.name, status_text(gate.status, "\n".join(details))


def as_markdown(found: Compared) -> str:
    lines = [f"## trtbuild compare: {markdown.code(found.name)}"]
    for gate in found.gates:
        status = f"**{gate.status}**" if gate.status == "failed" else gate.status
        lines.append(f"### {gate.name.capitalize()}: {status}")
        lines += [markdown.block("\n".join(gate.details))] if gate.details else []
    lines += ["### Changes", markdown.block(_changes(found)) if found.changes else "None."]
    return printable("\n\n".join(lines)) + "\n"


def as_junit(found: Compared) -> str:
    suite = Element("testsuite", name=f"compare {found.name}")
    for gate in found.gates:
        case = SubElement(suite, "testcase", name=gate.name, classname=found.name, file=found.new)
        details = "\n".join(gate.details)
        if gate.status == "passed":
            SubElement(case, "system-out").text = details
        else:
            tag = "failure" if gate.status == "failed" else "skipped"
            SubElement(case, tag, message=f"{gate.status}: {gate.details[-1]}").text = details
    SubElement(suite, "system-out").text = _changes(found)
    return junit.document([suite])


def _changes(found: Compared) -> str:
    return "\n".join(f"{change.of}: {change.what}" for change in found.changes)
