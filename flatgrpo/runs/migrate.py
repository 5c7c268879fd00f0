"""Repairs for runs that an older release stored. No run that this release began needs anything here."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.files import read_json, retried

OLD_EVAL_PARTS = "evals/.shares-*"  # where samplers once collected an evaluation. A resume moves these aside.
UNDIVIDED = "undivided"  # an empty file in a checkpoint of RWKV. Release 34b1397 did not write it.
RWKV_DIVIDED = re.compile(r"rwkv\.blocks\.(\d+)\.(attention\.output|feed_forward\.value)\.(lora_B\.default\.)?weight")


def predates_images(stored: dict[str, Any]) -> bool:
    """Whether a stored config.json or sampler.json is from before data.image_column, and so of a run without images."""
    return "image_column" not in stored.get("data", {})


@retried
def as_begun(config: Config) -> Config:
    """For a run that began before data.image_column, "auto" means no images. Any other config is returned itself."""
    for path in (config.output_dir / "config.json", config.output_dir / "sampler.json"):
        if config.data.image_column == "auto" and path.exists():
            stored = read_json(path)
            if predates_images(stored) and stored.get("model", {}).get("name") == config.model.name:
                config = config.model_copy(deep=True)
                config.data.image_column = ""
    return config


def settings_to_store(config: Config) -> dict[str, Any]:
    """The settings for config.json or sampler.json, which must go on telling `as_begun` how the run began."""
    settings = config.model_dump(mode="json")
    if as_begun(config) is not config:
        del settings["data"]["image_column"]
    return settings


@retried
def old_digests(output_dir: Path) -> dict[str, str] | None:
    """None, unless the run began when splits were ignored and digests were of 1,000 rows.

    Then it has the old digest of each source by its new one, or nothing until `digests_to_store` has been stored.
    """
    path = output_dir / "sampler.json"
    return read_json(path).get("old_digests", {}) if path.exists() else None


def digests_to_store(sources: Sequence[Any]) -> dict[str, str] | None:
    stored = sources[0].old_digests if sources else None
    return {source.rows_digest: source.digest for source in sources} if stored == {} else stored


def old_digest(dataset: Any) -> str:
    def unknown(value: Any) -> str:
        is_image = type(value).__name__ == "Unopened"
        return hashlib.sha256(value.file).hexdigest() if is_image else type(value).__name__

    columns: dict[str, list[str]] = {name: [] for name in sorted(dataset[0])}
    for index in np.linspace(0, len(dataset) - 1, min(len(dataset), 1000)).astype(int).tolist():
        for name, cell in dataset[index].items():
            columns[name].append(json.dumps(cell, default=unknown, sort_keys=True))
    table = ", ".join(f"{json.dumps(name)}: [{', '.join(cells)}]" for name, cells in columns.items())
    return hashlib.sha256(f"[{len(dataset)}, {{{table}}}]".encode()).hexdigest()


def choose_rows(found: Any, settings: Any, section: str, choose: Callable[..., Any]) -> tuple[Any, Sequence[int]]:
    """Such a run trains on all the rows that it began with. Its evaluation honours a split where it can."""
    if section == "eval":
        with suppress(UserError):
            return choose(found, settings, section)
    if isinstance(found, dict):
        found = choose(found, settings, section)[0]
    return found, range(len(found))


def is_old_card(path: Path) -> bool:
    """Whether it is a model card of ours from before they were signed, which may or may not have been edited."""
    text = path.read_text(encoding="utf-8", errors="replace")
    return "steps of training with flatgrpo" in text and "# flatgrpo " not in text


def guess_headline(results: Sequence[dict[str, Any]]) -> str:
    """For results that name none."""
    return "accuracy" if all(result.get("accuracy") is not None for result in results) else "reward"


def guess_eval_hashes(candidates: list[Any], last_change: int) -> None:
    """Give a `measure` to the `loggers.Candidate`s whose results have no eval_hash.

    After the step of the last change to the evaluation, results on as many prompts can be compared with each other.
    """
    since = [x for x in candidates if x.step > last_change]
    known = {x.result["prompts"]: x.measure for x in reversed(since) if x.measure}
    for x in since:
        x.measure = x.measure or known.get(x.result["prompts"], f"{x.result['prompts']} prompts")


def repair_checkpoint(folder: Path, model: Any, missing: set[str], optimizer_state: dict[Any, Any]) -> None:
    """Correct what a checkpoint of release 34b1397 has left in `model`. Call it without gradients.

    `missing` names the trained parameters that the checkpoint lacks. One that this fills is removed from it.
    """
    embedding, output = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    rescale_every = getattr(model, "suspended_settings", {}).get("rescale_every")
    for name, parameter in model.named_parameters():
        # That release kept the output layer tied under adapters that change it, and so did not store it.
        if name in missing and parameter is output and output is not embedding:
            missing.remove(name)
            output.copy_(embedding)
            optimizer_state[output] = {key: value.clone() for key, value in optimizer_state.get(embedding, {}).items()}
        # It also let RWKV divide some weights in place, which transformers does to keep float16 from overflowing.
        match = RWKV_DIVIDED.fullmatch(name)
        if match and rescale_every and not (folder / UNDIVIDED).exists():
            divisor = 2 ** (int(match[1]) // rescale_every)
            parameter.mul_(divisor)
            if optimizer_state.get(parameter):
                optimizer_state[parameter]["exp_avg"].div_(divisor)
                optimizer_state[parameter]["exp_avg_sq"].div_(divisor**2)
