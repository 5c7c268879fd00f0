"""Build the checkout into a `flatgrpo` package, so that no `config` or `data` lands at the top of site-packages.

The checkout's files import each other by bare name. The wheel's copies get `flatgrpo.` in front of those names, and
are otherwise the same, line for line. The originals ride along in flatgrpo/flat/, for `flatgrpo init`.
"""

import ast
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def qualified(source: bytes, names: set[str]) -> bytes:
    """`source`, with each import of one of `names` taken from the package."""
    lines = source.splitlines(keepends=True)
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or 0) - 1
        if isinstance(node, ast.Import) and names & {alias.name.partition(".")[0] for alias in node.names}:
            statement = "; ".join(_import(alias, names) for alias in node.names)
            rest = b"\n" * (last - first) + lines[last][node.end_col_offset :]
            lines[first : last + 1] = [lines[first][: node.col_offset] + statement.encode() + rest]
        elif isinstance(node, ast.ImportFrom) and not node.level and (node.module or "").partition(".")[0] in names:
            start = node.col_offset + len("from")
            lines[first] = lines[first][:start] + b" flatgrpo." + lines[first][start:].lstrip()
    return b"".join(lines)


def _import(alias: ast.alias, names: set[str]) -> str:
    if (top := alias.name.partition(".")[0]) not in names:
        return f"import {ast.unparse(alias)}"
    return f"import flatgrpo.{ast.unparse(alias)}" + ("" if alias.asname else f"; from flatgrpo import {top}")


class PackageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.staging = tempfile.TemporaryDirectory()
        root, package = Path(self.root), Path(self.staging.name)
        scripts, folders = list(root.glob("*.py")), [path.parent.name for path in root.glob("*/__init__.py")]
        left_out = shutil.ignore_patterns(".*", "__pycache__", "outputs")
        for copy in (package, package / "flat"):
            for folder in (*folders, "configs", "examples"):
                shutil.copytree(root / folder, copy / folder, ignore=left_out)
            for script in scripts:
                shutil.copy(script, copy)
        for path in set(package.rglob("*.py")) - set(package.glob("flat/**/*.py")):
            path.write_bytes(qualified(path.read_bytes(), {script.stem for script in scripts} | {*folders}))
        build_data["force_include"][self.staging.name] = "flatgrpo"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()
