"""Build the flat scripts into a `flatgrpo` package, so that no `utils` or `data` lands at the top of site-packages.

The checkout's files import each other by bare name. The wheel's copies get `flatgrpo.` in front of those names, and
are otherwise the same, line for line.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class FlatFilesHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        self.staging = tempfile.TemporaryDirectory()
        package = Path(self.staging.name)
        scripts = sorted(root.glob("*.py"))
        names = "|".join(script.stem for script in scripts)
        for script in scripts:
            source = script.read_text(encoding="utf-8")
            source = re.sub(rf"(?m)^( *)from ({names}) import ", r"\1from flatgrpo.\2 import ", source)
            source = re.sub(rf"(?m)^( *)import ({names})\b", r"\1from flatgrpo import \2", source)
            (package / script.name).write_text(source, encoding="utf-8")
        (package / "__init__.py").touch()
        build_data["force_include"][str(package)] = "flatgrpo"
        for folder in ("configs", "examples"):
            build_data["force_include"][str(root / folder)] = f"flatgrpo/{folder}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()
