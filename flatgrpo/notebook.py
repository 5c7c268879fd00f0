"""Run run.py as a child of a notebook's kernel: hand it the settings, show what it prints, and read the result."""

import functools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flatgrpo import fingerprint, launch as processes, pickling as handed
from flatgrpo.config import Config, all_keys, load_config
from flatgrpo.errors import UserError, brief, log
from flatgrpo.guard import guarding
from flatgrpo.notebook_settings import Settings, rows_from
from flatgrpo.runs import history, model_card as card, resume, storage, trackers, versions

ROWS = {"data.path": "dataset", "eval.path": "eval_dataset", "data.mix.path": "mix", "eval.sets.path": "set"}
FUNCTIONS = (
    *("rewards.name", "chat.tools", "chat.environment", "environment.name", "data.curriculum"),
    *(f"loss.{term}.{field}" for term in ("primary", "overlays") for field in ("function", "mask", "weight")),
)


@dataclass(repr=False)
class Result:
    metrics: list[dict[str, Any]]  # one for each step, as in metrics.jsonl
    evals: list[dict[str, Any]]  # one for each held-out evaluation, as in evals/
    model: Path  # final/
    output_dir: Path

    def __repr__(self) -> str:
        return f"Result({len(self.metrics)} metrics, {len(self.evals)} evals, model={str(self.model)!r})"


def launch(script: Path, settings: Settings) -> Result:
    folder = Path(tempfile.mkdtemp(prefix="flatgrpo-notebook-"))  # which only this user can open
    with guarding(handed.VARIABLE, folder):
        words, rows = hand_over(settings, folder)
        try:
            config = load_config(words)
        except UserError as error:  # the file means nothing to the user
            raise UserError(str(error).removeprefix(f"{words[0]}: ")) from None
        if _is_finished(config, folder, rows):
            print(f"{config.output_dir} is finished. Raise steps to go on.")
        else:
            _watch([sys.executable, str(script), *words], folder)
    out = config.output_dir.absolute()
    metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return Result(metrics, [*map(resume.read_json, storage.numbered(out / "evals").values())], out / "final", out)


def hand_over(settings: Settings, folder: Path) -> tuple[list[str], set[str]]:
    """Write the settings, functions and rows into `folder`. Returns the command line, and the paths that are rows."""
    functions: dict[str, Any] = {}
    rows: dict[str, Any] = {}

    def named(value: Any, name: str, among: dict[str, Any]) -> str:
        while name in functions or name in rows:
            name += f"_{len(among) + 1}"
        among[name] = value
        return handed.PREFIX + name

    def plain(value: Any, key: str) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if key in (*FUNCTIONS, *ROWS) and callable(value):
            return named(value, _name(value), functions)
        if key in ROWS and not isinstance(value, str):
            column = settings.get("data", {}).get("prompt_column", "prompt")
            return named(rows_from(value, key, column), ROWS[key], rows)
        if isinstance(value, Mapping):
            if odd := [name for name in value if not isinstance(name, str)]:  # a lookup of it would quietly miss
                raise UserError(f"{key} has the key {odd[0]!r:.80}. The keys of a setting must be text.")
            return {name: plain(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, key) for item in value]
        if hasattr(value, "tolist") and not callable(value):  # from numpy
            return value.tolist()
        if value is None or isinstance(value, str | int | float):
            return value
        if key not in all_keys() and "kwargs." not in key:
            return ""  # the key is the mistake, and `load_config` names it
        raise UserError(f"{key} is {value!r:.80}, which cannot be a setting. Use text, numbers, lists and dicts.")

    table, modules = plain(settings, ""), {}
    try:
        for name, value in (functions | rows).items():
            text, modules[name] = fingerprint.record(value)
            (folder / f"{name}{handed.RECORD}").write_text(text, encoding="utf-8")
        handed.write(folder, [functions, *({name: value} for name, value in rows.items())], modules)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"Cannot send the notebook's functions and rows to another process ({brief(error)})."
        ) from error
    # TOML cannot say None, and a flag can. Nothing else goes there: any user of the machine can read flags.
    flags = [f"--{key}=null" for key in _nones(table)]
    lines = [f"{_toml(key)} = {_toml(value)}\n" for key, value in table.items()]
    (folder / "run.toml").write_text("".join(lines), encoding="utf-8")
    return [str(folder / "run.toml"), *flags], {handed.PREFIX + name for name in rows}


def _name(function: Any) -> str:
    """It names a metric and a file. Of "<lambda>", "lambda" is left."""
    while isinstance(function, functools.partial):
        function = function.func
    return re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))


def _nones(value: Any, parts: tuple[str, ...] = ()) -> list[str]:
    """The keys of the keyword arguments that are None."""
    if value is not None:
        inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        return [key for name, item in inner for key in _nones(item, (*parts, str(name)))]
    if "kwargs." in (key := ".".join(parts)) and not re.search(r"[.=[]", "".join(parts)):
        return [key]
    if re.fullmatch(r"(data\.mix|eval\.sets)\.\d+\.\w+", key):  # as in a dumped Config, where it means left out
        return []
    raise UserError(f"{key} is None. Give it a value, or leave it out.")


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items() if item is not None) + "}"
    if isinstance(value, list):  # a None keeps its place, for its flag to fill
        return f"[{', '.join(_toml(False if item is None else item) for item in value)}]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


def _is_finished(config: Config, folder: Path, rows: set[str]) -> bool:
    """Whether nothing at all differs from a finished run. Any other case is for the launcher, which takes seconds."""
    out, final = config.output_dir, versions.read(config.output_dir / "final")
    return bool(
        final
        and final.number == config.steps
        and (not config.eval.on or final.number in storage.numbered(out / "evals"))
        and ({source.path for source in config.data.mix} or {config.data.path}) <= rows  # others would have to be read
        and (out / "config.json").exists()
        and not resume.changes(resume.read_json(out / "config.json"), config)
        and not history.edited(config, folder)
        and not trackers.are_behind(config)
        and card.is_complete(out / "final")
    )


def _watch(command: list[str], folder: Path) -> None:
    """Show the launcher's output until it ends. An interrupt is passed on to it, and raised once it has ended."""
    output, reports, interrupted = folder / "output", folder / "reports", False
    reports.touch()
    environment = os.environ | {handed.VARIABLE: str(folder), processes.MARK: f"{os.getpid()}:{reports}"}
    with open(output, "ab") as sink, open(output, errors="replace", newline="") as printed:
        # In a session of its own, or Jupyter's interrupt would reach it twice.
        launcher = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, start_new_session=True
        )
        while True:
            try:
                ended = launcher.poll() is not None
                if text := printed.read():
                    print(text, end="", flush=True)
                if ended:
                    break
                time.sleep(0.1)
            except KeyboardInterrupt:
                interrupted = True
                launcher.send_signal(signal.SIGINT)
    cause = next(filter(None, (json.loads(line)["cause"] for line in reports.read_text().splitlines())), None)
    if interrupted:
        if cause:  # such as a checkpoint that could not be saved. A caller may catch the interrupt unread.
            log(cause)
        raise KeyboardInterrupt(cause or "The run has stopped. The same call resumes it.")
    if status := launcher.returncode:
        number = -status if status < 0 else status - 128
        signalled = signal.strsignal(number) if 0 < number < signal.NSIG else None
        raise UserError(cause or f"The run ended before it was done ({signalled or status}).")
