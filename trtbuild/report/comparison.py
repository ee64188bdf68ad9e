"""Formats the result of `trtbuild compare` for the terminal, as Markdown and as JUnit XML."""

from __future__ import annotations

from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement

from trtbuild.records.build_comparison import Compared
from trtbuild.report import junit, markdown
from trtbuild.report.terminal import Row, status_text
from trtbuild.report.wording import printable


def rows(result: Compared) -> Iterator[Row]:
    yield from ((change.of, change.what) for change in result.changes)
    for gate in result.gates:
        details = list(gate.details)
        if gate.name == "results" and gate.status == "failed":
            details.append("if this change is intended, run again with --accept-drift")
        yield gate.name, status_text(gate.status, "\n".join(details))


def as_markdown(result: Compared) -> str:
    lines = [f"## trtbuild compare: {markdown.code(result.name)}"]
    for gate in result.gates:
        status = f"**{gate.status}**" if gate.status == "failed" else gate.status
        lines.append(f"### {gate.name.capitalize()}: {status}")
        lines += [markdown.block("\n".join(gate.details))] if gate.details else []
    lines += ["### Changes", markdown.block(_changes(result)) if result.changes else "None."]
    return printable("\n\n".join(lines)) + "\n"


def as_junit(result: Compared) -> str:
    suite = Element("testsuite", name=f"compare {result.name}")
    for gate in result.gates:
        case = SubElement(suite, "testcase", name=gate.name, classname=result.name, file=result.new)
        details = "\n".join(gate.details)
        if gate.status == "passed":
            SubElement(case, "system-out").text = details
        else:
            tag = "failure" if gate.status == "failed" else "skipped"
            SubElement(case, tag, message=f"{gate.status}: {gate.details[-1]}").text = details
    SubElement(suite, "system-out").text = _changes(result)
    return junit.document([suite])


def _changes(result: Compared) -> str:
    return "\n".join(f"{change.of}: {change.what}" for change in result.changes)
