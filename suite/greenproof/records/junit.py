"""A run as JUnit XML."""

from xml.etree import ElementTree

from greenproof.records import runs, view
from greenproof.records.runs import Run
from greenproof.support.text import printable

_TAGS = {"fail": "failure", "error": "error"}
_TAGS |= dict.fromkeys(("missing", "unsupported", "waived"), "skipped")
_NAME = "greenproof on"


def is_ours(content: bytes) -> bool:
    return f'<testsuite name="{_NAME}'.encode() in content[:200]


def render(run: Run) -> bytes:
    root = ElementTree.Element("testsuites")
    name = printable(f"{_NAME} {run.device.name}")
    suite = ElementTree.SubElement(root, "testsuite", name=name, time=str(run.seconds))
    properties = ElementTree.SubElement(suite, "properties")
    emulated = str(run.device.emulated).lower()
    for key, value in (("verdict", run.verdict), ("emulated", emulated), ("suite", run.covers)):
        ElementTree.SubElement(properties, "property", name=key, value=value)

    def add(check_id: str, tag: str | None, message: str, seconds: float = 0) -> None:
        check_id = printable(check_id)
        layer = check_id.partition(".")[0]
        case = ElementTree.SubElement(
            suite, "testcase", classname=layer, name=check_id, time=str(seconds)
        )
        if tag:
            ElementTree.SubElement(case, tag, message=printable(message))
        else:
            ElementTree.SubElement(case, "system-out").text = printable(message)

    waivers = {check_id: use.waiver for use in run.waivers for check_id in use.waived}
    for check in run.checks:
        message = f"{check.status}: requirement {check.requirement}. {view.explanation(check)}"
        if waiver := waivers.get(check.id):
            message += f" Waived until {waiver.expires}: {waiver.reason} ({waiver.link})"
        tag = "failure" if check.missing and check.failed else _TAGS.get(check.status)
        add(check.id, tag, message, check.seconds or 0)
    for check_id in run.not_run:
        add(check_id, "skipped", "not run")
    if run.verdict == "incomplete":  # or a dashboard would show it green
        missing = len(run.not_run) + len(runs.unmet(run))
        reason = run.stopped or "; ".join(run.objections or ())
        add("run.complete", "error", reason or f"{missing} needed checks did not run")

    suite.set("tests", str(len(suite.findall("testcase"))))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    xml: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return xml
