"""Locates the documentation pages and extracts their code blocks."""

import re
import textwrap
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
DOCUMENTATION_PAGES = [
    REPOSITORY_ROOT / "README.md",
    *sorted(REPOSITORY_ROOT.glob("docs/*.md")),
    *sorted(REPOSITORY_ROOT.glob("examples/*/README.md")),
]
CODE_BLOCK_PATTERN = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def extract_code_blocks(page, *languages):
    return [
        textwrap.dedent(text)
        for language, text in CODE_BLOCK_PATTERN.findall(page.read_text())
        if language in languages
    ]


def strip_code_blocks(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text())
