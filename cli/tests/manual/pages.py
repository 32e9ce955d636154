"""Reads the manual's pages: their samples, and their links."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")])
# Samples in these languages must have a mark. Those in Rust are doctests: see sdk/src/lib.rs.
PROGRAMS = ("python", "js", "ts", "go")
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# Shell commands that make what a page takes its reader to have.
GIVEN = re.compile(r"^<!-- given\n(.*?)^-->$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    """A fenced block, and the mark in the comment above it."""

    line: int
    mark: str
    language: str
    text: str


def marked_blocks(page: Path) -> list[Block]:
    text = page.read_text()
    blocks = [
        Block(text.count("\n", 0, found.start()) + 1, "run", "sh", found[1])
        for found in GIVEN.finditer(text)
    ]
    for found in BLOCK.finditer(text):
        line = text.count("\n", 0, found.start(2)) + 1
        block = Block(line, found[1] or "", found[2], found[3])
        if not block.mark and block.language in PROGRAMS:
            raise ValueError(f"{page}:{line}: mark this sample, as CONTRIBUTING.md describes")
        if block.mark and not block.mark.startswith("not run: "):
            blocks.append(block)
    return sorted(blocks, key=lambda block: block.line)


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)$", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links() -> Iterator[str]:
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield f"{page.relative_to(ROOT)}: the link to {link} leads nowhere"
