"""Build the flat scripts into a `flatgrpo` package, so that no `utils` or `data` lands at the top of site-packages.

The checkout's files import each other by bare name. The wheel's copies get `flatgrpo.` in front of those names, and
are otherwise the same, line for line. The originals ride along in flatgrpo/flat/, for `flatgrpo init`.
"""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

TOP_LEVEL = (".py", ".html", ".css", ".js", ".jinja")
FOLDERS = ("configs", "examples")
INIT = '''"""GRPO for Hugging Face language models. Each script is a module: `from flatgrpo import loss`."""

import os
import sys

# run.py starts scripts by path, which puts this folder first. A user's `import utils` must not find ours.
sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(__path__[0])]
'''


def stage(root: Path, package: Path) -> None:
    flat = package / "flat"
    for folder in FOLDERS:
        shutil.copytree(root / folder, flat / folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "outputs"))
    for path in root.iterdir():
        if path.suffix in TOP_LEVEL:
            shutil.copy(path, flat)
    shutil.copytree(flat, package, dirs_exist_ok=True)

    names = "|".join(script.stem for script in root.glob("*.py"))
    for original in flat.rglob("*.py"):
        source = original.read_text(encoding="utf-8")
        source = re.sub(rf"(?m)^( *)from ({names}) import ", r"\1from flatgrpo.\2 import ", source)
        source = re.sub(rf"(?m)^( *)import ({names})\b", r"\1from flatgrpo import \2", source)
        (package / original.relative_to(flat)).write_text(source, encoding="utf-8")
    (package / "__init__.py").write_text(INIT, encoding="utf-8")
    shutil.copy(root / "tools" / "command.py", package / "__main__.py")


class FlatFilesHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.staging = tempfile.TemporaryDirectory()
        stage(Path(self.root), Path(self.staging.name))
        build_data["force_include"][self.staging.name] = "flatgrpo"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()
