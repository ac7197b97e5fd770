"""The code that the manual prints, for the tests that run it."""

import re

from harness.binaries import ROOT


def blocks(page):
    """The Python blocks of a page in ``docs/``."""
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def block_with(page, text):
    """The page's only Python block that contains ``text``."""
    [block] = [block for block in blocks(page) if text in block]
    return block
