"""The model card of a finished run: README.md in final/, and in best/.

The trainer writes final/ and a sampler the last held-out result, in either order. Each calls `write` afterwards, and
under a lock, so whoever is later finds both.
"""

import json
import re
from pathlib import Path
from typing import Any

from flatgrpo import nfs
from flatgrpo.config import Config
from flatgrpo.errors import UserError, log
from flatgrpo.files import atomic, step_name, wait_for
from flatgrpo.runs import history, resume, storage, versions

FILE = "README.md"
PENDING = "These weights have not been evaluated yet."
HIDDEN = "(hidden)"
URL_SECRET = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)\S*=\S*")  # user:password, or a query


def write(out: Path, only_if_incomplete: bool = False) -> None:
    """`only_if_incomplete` spares a card that the user may have edited since. No run fails for want of a card."""
    if only_if_incomplete and is_complete(out / "final"):
        return
    try:
        with wait_for(lambda: storage.try_lock(out, "card"), "waiting to write the model card", 60):
            _write(out)
    except (UserError, OSError) as error:
        log(f"warning: the model card is not written. {error}")


@nfs.retried
def _write(out: Path) -> None:
    final = versions.read(out / "final")
    if final is None or final.number < (config := stored_config(out)).steps:  # a shorter run's is about to be replaced
        return
    settled = [(out / "best").resolve()] if _result(out, final) else []  # until then a sampler may move it
    for folder in (out / "final", *settled):
        if version := versions.read(folder):
            with atomic(folder / FILE) as temporary:
                temporary.write_text(_text(config, out, folder, version), encoding="utf-8")


def is_complete(folder: Path) -> bool:
    return (folder / FILE).exists() and PENDING.encode() not in (folder / FILE).read_bytes()


def stored_config(out: Path) -> Config:
    stored = resume.read_json(out / "config.json")
    return Config.model_validate({key: value for key, value in stored.items() if key in Config.model_fields})


def public(value: Any, free: bool = False) -> Any:
    """Settings for others to see. Any text in a table of keyword arguments may be a password, whatever its key."""
    if isinstance(value, dict):
        return {key: public(item, free or key.endswith("kwargs")) for key, item in value.items()}
    if isinstance(value, list):
        return [public(item, free) for item in value]
    if isinstance(value, str) and (free or "://" in value):
        return HIDDEN if free else URL_SECRET.sub(HIDDEN, value)
    return value


def _text(config: Config, out: Path, folder: Path, version: versions.Version) -> str:
    adapters = folder / "adapter_config.json"
    base = resume.read_json(adapters)["base_model_name_or_path"] if adapters.exists() else config.model.name
    on_hub = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", base) and not Path(base).exists()  # the hub refuses a path here
    grpo = config.loss.primary.function == "rl"
    front = {"base_model": base} if on_hub else {}
    front |= {"library_name": "peft" if adapters.exists() else "transformers"}
    front |= {"tags": ["flatgrpo", *["grpo", "reinforcement-learning"] * grpo, *["lora"] * bool(config.lora.rank)]}
    settings = public(config.model_dump(mode="json", exclude_defaults=True, exclude={"output_dir", "log"}))
    lines = [
        *("---", *(f"{key}: {json.dumps(value)}" for key, value in front.items()), "---", ""),
        *(f"# {_code(out.resolve().name)}", ""),
        f"{_code(config.model.name)} after {version.number} steps of training with flatgrpo.",
        *(_results(out, version) if config.eval.on else []),
        *("", "## Settings", "", "Those that differ from the defaults. Text in `kwargs` is hidden.", ""),
        *(f"    {_one_line(key)} = {value}" for key, value in resume.flattened(settings).items()),  # a code block
    ]
    if changed := _changed(out):
        lines += ["", f"Changed during the run, and so between its results: {', '.join(map(_code, changed))}."]
    return "\n".join(lines) + "\n"


def _results(out: Path, version: versions.Version) -> list[str]:
    before, after = _result(out, versions.Version()), _result(out, version)
    lines = ["", "## Held-out result", ""]
    if not after:
        return [*lines, PENDING]
    lines += [f"| | before | after {version.number} steps |", "|---|---|---|"]
    pairs = [("", before, after)]
    pairs += [(f"{name}/", before.get("sets", {}).get(name, {}), own) for name, own in after.get("sets", {}).items()]
    for prefix, old, new in pairs:
        for name in [name for name in new if f"stderr_{name}" in new and new[name] is not None] + ["prompts"]:
            lines.append(f"| {_code(prefix + name)} | {_figure(old, name)} | {_figure(new, name)} |")
    return [*lines, "", "Means over the prompts, with their standard errors."]


def _result(out: Path, version: versions.Version) -> dict[str, Any]:
    """That of exactly these weights: after a resume, others may have had their number."""
    path = out / "evals" / f"{step_name(version.number)}.json"
    return found if path.exists() and (found := resume.read_json(path))["weights_id"] == version.id else {}


def _figure(result: dict[str, Any], name: str) -> str:
    value, error = result.get(name), result.get(f"stderr_{name}")
    if value is None or name == "prompts":
        return str(value or "")
    return f"{value:.3f}" + ("" if error is None else f" ± {error:.3f}")


def _changed(out: Path) -> list[str]:
    notes = [note for note in history.notes(out) if note["step"]]
    keys = [key for note in notes for key in note.get("settings", ()) if not key.startswith(resume.INCIDENTAL)]
    files = [Path(x).name if x.startswith("user/") else "flatgrpo" for note in notes for x in note.get("files", ())]
    return [*dict.fromkeys(keys + files + ["the data's rows" for note in notes if "data_digest" in note])]


def _one_line(text: str) -> str:
    return json.dumps(text)[1:-1]


def _code(text: str) -> str:
    """As text, also in a table."""
    return "`" + re.sub(r"[`|]|[^\S ]|[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", text) + "`"
