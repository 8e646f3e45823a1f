"""Run the code of a tutorial."""

import re
import shlex
from pathlib import Path

from equipact.cli import run


def follow(name, smaller):
    """Run every block of docs/tutorials/NAME.md here, after the replacements in `smaller`."""
    text = (Path(__file__).parents[1] / f"docs/tutorials/{name}.md").read_text(encoding="utf-8")
    for full, small in smaller.items():
        assert full in text
        text = text.replace(full, small)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, {})
        else:
            assert run(shlex.split(code)[1:]) == 0


def run_python(page):
    """Run the Python blocks of docs/PAGE.md as they are written, and return their variables."""
    text = (Path(__file__).parents[1] / f"docs/{page}.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names := {})
    return names
