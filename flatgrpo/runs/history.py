"""What a run was made with: its stored settings, copies of its code in code/, and each change in changes.jsonl.

The trainer and each sampler start one after another, under the lock `LOCK`. Only its holder adds to this history.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from flatgrpo import PACKAGE, SCRIPTS, pickling
from flatgrpo.config import TERM_CHOICES, Config
from flatgrpo.errors import UserError, log
from flatgrpo.files import atomic, listing, mode_for_copy, read_json, retried, write_json, write_text
from flatgrpo.redact import hide_likely, redact
from flatgrpo.runs import migrate
from flatgrpo.user_code import SCRIPT_NAMES, with_imports

LOCK = "sampler-settings"
DIGESTS = "digests.json"
PROGRAM_FILES = (".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")  # in agent.command, beside Python's
KEY_IN_CODE = re.compile(rb"""[\w"'-]{0,40} ?[=:]? ?["'][^"'\n]*["']""")  # a text, with any name before it

# What a changed setting means. Each entry is the start of a key.
# These say which model the checkpoint is of, and how prompts are built and ordered. A resume refuses a change.
# fmt: off
FIXED = (
    "model.", "lora.rank", "lora.alpha", "lora.targets", "train.optimizer", "train.vision",
    "data.prompt_", "data.chat", "data.system_prompt", "data.messages_column", "data.image_column", "data.fake",
    "seed", "infer.prompts_per_step", "infer.resample_",
)
# After a change of these, rollouts that have not been trained on are sampled again.
SAMPLING = (*FIXED, "data.", "rewards", "infer.", "chat.", "environment.", "agent.", "compaction.")
# These change how a run is carried out and what it keeps, but not what it learns.
INCIDENTAL = (
    "steps", "train.ranks", "train.shard", "train.export_tokens", "train.max_bad_gradients", "train.stop_on_collapse",
    "infer.workers", "infer.batch_size", "infer.cache_gb", "infer.compile", "infer.engine", "infer.reward_",
    "chat.concurrency", "environment.concurrency", "agent.concurrency", "agent.host", "eval.keep_best",
    "repetition.", "weights.", "checkpoint.", "rollouts.", "log.",
)
# Held-out results cannot be compared across a change of how they are sampled and scored.
EVAL_SCORING = (
    "rewards", "chat.", "environment.", "compaction.", "eval.temperature", "eval.top_", "eval.samples",
    "infer.max_new_tokens", "infer.stop", "infer.on_reward_error", "data.tools_column", "data.bad_prompts",
    "agent.name", "agent.command", "agent.max_calls", "agent.timeout", "infer.json_schema",
)
# fmt: on

ROWS = {"data_digest": "the rows of the training data", "eval_digest": "the held-out rows"}  # in sampler.json
Changes = dict[str, tuple[str, str]]  # by key, the old and the new value as JSON


@dataclass
class Record:
    """A run's config.json or sampler.json."""

    config: Config  # a key that is newer than the file has its default
    stored: dict[str, Any]  # the whole file, with facts such as model_revision and data_digest

    def changes(self, config: Config, among: tuple[str, ...] = ("",)) -> Changes:
        """The settings in which `config` differs, of those whose keys start with one of `among`."""
        old, new = (flattened(redact(x.model_dump(mode="json", exclude={"output_dir"}))) for x in (self.config, config))
        if migrate.predates_images(self.stored) and config.data.image_column != "auto":
            old["data.image_column"] = '""'
        return {key: (old[key], new[key]) for key in new if old[key] != new[key] and key.startswith(among)}


@retried
def read_record(
    folder: Path, name: str = "config.json", way_out: str = "Restore it, or set another output_dir."
) -> Record | None:
    """None if the run has no such file."""
    path = folder / name
    if not path.exists():
        return None
    stored = read_json(path, way_out)
    if not isinstance(stored, dict):
        raise UserError(f"{path} holds no settings. {way_out}")
    try:
        return Record(Config.model_validate({key: stored[key] for key in Config.model_fields if key in stored}), stored)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise UserError(f"Cannot read {path} ({key}: {first['msg']}). {way_out}") from None


def flattened(settings: dict[str, Any]) -> dict[str, str]:
    """{"train": {"lr": 0.5}} becomes {"train.lr": "0.5"}. Deeper tables stay whole, as JSON."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return {key: json.dumps(value, sort_keys=True) for key, value in flat.items()}


def write_record(config: Config, name: str, **facts: Any) -> None:
    """Write config.json or sampler.json."""
    write_json(config.output_dir / name, facts | redact(migrate.settings_to_store(config)), config._file_mode)


def note(folder: Path, step: int, **change: Any) -> None:
    """Add a line to changes.jsonl. `step` is the number of steps that were trained before the change."""
    entries = [*notes(folder), {"step": step, "time": time.strftime("%Y-%m-%dT%H:%M:%S%z")} | change]
    mode = min(map(mode_for_copy, [*folder.glob("config.json"), *folder.glob("sampler.json")]), default=0o666)
    write_text(folder / "changes.jsonl", "".join(json.dumps(entry) + "\n" for entry in entries), mode)


@retried
def notes(folder: Path) -> list[dict[str, Any]]:
    path = folder / "changes.jsonl"
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()] if path.exists() else []
    except ValueError as error:
        raise UserError(f"Cannot read {path} ({error}). Mend it, or move it away.") from None


def snapshot_code(config: Config, step: int) -> None:
    """Copy the user's files and the scripts to the next code/N, unless the last copy is of the same code."""
    out, files, changed = config.output_dir, code_files(config), edited(config)
    known = last_digests(out)
    if known and not changed:
        return
    folder = out / "code" / str(_last_snapshot(out) + 1)
    with atomic(folder) as temporary:
        for name, path in files.items():
            if name.startswith("user/") or path.parent == SCRIPTS or name in changed:
                (temporary / name).parent.mkdir(parents=True, exist_ok=True)
                (temporary / name).touch(mode_for_copy(path))
                shutil.copyfile(path, temporary / name)
        write_json(temporary / DIGESTS, known | digests(config))  # another machine may see only some of the files
        if (SCRIPTS / ".git").exists() and shutil.which("git"):
            ours = [str(path) for name, path in files.items() if name.startswith("scripts/")]
            commit = _git("log", "-1", "--format=commit %H%n")
            difference = _git("diff", "--no-ext-diff", "--no-color", "HEAD", "--", *ours)
            (temporary / "scripts.diff").touch(mode_for_copy(SCRIPTS / "train.py"))
            (temporary / "scripts.diff").write_bytes(commit + difference)
    if changed:
        log(f"The code has changed since this run last started: {', '.join(changed):.500}. A copy is in {folder}.")
    if changed or step:
        note(out, step, code=f"code/{folder.name}", files=changed)


def _git(*arguments: str) -> bytes:
    command = ["git", "--no-optional-locks", "--literal-pathspecs", *arguments]
    return subprocess.run(command, cwd=SCRIPTS, capture_output=True).stdout


def last_digests(folder: Path) -> dict[str, str]:
    """Those of the files in the run's last copy of its code."""
    last = _last_snapshot(folder)
    return read_json(folder / "code" / str(last) / DIGESTS) if last >= 0 else {}


def _last_snapshot(folder: Path) -> int:
    return max(map(int, filter(str.isdecimal, listing(folder / "code"))), default=-1)


def digests(config: Config) -> dict[str, str]:
    """Those of the `code_files` as they are now."""
    found, keeps_keys = {}, migrate.old_digests(config.output_dir) is not None
    for name, path in code_files(config).items():
        content = path.read_bytes()
        if path.suffix == pickling.RECORD:  # only its first line: a lambda's source has whatever shares its lines
            content = content.partition(b"\n")[0]
        elif name.startswith("user/") and not keeps_keys:  # a new key is no edit
            content = KEY_IN_CODE.sub(_without_key, content)
        found[name] = hashlib.sha256(content).hexdigest()
    return found


def _without_key(match: re.Match[bytes]) -> bytes:
    return hide_likely(match[0].decode("latin-1")).encode("latin-1")


def edited(config: Config) -> list[str]:
    """The files that differ from the run's last copy of its code, or that it lacks."""
    known = last_digests(config.output_dir)
    return [name for name, digest in digests(config).items() if known and known.get(name) != digest]


def code_files(config: Config) -> dict[str, Path]:
    """Our own files, and those of the user's that the settings name or that these import, by their names in a copy."""
    ours = {f"scripts/{name}.py": SCRIPTS / f"{name}.py" for name in SCRIPT_NAMES}
    for path in sorted(PACKAGE.rglob("*.py")):
        if path.parent.name not in ("scripts", "examples"):
            ours[f"scripts/{path.relative_to(PACKAGE.parent)}"] = path

    specs = [reward.name for reward in config.rewards + config.eval.rewards]
    specs += [*config.chat.tools, config.chat.environment, config.environment.name, config.agent.name]
    specs += [config.data.curriculum, *(f"{word}:" for word in config.agent.command if word.endswith(".py"))]
    specs += [source.path for source in (config.data, config.eval, *config.data.mix, *config.eval.sets)]
    specs += [str(getattr(term, field)) for term in config.loss.terms().values() for field in TERM_CHOICES]
    named, theirs, notebook = dict(ours), {Path(config.chat.template).expanduser()}, pickling.folder()
    theirs |= {Path(word) for word in config.agent.command if word.endswith(PROGRAM_FILES)}
    for spec in specs:
        if ".py:" in spec:
            path = Path(spec.rpartition(":")[0]).expanduser()
            theirs |= with_imports(path, path.parent)
        elif notebook and spec.startswith(pickling.PREFIX):
            name = spec.removeprefix(pickling.PREFIX)
            named[f"user/notebook/{name}{pickling.RECORD}"] = notebook / f"{name}{pickling.RECORD}"
            for file, root in pickling.modules(notebook, name):
                imported = with_imports(Path(file), Path(root)) - set(ours.values())
                theirs |= {Path(os.path.relpath(path)) for path in imported}
    for path in sorted(theirs):
        named["/".join(["user", *("_" if part == ".." else part for part in path.parts if part != "/")])] = path
    return {name: path for name, path in named.items() if path.is_file()}


def changes_scoring(key: str) -> bool:
    """Whether this setting is part of how held-out samples are drawn and scored."""
    return key.startswith(EVAL_SCORING) and not key.endswith(".concurrency")


def changes_user_files(note: dict[str, Any]) -> bool:
    return any(name.startswith("user/") for name in note.get("files", ()))


def task_changed_since(folder: Path, step: int) -> bool:
    """Whether the rows or the user's files have. A resume then has the rollouts that are waiting sampled again."""
    return any(ROWS.keys() & note or changes_user_files(note) for note in notes(folder) if note["step"] >= step)


def last_evaluation_change(folder: Path) -> int:
    """The step of the last change that may have made held-out results be of something else, or -1."""
    step = -1
    for note in notes(folder):
        keys = [key for key in note.get("settings", ()) if not key.startswith(INCIDENTAL)]
        keys += ["eval."] if "eval_digest" in note or changes_user_files(note) else []
        if any(key.startswith((*EVAL_SCORING, "eval.", "data.answer_")) for key in keys):
            step = note["step"]
    return step
