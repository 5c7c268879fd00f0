"""`run()` for notebooks: turn a call's arguments into a config file, run run.py on it, and read the result.

This runs in the user's own process, so it imports no torch and sets no signal handler.
"""

import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flatgrpo import SCRIPTS, flags, launch, pickling, reaper
from flatgrpo.config import QUICKSTART, Config, all_keys, load_config
from flatgrpo.errors import UserError, log, printable
from flatgrpo.runs.diagnosis import Finding
from flatgrpo.viewer.runs import Run

ROW_KEYS = {"data.path": "dataset", "eval.path": "eval_dataset", "data.mix.path": "mix", "eval.sets.path": "set"}
FUNCTION_KEYS = re.compile(
    r"(eval\.)?rewards\.name|chat\.(tools|environment)|(environment|agent)\.name|data\.curriculum"
    r"|loss\.(primary|overlays)\.(function|mask|weight)|(data|data\.mix|eval|eval\.sets)\.path"
)

Settings = dict[str, Any]


@dataclass(repr=False)
class Result:
    metrics: list[dict[str, Any]]  # one for each step, as in metrics.jsonl
    evals: list[dict[str, Any]]  # one for each held-out evaluation, as in evals/
    model: Path  # final/
    output_dir: Path
    findings: list[Finding]  # as diagnose.py prints them

    def __repr__(self) -> str:
        found = f", findings={[finding.kind for finding in self.findings]}" if self.findings else ""
        return f"Result({len(self.metrics)} metrics, {len(self.evals)} evals, model={str(self.model)!r}{found})"


def run(
    config: str | Path | Settings = QUICKSTART,
    rewards: Any = None,
    dataset: Any = None,
    eval_dataset: Any = None,
    **overrides: Any,
) -> Result:
    """Do what run.py does, and return the metrics and the model's path. docs/api.md has more.

        result = run("my.toml", rewards=[function, ("exact_match", 0.5)], dataset=rows, steps=20, train={"lr": 1e-5})

    An interrupt saves a checkpoint before it raises KeyboardInterrupt, and the same call resumes.
    A failure raises UserError with its cause.
    """
    settings = settings_from(config, rewards, dataset, eval_dataset, overrides)
    with reaper.guard(pickling.VARIABLE) as folder:
        arguments = write_config(settings, folder)
        try:
            out = load_config(arguments).output_dir.absolute()
        except UserError as error:  # the temporary file's name means nothing to the user
            raise UserError(printable(str(error)).removeprefix(f"{arguments[0]}: ")) from None
        watch_launcher([str(SCRIPTS / "run.py"), *arguments], folder)
    stored = Run(out)
    return Result(list(stored.metrics.values()), list(stored.evals.values()), out / "final", out, stored.findings())


def settings_from(config: Any, rewards: Any, dataset: Any, eval_dataset: Any, overrides: Settings) -> Settings:
    """One table of settings, which still holds functions and rows as they are. The caller's tables do not change."""
    if isinstance(config, Config):
        config = config.model_dump(exclude_defaults=True)
    elif isinstance(config, str | os.PathLike):
        config = flags.read_file(Path(config).expanduser())
    elif not isinstance(config, Mapping):
        raise UserError(f"The config is {config!r:.80}. Give the path of a TOML file, or a dict.")
    settings = _merged({}, config)
    rewards = settings.get("rewards", []) if rewards is None else rewards
    if not isinstance(rewards, list | tuple) or _has_weight(rewards):
        rewards = [rewards]
    settings["rewards"] = [_reward_table(reward) for reward in rewards]
    for section, rows in (("data", dataset), ("eval", eval_dataset)):
        if rows is not None:
            replaced = ("subset", "split", "kwargs", "mix", "sets")  # these chose the config's own rows
            kept = {key: value for key, value in settings.get(section, {}).items() if key not in replaced}
            settings[section] = kept | {"path": rows}
    return _merged(settings, overrides)


def _merged(settings: Settings, overrides: Mapping[str, Any], within: tuple[str, ...] = ()) -> Settings:
    """A table adds to the one that is there. Keys may be dotted, except in a table of keyword arguments."""
    in_kwargs = any(part.endswith("kwargs") for part in within)
    for key, value in overrides.items():
        parts = [*within, *([key] if in_kwargs else flags.key_parts(str(key)))]
        is_table = isinstance(value, Mapping) and all(isinstance(name, str) for name in value)
        if is_table and parts[-1] not in ("path", "json_schema") and (value or len(parts) == 1):
            settings = _merged(settings, value, tuple(parts))
        else:
            settings = flags.assigned(settings, parts, value)
    return settings


def _has_weight(reward: Any) -> bool:
    return isinstance(reward, tuple) and len(reward) == 2 and hasattr(reward[1], "__float__")


def _reward_table(reward: Any) -> Settings:
    if _has_weight(reward):
        return _reward_table(reward[0]) | {"weight": reward[1]}
    if isinstance(reward, Mapping):
        return dict(reward)
    if isinstance(reward, str) or callable(reward):
        return {"name": reward}
    raise UserError(f"A reward is {reward!r:.80}. Give a function, a name, a pair of one and its weight, or a table.")


def _rows(given: Any, key: str, prompt_column: str) -> Any:
    """A `Dataset`, a `DatasetDict` or a list of dicts."""
    datasets, pandas = sys.modules.get("datasets"), sys.modules.get("pandas")
    if datasets and isinstance(given, datasets.DatasetDict):
        return datasets.DatasetDict({split: _rows(rows, key, prompt_column) for split, rows in given.items()})
    if datasets and isinstance(given, datasets.Dataset):  # prompts and rewards expect plain values, not arrays
        return given if given.format["type"] in (None, "custom") else given.with_format(None)
    if pandas and isinstance(given, pandas.DataFrame):
        return given.to_dict("records")
    if isinstance(given, Mapping | set) or not isinstance(given, Iterable):
        raise UserError(
            f"The rows for {key} are of type {type(given).__name__}. Give a list of dicts or of prompts, or a Dataset. "
            "Dataset.from_dict makes one from columns."
        )
    return [{prompt_column: row} if isinstance(row, str | list) else row for row in given]


def write_config(settings: Settings, folder: Path) -> list[str]:
    """Write the settings, functions and rows into `folder`. Returns run.py's arguments."""
    objects: dict[str, Any] = {}  # functions and rows, by the name that the settings get in their place
    null_flags = []  # TOML cannot say None, and a flag can. No value goes there: any user of the machine reads flags.

    def named(value: Any, name: str) -> str:
        while name in objects:
            name += f"_{sum(callable(other) == callable(value) for other in objects.values()) + 1}"
        objects[name] = value
        return pickling.PREFIX + name

    def toml(value: Any, parts: list[str | int]) -> str:
        """`parts` are the keys and list indices that lead to `value`."""
        key = ".".join(part for part in parts if isinstance(part, str))
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif callable(value) and FUNCTION_KEYS.fullmatch(key):
            value = named(value, _function_name(value))
        elif key in ROW_KEYS and not isinstance(value, str):
            value = named(_rows(value, key, settings.get("data", {}).get("prompt_column", "prompt")), ROW_KEYS[key])
        elif hasattr(value, "tolist") and not callable(value):  # from numpy
            value = value.tolist()

        if isinstance(value, Mapping):
            return "{" + ", ".join(entries(value, parts)) + "}"
        if isinstance(value, list | tuple):
            return "[" + ", ".join(toml(item, [*parts, index]) for index, item in enumerate(value)) + "]"
        if isinstance(value, float):
            return repr(value)
        if isinstance(value, str | int):
            return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
        if value is None and "kwargs." in key and not re.search(r"[.=[]", "".join(map(str, parts))):
            null_flags.append(f"--{'.'.join(map(str, parts))}=null")
        elif value is None:
            raise UserError(f"{key} is None. Give it a value, or leave it out.")
        elif key in all_keys() or "kwargs." in key:
            raise UserError(f"{key} is {value!r:.80}, which cannot be a setting. Use text, numbers, lists and dicts.")
        return "false"  # a flag replaces it, or else the key is the mistake and `load_config` names it

    def entries(table: Mapping[Any, Any], parts: list[str | int]) -> Iterable[str]:
        for name, item in table.items():
            if not isinstance(name, str):  # as text, a lookup of it would quietly miss
                key = ".".join(part for part in parts if isinstance(part, str))
                raise UserError(f"{key} has the key {name!r:.80}. The keys of a setting must be text.")
            left_out = item is None and parts[1:-1] in (["mix"], ["sets"])  # as in a dumped Config
            if not left_out:
                yield f"{toml(name, [])} = {toml(item, [*parts, name])}"

    (folder / "run.toml").write_text("\n".join(entries(settings, [])) + "\n", encoding="utf-8")
    pickling.write(folder, objects)
    return [str(folder / "run.toml"), *null_flags]


def _function_name(function: Any) -> str:
    """It names a metric and a file. Of "<lambda>", "lambda" is left."""
    while isinstance(function, functools.partial):
        function = function.func
    return re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))


def watch_launcher(arguments: list[str], folder: Path) -> None:
    """Run the launcher and show its output until it ends. An interrupt is passed on, and raised once it has ended."""
    environment = os.environ | {pickling.VARIABLE: str(folder), launch.VARIABLE: str(folder)}
    interrupted = ended = False
    with open(folder / "output", "ab") as sink, open(folder / "output", errors="replace", newline="") as printed:
        launcher = subprocess.Popen(
            [sys.executable, *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=sink,
            start_new_session=True,  # or Jupyter's interrupt would reach it twice
        )
        while not ended:
            try:
                time.sleep(0.1)
                ended = launcher.poll() is not None
                print(printed.read(), end="", flush=True)
            except KeyboardInterrupt:
                interrupted = True
                launcher.send_signal(signal.SIGINT)
    reports = launch.Reports(folder)
    cause = "".join(reports.values("cause"))
    if interrupted:
        if cause:  # such as a checkpoint that could not be saved. A caller may catch the interrupt without reading it.
            log(cause)
        raise KeyboardInterrupt(cause or "The run has stopped. The same call resumes it.")
    if launcher.returncode:
        raise UserError(cause or reports.explain_exit("launcher", launcher.pid, launcher.returncode))
