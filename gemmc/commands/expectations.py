"""`--verify-diagnostics`: what the input says it expects, in `mlir-opt`'s notation.

// expected-error @below {{is not supported}}
// expected-error-re @+2 {{has N = {{[0-9]+}}}}
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ..passes.core.errors import Diagnostic, Error

_DESIGNATOR = re.compile(
    r"expected-(error|warning|note|remark)(-re)? *(?:@([+-]\d{1,9}|above|below|unknown))? *\{\{(.*)\}\}"
)


class _Expectation(NamedTuple):
    severity: str
    line: int  # 0 for no location
    pattern: str
    text: str
    written_on: int


def unmet_expectations(source: str, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Returns an error for each diagnostic that was not expected, and for each expectation that was not met."""
    expected, problems = _expectations(source), []
    for actual in diagnostics:
        alike = (each for each in expected if (each.severity, each.line) == (actual.severity, actual.line))
        if met := next((each for each in alike if re.search(each.pattern, actual.reason)), None):
            expected.remove(met)
        elif not actual.reason.startswith("see current operation"):  # `mlir-opt` turns this note off
            problems.append(actual._replace(severity="error", reason=f"unexpected {actual.severity}: {actual.reason}"))
    missing = ((f'expected {each.severity} "{each.text}" was not produced', each.written_on) for each in expected)
    return problems + [Diagnostic("error", reason, "", line, 1) for reason, line in missing]


def _expectations(source: str) -> list[_Expectation]:
    found = {number: match for number, line in enumerate(source.split("\n"), 1) if (match := _DESIGNATOR.search(line))}
    expectations = []
    for number, match in found.items():
        severity, is_regex, place, text = match.groups()
        if place in ("above", "below"):
            line = number
            while line in found:
                line += 1 if place == "below" else -1
        else:
            line = 0 if place == "unknown" else number + int(place or 0)
        parts = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
        pattern = "".join(f"(?:{part})" if position % 2 else re.escape(part) for position, part in enumerate(parts))
        try:
            re.compile(pattern)
        except re.error as error:
            raise Error(f"the expectation {text!r:.60} is not a regular expression: {error}") from None
        expectations.append(_Expectation(severity, line, pattern, text, number))
    return expectations
