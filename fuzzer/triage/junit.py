"""A campaign as JUnit XML: one test case for each kernel and op, and for each damaged file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from xml.etree import ElementTree

from fuzzer.store.folder import DAMAGE_ADVICE
from fuzzer.triage.block import printable
from fuzzer.triage.out_of_memory import MEMORY_ADVICE, OutOfMemory


@dataclass
class Outcome:
    kernel: str
    op: str
    judged: int = 0  # cases
    failures: list[list[str]] = field(default_factory=list)  # each one's lines, headline first
    remarks: list[str] = field(default_factory=list)
    own_faults: list[str] = field(default_factory=list)  # ulpfuzz's own
    out_of_memory: OutOfMemory | None = None
    shortfall: str = ""  # why its cases are too few for a pass


def junit_xml(outcomes: list[Outcome], seconds: float, damaged: Mapping[str, str]) -> bytes:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="ulpfuzz", time=f"{seconds:.1f}")
    for outcome in outcomes:
        names = {"classname": printable(outcome.kernel), "name": printable(outcome.op)}
        case = ElementTree.SubElement(suite, "testcase", names)
        memory = outcome.out_of_memory
        if outcome.failures:
            lines = (line for block in outcome.failures for line in (*block, ""))
            _add(case, "failure", lines, outcome.failures[0][0])
        elif outcome.own_faults:
            _add(case, "error", outcome.own_faults, "ulpfuzz itself failed")
        elif memory and memory.is_too_often:
            _add(case, "error", [MEMORY_ADVICE], memory.message)
        elif outcome.shortfall:
            _add(case, "error", (), f"could not test: {outcome.shortfall}")
        elif not outcome.judged:
            _add(case, "skipped", (), "no case was judged")
        remarks = [*outcome.remarks, memory.message] if memory else outcome.remarks
        _add(case, "system-out", [f"{outcome.judged:,} cases judged", *remarks])
    for path, reason in damaged.items():
        case = ElementTree.SubElement(suite, "testcase", classname="ulpfuzz", name=printable(path))
        _add(case, "error", [reason, DAMAGE_ADVICE], f"{path} is damaged")
    suite.set("tests", str(len(suite)))
    for count, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(count, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _add(case: ElementTree.Element, tag: str, lines: Iterable[str], message: str = "") -> None:
    """XML cannot hold a control character even as an entity."""
    element = ElementTree.SubElement(case, tag, {"message": printable(message)} if message else {})
    element.text = "\n".join(map(printable, lines))
