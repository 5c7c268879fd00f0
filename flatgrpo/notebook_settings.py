"""From the arguments of `run` to one table of settings, in which functions and rows still stand for themselves."""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from flatgrpo.config import QUICKSTART, Config
from flatgrpo.errors import UserError
from flatgrpo.flags import assigned, key_parts, read_file

ROOT = QUICKSTART.parent.parent
Settings = dict[str, Any]


def settings_from(config: Any, rewards: Any, dataset: Any, eval_dataset: Any, overrides: Settings) -> Settings:
    """Overrides come last, as flags do. Nothing of the caller's is changed."""
    settings = _merged({}, _table(config))
    if rewards is not None:
        settings["rewards"] = rewards
    if "rewards" in settings:
        several = isinstance(settings["rewards"], list | tuple) and not _is_pair(settings["rewards"])
        settings["rewards"] = [*map(_reward, settings["rewards"] if several else [settings["rewards"]])]
    for section, others, rows in (("data", "mix", dataset), ("eval", "sets", eval_dataset)):
        if rows is not None:  # what chose the config's rows does not hold for these
            kept = {
                k: v for k, v in settings.get(section, {}).items() if k not in ("subset", "split", "kwargs", others)
            }
            settings[section] = kept | {"path": rows}
    return _merged(settings, overrides)


def _table(config: Any) -> Mapping[str, Any]:
    if isinstance(config, Config):
        return config.model_dump(exclude_defaults=True)
    if isinstance(config, Mapping):
        return config
    if not isinstance(config, str | os.PathLike):
        raise UserError(f"The config is {config!r:.80}. Give the path of a TOML file, or a dict.")
    path = Path(config).expanduser()
    if (built_in := ROOT / path).parent != QUICKSTART.parent or not built_in.is_file():
        return read_file(path)
    if path.exists() and (not path.samefile(built_in) or ROOT.samefile(Path.cwd())):
        return read_file(path)
    examples = json.dumps(f"{ROOT}/examples/").removesuffix('"')  # as the `flatgrpo` command finds them
    return json.loads(json.dumps(read_file(built_in)).replace('"examples/', examples))


def _merged(settings: Settings, overrides: Mapping[str, Any], within: tuple[str, ...] = ()) -> Settings:
    """A table adds to the one that is there. Keys may be dotted, except in a table of keyword arguments."""
    for key, value in overrides.items():
        parts = [*within, *([key] if any(x.endswith("kwargs") for x in within) else key_parts(str(key)))]
        is_table = isinstance(value, Mapping) and all(isinstance(name, str) for name in value)
        if is_table and parts[-1] != "path" and (value or len(parts) == 1):
            settings = _merged(settings, value, tuple(parts))
        else:
            settings = assigned(settings, parts, value)
    return settings


def _is_pair(reward: Any) -> bool:
    return isinstance(reward, tuple) and len(reward) == 2 and hasattr(reward[1], "__float__")


def _reward(reward: Any) -> Settings:
    if _is_pair(reward):
        return _reward(reward[0]) | {"weight": reward[1]}
    if isinstance(reward, Mapping):
        return dict(reward)
    if isinstance(reward, str) or callable(reward):
        return {"name": reward}
    raise UserError(f"A reward is {reward!r:.80}. Give a function, a name, a pair of one and its weight, or a table.")


def rows_from(given: Any, key: str, prompt_column: str) -> Any:
    """A `Dataset`, a `DatasetDict` or a list of dicts."""
    datasets, pandas = sys.modules.get("datasets"), sys.modules.get("pandas")
    if datasets and isinstance(given, datasets.DatasetDict):
        return datasets.DatasetDict({split: rows_from(rows, key, prompt_column) for split, rows in given.items()})
    if datasets and isinstance(given, datasets.Dataset):
        in_arrays = given.format["type"] not in (None, "custom")  # prompts and rewards expect plain values
        return given.with_format(None) if in_arrays else given
    if pandas and isinstance(given, pandas.DataFrame):
        return given.to_dict("records")
    if isinstance(given, Mapping | set) or not isinstance(given, Iterable):
        raise UserError(
            f"The rows for {key} are of type {type(given).__name__}. Give a list of dicts or of prompts, or a Dataset. "
            "Dataset.from_dict makes one from columns."
        )
    return [{prompt_column: row} if isinstance(row, str | list) else row for row in given]
