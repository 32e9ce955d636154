"""Holds every `watchd` command in the manual to `--help`, even one that no test can run."""

import functools
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from pages import BLOCK, PAGES, ROOT

# From the program's name to the end of its command, or to a comment.
COMMAND = re.compile(r"(?m)(?:^ *|^\$ |-- |; |\$\()watchd ((?:[^\n#;|&\\]|\\\n)*)")
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")


@functools.cache
def help_of(watchd: Path, *words: str) -> str:
    return subprocess.check_output([watchd, *words, "--help"], text=True)


def unknown_word(watchd: Path, command: str) -> str | None:
    words: list[str] = []
    for word in command.split():
        listed = help_of(watchd, *words).partition("\nCommands:\n")[2]
        if not listed or word.startswith("-"):
            break
        if not re.search(rf"(?m)^  {re.escape(word)} ", listed):
            return word
        words.append(word)
    flags = FLAG.findall(help_of(watchd, *words))
    return next((flag for flag in FLAG.findall(command) if flag not in flags), None)


def unknown_commands(watchd: Path) -> Iterator[str]:
    for page in PAGES:
        for block in BLOCK.finditer(page.read_text()):
            for command in COMMAND.findall(block[3]):
                if word := unknown_word(watchd, command):
                    yield f"{page.relative_to(ROOT)}: `watchd {command}` has no {word}"
