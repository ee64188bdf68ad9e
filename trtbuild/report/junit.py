"""Renders `--junit`: XML with a test suite for each recipe and a test case for each stage."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from trtbuild.errors import AccuracyError
from trtbuild.records.build_view import BuildView
from trtbuild.report.outcome import Outcome
from trtbuild.report.wording import check_details, printable, warnings_of

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render(outcomes: Sequence[Outcome]) -> str:
    return document([_suite(outcome) for outcome in outcomes])


def document(suites: Sequence[Element]) -> str:
    """Return the XML document for these test suites, with the counts of results filled in."""
    root = Element("testsuites", name="trtbuild")
    root.extend(suites)
    for element in (root, *root):
        for attribute, tag in _COUNTED.items():
            element.set(attribute, str(len(list(element.iter(tag)))))
    indent(root)
    return printable(f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n')


def _suite(outcome: Outcome) -> Element:
    suite = Element("testsuite", name=outcome.name, time=str(outcome.seconds))
    if outcome.stage_seconds:
        properties = SubElement(suite, "properties")
        for stage, seconds in outcome.stage_seconds.items():
            SubElement(properties, "property", name=f"seconds.{stage}", value=str(seconds))

    def case(name: str) -> Element:
        return SubElement(suite, "testcase", name=name, classname=outcome.name, file=outcome.recipe)

    # Every run has this test case, so that CI can track a recipe even when it fails early.
    overall = case("recipe")
    overall.set("time", str(outcome.seconds))
    if error := outcome.error:
        tag = "failure" if outcome.exit_code == AccuracyError.exit_code else "error"
        message, kind = error.what.partition("\n")[0], f"exit {outcome.exit_code}"
        SubElement(overall, tag, message=message, type=kind).text = str(error)
    if manifest := outcome.result:
        if warnings := warnings_of(manifest):
            SubElement(overall, "system-err").text = "\n".join(warnings)
        checks = {
            f"{name}.{check.stage}": check
            for name, part in BuildView(manifest).named_parts.items()
            for check in part.accuracy
        }
        checks |= {check.stage: check for check in manifest.accuracy}
        for name, check in checks.items():
            if check.status == "passed":
                SubElement(case(name), "system-out").text = check_details(check)
            else:
                tag = "skipped" if check.status == "not run" else "failure"
                SubElement(case(name), tag, message=check_details(check))
    return suite
