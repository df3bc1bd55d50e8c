"""`--verify-diagnostics`: errors that the input says it expects, in `mlir-opt`'s notation.

// expected-error @below {{is not supported}}
// expected-error-re @+2 {{has N = {{[0-9]+}}}}
"""

import re
from typing import NamedTuple

from ..passes.support.errors import Error, Refusal

_DESIGNATOR = re.compile(
    r"expected-(error|warning|note|remark)(-re)? *(?:@([+-]\d{1,9}|above|below|unknown))? *\{\{(.*)\}\}"
)


class _Expectation(NamedTuple):
    severity: str
    line: int  # 0 for no location
    pattern: str
    text: str
    written_on: int


def unmet_expectations(source: str, error: Error | None) -> list[Refusal]:
    """gemmc stops at its first error, so at most one expectation can be met."""
    expected = _expectations(source)
    problems = []
    if error is not None:
        actual = error if isinstance(error, Refusal) else Refusal(str(error))
        met = [
            e
            for e in expected
            if (e.severity, e.line) == ("error", actual.line) and re.search(e.pattern, actual.reason)
        ]
        if met:
            expected.remove(met[0])
        else:
            problems.append(Refusal(f"unexpected error: {actual.reason}", actual.file, actual.line, actual.column))
    return problems + [
        Refusal(f'expected {e.severity} "{e.text}" was not produced', "", e.written_on, 1) for e in expected
    ]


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
            raise Refusal(f"invalid regular expression: {error}", "", number, 1) from None
        expectations.append(_Expectation(severity, line, pattern, text, number))
    return expectations
