"""Checks the manual and runs its samples. CONTRIBUTING.md describes the marks.

Usage: scripts/client-tools python cli/tests/manual/run.py WATCHD [PAGE...]
"""

import re
import shlex
import sys
import tempfile
import time
from pathlib import Path

from commands import unknown_commands
from pages import PAGES, PROGRAMS, ROOT, Block, broken_links, marked_blocks
from sandbox import Failure, Job, Sandbox

VERSION = re.compile(r"\b[0-9a-f]+-[0-9a-f]{16}\b")
GO_MODULE = ROOT / "examples/go"


def matches(expected: str, output: str) -> bool:
    """`...` stands for any text or none, and a version for any version."""
    parts = re.split(r"(?m)^\.{3}\n|\.{3}", VERSION.sub("VERSION", expected.strip()))
    pattern = ".*".join(map(re.escape, parts))
    return re.fullmatch(pattern, VERSION.sub("VERSION", output.strip()), re.DOTALL) is not None


class Reader:
    """Does what a page says, from top to bottom."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        # Programs whose first `output` block is yet to come, and those of the last such block.
        self.unchecked: list[Job] = []
        self.checked: list[Job] = []

    def follow(self, block: Block) -> None:
        match block.mark.split(), block.language:
            case ["save", name], _:
                self.sandbox.save(name, block.text)
            case ["run" | "start"], "console":
                self.type_commands(block)
            case ["run"], "sh" | "sql":
                self.succeed(self.command(block))
            case ["run"], language if language in PROGRAMS:
                self.unchecked.append(self.succeed(self.command(block)))
            case ["start"], language if language in PROGRAMS:
                self.unchecked.append(self.sandbox.start(self.command(block)))
            case ["output"], "text" if self.unchecked or self.checked:
                self.checked = self.unchecked or self.checked
                self.unchecked = []
                for job in self.checked:
                    self.expect(job, block.text)
            case _:
                raise Failure(f"the mark '{block.mark}' does not fit here")

    def command(self, block: Block) -> str:
        name = f"sample{block.line}.{'mjs' if block.language == 'js' else block.language}"
        self.sandbox.save(name, block.text)
        path = shlex.quote(str(self.sandbox.folder / name))
        return {
            "sh": block.text,
            "sql": f"{self.sandbox.sql_client} <{name}",
            "python": f"python {name}",
            "js": f"node {name}",
            "go": f"go run -C {shlex.quote(str(GO_MODULE))} {path}",
        }[block.language]

    def succeed(self, script: str) -> Job:
        job = self.sandbox.run(script)
        if job.process.returncode != 0:
            raise job.failure(f"It exited with {job.process.returncode}")
        return job

    def type_commands(self, block: Block) -> None:
        for step in re.split(r"^\$ ", block.text, flags=re.MULTILINE)[1:]:
            command, expected = re.split(r"\n(?!    )", step, maxsplit=1)
            if block.mark == "start":
                self.expect(self.sandbox.start(command), expected)
            else:
                self.expect(self.succeed(command), expected)

    def expect(self, job: Job, shown: str) -> None:
        expected = self.sandbox.with_free_ports(shown)
        job.wait_until(lambda: matches(expected, job.output()), f"this:\n{expected}")


def run_page(page: Path, blocks: list[Block], watchd: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="watchd-manual-") as folder:
        sandbox = Sandbox(Path(folder), watchd)
        reader = Reader(sandbox)
        line = 1
        try:
            sandbox.start_servers("".join(block.text for block in blocks))
            for block in blocks:
                line = block.line
                reader.follow(block)
            if reader.unchecked:
                raise reader.unchecked[0].failure("No `output` block follows this program")
        except Failure as failure:
            raise Failure(f"{page}:{line}: {failure}") from None
        finally:
            sandbox.close()


def main(watchd: str, *named: str) -> int:
    failures = [*broken_links(), *unknown_commands(Path(watchd).resolve())]
    samples = {page: blocks for page in PAGES if (blocks := marked_blocks(page))}
    for page in [Path(name).resolve() for name in named] or samples:
        started = time.monotonic()
        try:
            if page not in samples:
                raise Failure(f"{page} has no samples")
            run_page(page, samples[page], Path(watchd).resolve())
        except Failure as failure:
            failures.append(str(failure))
        else:
            seconds = time.monotonic() - started
            print(f"{page.name}: {len(samples[page])} blocks passed in {seconds:.1f} s", flush=True)
    for message in failures:
        print(message, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
