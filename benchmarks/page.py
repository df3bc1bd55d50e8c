"""Measures the marked parts of docs/performance.md again, or only those that are named.

    python -m benchmarks.page [compare sweep ...]

What lies between `<!-- benchmarks.NAME OPTIONS -->` and `<!-- end -->` there is what that module prints,
given those options.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
_PART = re.compile(r"(<!-- benchmarks\.(?P<name>\w+)(?P<options>.*?) -->\n)(?P<text>.*?)<!-- end -->", re.DOTALL)


class Part(NamedTuple):
    options: list[str]
    text: str


def parts_in(page: str) -> dict[str, Part]:
    return {part["name"]: Part(part["options"].split(), part["text"]) for part in _PART.finditer(page)}


def with_part(page: str, name: str, text: str) -> str:
    return _PART.sub(lambda part: f"{part[1]}{text.strip()}\n<!-- end -->" if part["name"] == name else part[0], page)


def main() -> None:
    known = parts_in(PAGE.read_text("utf-8"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(known), help=f"of {', '.join(known)}")
    names = parser.parse_args().names
    if unknown := set(names) - set(known):
        parser.error(f"the page has no part for {', '.join(sorted(unknown))}")
    for name in names:  # each in a process of its own, which no other's threads or memory can disturb
        print(f"benchmarks.{name}", flush=True)
        command = [sys.executable, "-X", "utf8", "-m", f"benchmarks.{name}", *known[name].options]
        text = subprocess.check_output(command, cwd=PAGE.parent.parent, encoding="utf-8")
        PAGE.write_text(with_part(PAGE.read_text("utf-8"), name, text), "utf-8")


if __name__ == "__main__":
    main()
