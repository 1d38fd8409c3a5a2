"""The report as JUnit XML, in the dialect that pytest writes."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from fastci_action.report import wording
from fastci_action.report.model import Entry, Report
from fastci_action.report.wording import plain


def junit_xml(report: Report) -> bytes:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=plain(report.name) or "fastci")
    for error in report.errors:
        title, _, output = plain(error).partition("\n")
        case = SubElement(suite, "testcase", classname="fastci", name=title, time="0")
        SubElement(case, "error", message=title).text = output
    suite.extend([_case(entry) for entry in report.tests])
    suite.set("tests", str(len(suite)))
    for count, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(count, str(len(suite.findall(f"testcase/{tag}"))))
    suite.set("time", f"{sum(entry.seconds or 0 for entry in report.tests):.3f}")
    indent(root)
    xml: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return xml + b"\n"


def _case(entry: Entry) -> Element:
    address, bracket, parameters = plain(entry.id).partition("[")
    file, *scopes = address.split("::")
    *scopes, name = file.removesuffix(".py").replace("/", "."), *scopes
    case = Element(
        "testcase",
        classname=".".join(filter(None, [plain(entry.suite), *scopes])),
        name=name + bracket + parameters,
        time=f"{entry.seconds or 0:.3f}",
    )
    if entry.simulated:
        properties = SubElement(case, "properties")
        SubElement(properties, "property", name="simulated_gpus", value=str(entry.gpus))
    if entry.fails_the_run:
        tag = "failure" if entry.outcome == "failed" else "error"
        details = "\n\n".join(filter(None, [entry.output, entry.command]))
        SubElement(case, tag, message=plain(wording.failure(entry))).text = plain(details)
    elif entry.outcome != "passed":  # also an allowed failure, which must not fail a reader's build
        why = "" if entry.outcome == "deferred" else entry.message or entry.reason
        said = ": ".join(filter(None, [wording.result(entry), why]))
        SubElement(case, "skipped", message=plain(said))
    return case
