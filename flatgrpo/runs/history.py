"""What a run was made with: copies of its code under code/, and each change along the way in changes.jsonl.

Write them while holding `lock`, since the trainer and every sampler look at the code as they start.
"""

import hashlib
import json
import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy

from flatgrpo import PACKAGE, SCRIPTS, nfs, pickling as handed
from flatgrpo.config import TERM_CHOICES, Config
from flatgrpo.errors import UserError, log
from flatgrpo.files import atomic, wait_for
from flatgrpo.runs import storage
from flatgrpo.user_code import SCRIPT_NAMES, with_imports

DIGESTS = "digests.json"


def lock(output_dir: Path) -> AcquireReturnProxy:
    return wait_for(lambda: storage.try_lock(output_dir, "sampler-settings"), "waiting for a sampler to start", 60)


def note(output_dir: Path, step: int, **change: Any) -> None:
    """Add a line to changes.jsonl. `step` is the number of steps that were trained before the change."""
    path, entry = output_dir / "changes.jsonl", {"step": step, "time": time.strftime("%Y-%m-%dT%H:%M:%S%z")} | change
    with atomic(path) as temporary:
        temporary.write_bytes((path.read_bytes() if path.exists() else b"") + json.dumps(entry).encode() + b"\n")


@nfs.retried
def notes(output_dir: Path) -> list[dict[str, Any]]:
    path = output_dir / "changes.jsonl"
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()] if path.exists() else []
    except ValueError as error:
        raise UserError(f"Cannot read {path} ({error}). Mend it, or move it away.") from None


def task_changed_since(output_dir: Path, step: int) -> bool:
    """Whether the data's rows or a file of the user's has, so that waiting rollouts are of the old ones."""
    later = [change for change in notes(output_dir) if change["step"] >= step]
    return any("data_digest" in c or any(name.startswith("user/") for name in c.get("files", ())) for c in later)


def edited(config: Config, notebook: Path | None = None) -> list[str]:
    """The files that differ from the run's last copy of them. Those of the user's are under user/."""
    known, files = last_digests(config.output_dir), code_files(config, notebook)
    return [name for name, path in files.items() if known.get(name, digest := _digest(path)) != digest]


def keep_code(config: Config, step: int) -> None:
    """Copy the user's files and the scripts to the next code/N, unless the last copy is of the same code."""
    out, files = config.output_dir, code_files(config)
    known, digests = last_digests(out), {name: _digest(path) for name, path in files.items()}
    if digests.items() <= known.items():  # another machine may see only some of the files
        return
    folder = out / "code" / str(max(_copies(out), default=-1) + 1)
    changed = [name for name in files if known and known.get(name) != digests[name]]
    with atomic(folder) as temporary:
        for name, path in files.items():
            if name.startswith("user/") or path.parent == SCRIPTS or name in changed:
                (temporary / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, temporary / name)
        (temporary / DIGESTS).write_text(json.dumps(known | digests, indent=2))
        if difference := _git_diff([str(path) for name, path in files.items() if name.startswith("scripts/")]):
            (temporary / "scripts.diff").write_bytes(difference)
    if changed:
        log(f"The code has changed since this run last started: {', '.join(changed):.500}. A copy is in {folder}.")
    if changed or step:
        note(out, step, code=f"code/{folder.name}", files=changed)


def _copies(output_dir: Path) -> list[int]:
    return [int(path.parent.name) for path in output_dir.glob(f"code/*/{DIGESTS}") if path.parent.name.isdecimal()]


@nfs.retried
def last_digests(output_dir: Path) -> dict[str, str]:
    copies = _copies(output_dir)
    return json.loads((output_dir / "code" / str(max(copies)) / DIGESTS).read_text()) if copies else {}


def _digest(path: Path) -> str:
    """A notebook's record counts by its first line: a lambda's source also has whatever shares its lines."""
    content = path.read_bytes()
    return hashlib.sha256(content.partition(b"\n")[0] if path.suffix == handed.RECORD else content).hexdigest()


def code_files(config: Config, notebook: Path | None = None) -> dict[str, Path]:
    """Our own files, and those of the user's that the settings name or that these import, by their names in a copy.

    `notebook` is the folder of support/handed.py, in the process that writes it.
    """
    ours = {f"scripts/{name}.py": SCRIPTS / f"{name}.py" for name in SCRIPT_NAMES}
    package = [path for path in sorted(PACKAGE.rglob("*.py")) if path.parent.name not in ("scripts", "examples")]
    ours |= {f"scripts/{path.relative_to(PACKAGE.parent)}": path for path in package}
    specs = [*(reward.name for reward in config.rewards), *config.chat.tools, config.chat.environment]
    specs += [config.environment.name, config.data.curriculum]
    specs += [source.path for source in (config.data, config.eval, *config.data.mix, *config.eval.sets)]
    specs += [getattr(t, field) for t in config.loss.terms().values() for field in TERM_CHOICES if t.from_user(field)]
    theirs = {Path(config.chat.template).expanduser()}
    for spec in filter(lambda spec: ".py:" in spec, specs):
        path = Path(spec.rpartition(":")[0]).expanduser()
        theirs |= with_imports(path, path.parent)
    named = dict(ours)
    if notebook := notebook or handed.folder():
        for name in (spec.removeprefix(handed.PREFIX) for spec in specs if spec.startswith(handed.PREFIX)):
            named[f"user/notebook/{name}{handed.RECORD}"] = notebook / f"{name}{handed.RECORD}"
            imported: set[Path] = set()
            for file, folder in handed.modules(notebook, name):
                imported |= with_imports(Path(file), Path(folder))
            theirs |= {Path(os.path.relpath(path)) for path in imported - set(ours.values())}
    for path in sorted(theirs):
        named["/".join(["user", *("_" if part == ".." else part for part in path.parts if part != "/")])] = path
    return {name: path for name, path in named.items() if path.is_file()}


def _git_diff(scripts: list[str]) -> bytes:
    """In a checkout, its commit and how the scripts differ from it."""
    if not (SCRIPTS / ".git").exists() or not shutil.which("git"):
        return b""
    git = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(SCRIPTS)]
    commands = ["log", "-1", "--format=commit %H%n"], ["diff", "--no-ext-diff", "--no-color", "HEAD", "--", *scripts]
    return b"".join(subprocess.run([*git, *words], capture_output=True).stdout for words in commands)
