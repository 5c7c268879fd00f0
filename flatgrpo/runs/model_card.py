"""The model card of a finished run: README.md in final/, and in best/. It is made from what the run folder holds."""

import json
import re
from pathlib import Path
from typing import Any

from flatgrpo.errors import UserError, log
from flatgrpo.files import atomic, read_json, retried
from flatgrpo.runs import history
from flatgrpo.runs.run_dir import RunDir, Version

FILE = "README.md"
PENDING = "These weights have not been evaluated yet."


def write(out: Path) -> None:
    """A failure is only a warning: no run fails for want of a card."""
    try:
        _write(out)
    except (UserError, OSError) as error:
        log(f"warning: the model card is not written. {error}")


def is_complete(folder: Path) -> bool:
    """A complete card is left alone when a finished run is started again, since the user may have edited it."""
    return (folder / FILE).exists() and PENDING.encode() not in (folder / FILE).read_bytes()


@retried
def _write(out: Path) -> None:
    record, final = history.read_record(out), Version.read(out / "final")
    if record is None or final is None:
        return
    run = RunDir(record.config.model_copy(update={"output_dir": out}))
    folders = [out / "final"]
    if run.result(final):  # until then best/ may still move
        folders.append((out / "best").resolve())
    for folder in folders:
        if version := Version.read(folder):
            with atomic(folder / FILE) as temporary:
                temporary.write_text(_text(run, folder, version), encoding="utf-8")


def _text(run: RunDir, folder: Path, version: Version) -> str:
    config = run.config
    base, library, tags = config.model.name, "transformers", ["flatgrpo"]
    if (folder / "adapter_config.json").exists():
        base, library = read_json(folder / "adapter_config.json")["base_model_name_or_path"], "peft"
    if config.loss.primary.function == "rl":
        tags += ["grpo", "reinforcement-learning"]
    if config.lora.rank:
        tags.append("lora")
    is_on_hub = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", base) and not Path(base).exists()
    base_line = f"base_model: {json.dumps(base)}\n" if is_on_hub else ""  # the hub refuses a path here

    text = f"""---
{base_line}library_name: "{library}"
tags: {json.dumps(tags)}
---

# {_code(run.path.resolve().name)}

{_code(config.model.name)} after {version.number} steps of training with flatgrpo.
"""
    if config.eval.on:
        text += f"\n## Held-out result\n\n{_results(run.result(Version()), run.result(version))}\n"
    text += "\n## Settings\n\nThose that differ from the defaults. Text in `kwargs` is hidden.\n\n"
    settings = config.model_dump(mode="json", exclude_defaults=True, exclude={"output_dir", "log"})
    for key, value in history.flattened(history.without_secrets(settings)).items():
        text += f"    {key} = {value}\n"  # indented, which makes it a code block
    if changed := _changed(run.path):
        text += f"\nChanged during the run, and so between its results: {', '.join(map(_code, changed))}.\n"
    return text


def _results(before: dict[str, Any], after: dict[str, Any]) -> str:
    if not after:
        return PENDING
    table = f"| | before | after {after['step']} steps |\n|---|---|---|\n"
    pairs = [("", before, after)]
    pairs += [(f"{name}/", before.get("sets", {}).get(name, {}), own) for name, own in after.get("sets", {}).items()]
    for prefix, old, new in pairs:
        for name in [name for name in new if f"stderr_{name}" in new and new[name] is not None] + ["prompts"]:
            table += f"| {_code(prefix + name)} | {_cell(old, name)} | {_cell(new, name)} |\n"
    return f"{table}\nMeans over the prompts, with their standard errors."


def _cell(result: dict[str, Any], name: str) -> str:
    value, error = result.get(name), result.get(f"stderr_{name}")
    if value is None or name == "prompts":
        return str(value or "")
    return f"{value:.3f}" if error is None else f"{value:.3f} ± {error:.3f}"


def _changed(out: Path) -> list[str]:
    """The settings, files and data that changed after the first step."""
    names = []
    for note in history.notes(out):
        if note["step"]:
            names += [key for key in note.get("settings", ()) if not key.startswith(history.INCIDENTAL)]
            names += [Path(file).name if file.startswith("user/") else "flatgrpo" for file in note.get("files", ())]
            if "data_digest" in note:
                names.append("the data's rows")
    return list(dict.fromkeys(names))


def _code(text: str) -> str:
    """As inline code, from which nothing in the text can break out, also in a table."""
    return "`" + re.sub(r"[`|]|[^\S ]|[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", text) + "`"
