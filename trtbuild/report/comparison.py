"""What `trtbuild compare` found: for a terminal, a pull request and a CI system."""

from __future__ import annotations

from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement

from rich.text import Text

from trtbuild.records.comparison import Compared
from trtbuild.report import junit, markdown
from trtbuild.report.terminal import STATUS_STYLES, Row
from trtbuild.report.wording import printable

_IF_MEANT = "if this is meant, run it with --accept-drift"


def rows(found: Compared) -> Iterator[Row]:
    yield from ((change.of, change.what) for change in found.changes)
    for gate in found.gates:
        hint = [_IF_MEANT] * ((gate.name, gate.status) == ("results", "failed"))
        details = "\n".join([*gate.details, *hint])
        status = gate.status, STATUS_STYLES[gate.status]
        yield gate.name, Text.assemble(status, f": {details}" if details else "")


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
