"""What a run shows to others: the model card, and its curves on wandb and Trackio. Both hide secrets in the settings.

Each tracker gets a process of its own, which reads what `Logger` has written to the run folder. So nothing that a
tracker does can reach training: not an error, a hang, or what it makes of signals.
"""

import hashlib
import importlib
import json
import os
import pickle
import re
import select
import signal
import subprocess
import sys
import traceback
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from flatgrpo import PACKAGE, reaper
from flatgrpo.config import Config, LogConfig
from flatgrpo.errors import UserError, brief, log
from flatgrpo.files import read_json, retried, write_json, write_text
from flatgrpo.redact import redact, remember
from flatgrpo.runs import history, migrate, retention
from flatgrpo.runs.evaluation import Result, headline, numbers
from flatgrpo.runs.run_dir import Progress, RunDir, Version

NOT_EVALUATED = "These weights have not been evaluated yet."

CLOSE_SECONDS = 60  # for a tracker to take what is left, once the run has ended
TRACKER_MARK = "FLATGRPO_TRACKER"  # in the environment of a tracker's process, and so of what that starts
# The folder of the package leaves the path again at once, or a user's files there would hide the tracker's libraries.
START_FEED = """
import pickle, sys
sys.path.insert(0, sys.argv.pop())
import flatgrpo
del sys.path[0]
pickle.load(sys.stdin.buffer).main()
"""


# The model card


def write_cards(run: RunDir) -> None:
    """Write README.md in final/ and best/. A failure is only a warning: no run fails for want of a card."""
    try:
        _write_card(run, run.path / "final")
        _write_card(run, run.path / "best")
    except (UserError, OSError) as error:
        log(f"warning: the model card is not written. {error}")


def has_complete_card(run: RunDir) -> bool:
    path = run.path / "final" / retention.CARD
    return path.exists() and NOT_EVALUATED.encode() not in path.read_bytes()


@retried
def _write_card(run: RunDir, folder: Path) -> None:
    record, version = history.read_record(run.path), Version.read(folder)
    if not record or not version:
        return
    config = record.config  # as the user gave it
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
        result = run.result(version)
        title = "Result on training prompts" if result.get("on_training_prompts") else "Held-out result"
        text += f"\n## {title}\n\n{_results_table(run.result(Version()), result)}\n"
    text += "\n## Settings\n\nThose that differ from the defaults. Text in `kwargs` is hidden.\n\n"
    settings = config.model_dump(mode="json", exclude_defaults=True, exclude={"output_dir", "log"})
    for key, value in history.flattened(redact(settings, public=True)).items():
        text += f"    {key} = {value}\n"  # indented, which makes it a code block
    if changed := _changed_along_the_run(run.path):
        text += f"\nChanged during the run, and so between its results: {', '.join(map(_code, changed))}.\n"
    path = folder / retention.CARD
    if path.exists() and not (retention.is_ours(path) or migrate.is_old_card(path)):
        path = folder / retention.SECOND_CARD  # the user has edited the card, and theirs stays
    if path.exists() and not retention.is_ours(path):
        retention.discard([path], run.path)  # which keeps a copy
    write_text(path, retention.signed(text))


def _results_table(before: Result, after: Result) -> str:
    if not after:
        return NOT_EVALUATED
    note = ""
    if before and before.get("eval_hash") != after.get("eval_hash"):
        before, note = {}, " The start was evaluated on other prompts or in another way, and is left out."
    table = f"| | before | after {after['step']} steps |\n|---|---|---|\n"
    old, new, first = numbers(before), numbers(after), headline([result for result in (before, after) if result])
    for name in sorted(new, key=lambda name: name != first):
        if "stderr_" not in name:
            table += f"| {_code(name)} | {_cell(old, name)} | {_cell(new, name)} |\n"
    method = "Scores are means over the prompts, with their standard errors."
    return f"{table}\nThe headline figure is {_code(first)}. {method}{note}"


def _cell(values: dict[str, float], name: str) -> str:
    set_name, slash, score = name.rpartition("/")
    value, error = values.get(name, ""), values.get(f"{set_name}{slash}stderr_{score}")
    text = f"{value:.3f}" if isinstance(value, float) else str(value)
    return text if error is None else f"{text} ± {error:.3f}"


def _changed_along_the_run(out: Path) -> list[str]:
    """The settings, files and data that changed after the first step."""
    names = set()
    for note in history.notes(out):
        if note["step"]:
            names |= {key for key in note.get("settings", ()) if not key.startswith(history.INCIDENTAL)}
            names |= {Path(file).name if file.startswith("user/") else "flatgrpo" for file in note.get("files", ())}
            names |= {words for key, words in history.ROWS.items() if key in note}
    return sorted(names)


def _code(text: str) -> str:
    """As inline code, from which nothing in the text can break out, also in a table."""
    return "`" + re.sub(r"[`|]|[^\S ]|[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", text) + "`"


# wandb and Trackio


def check_trackers(settings: LogConfig) -> None:
    for name in [*settings.trackers, *settings.kwargs]:
        if name not in ("wandb", "trackio"):
            raise UserError(
                f'log.trackers or log.kwargs names "{name}". Use "wandb" or "trackio". TensorBoard is always written.'
            )
        # An import would also find a folder of that name.
        if name in settings.trackers and not any(metadata.distributions(name=name)):
            raise UserError(f"log.trackers needs {name}. Install the extra: pip install 'flatgrpo[{name}]'")


class TrackerFeed:
    """Sends metrics.jsonl and evals/ to one tracker. trackers/<name>.json has its run and how far that has got."""

    def __init__(self, name: str, config: Config) -> None:
        self.name, self.config, self.out = name, config, config.output_dir.resolve()
        self.path = self.out / "trackers" / f"{name}.json"
        self.sent: dict[str, Any] = {"id": uuid.uuid4().hex, "project": config.log.project, "steps": 0, "evals": {}}
        with suppress(UserError):
            stored = read_json(self.path)
            if stored["project"] == config.log.project:  # in another project it is a new tracked run
                self.sent = stored
        self.bytes_read = 0  # of metrics.jsonl
        self.evals_read: set[Path] = set()

    def unsent(self) -> Iterator[tuple[int, dict[str, float]]]:
        """The step and the values of each record that the tracker lacks. Each then counts as sent."""
        with suppress(OSError), open(self.out / "metrics.jsonl", "rb") as file:  # after an error, next time
            file.seek(self.bytes_read)
            while (line := file.readline()).endswith(b"\n"):
                self.bytes_read, record = file.tell(), json.loads(line)
                if record["step"] >= self.sent["steps"]:
                    self.sent["steps"] = record["step"] + 1
                    yield record["step"], numbers(record)
        for path in sorted(set(self.out.glob("evals/step_*.json")) - self.evals_read):
            with suppress(OSError):
                content = path.read_bytes()
                self.evals_read.add(path)
                digest = hashlib.sha256(content).hexdigest()[:16]
                if self.sent["evals"].get(path.name) != digest:  # a resume may evaluate a step again
                    self.sent["evals"][path.name], result = digest, json.loads(content)
                    yield result["step"], numbers(result, "eval/")

    def warn(self, what: str) -> None:
        log(
            f"warning: {self.name} {what}. Training is not affected. The same command sends what is missing. "
            f"See {self.path.parent}."
        )

    def main(self) -> None:
        """The tracker's process. It sends until its standard input is closed."""
        remember(self.config.model_dump())
        self.terminal = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # what the tracker prints goes to its log
        try:
            self._send(self._connect())
        except BaseException as error:
            traceback.print_exc()
            with redirect_stdout(self.terminal):
                self.warn(f"has failed ({brief(error):.300})")
        os._exit(0)  # a tracker's handlers at exit may hang

    def _connect(self) -> Any:
        """The library's own object for the tracked run."""
        settings, init = self.config.log, importlib.import_module(self.name).init
        shown = redact(self.config.model_dump(mode="json", exclude={"log"}), public=True)
        kwargs = {"name": settings.run_name or self.out.name} | settings.kwargs.get(self.name, {})
        if self.name == "trackio":
            tracked = init(project=settings.project, **kwargs)
            tracked.id = self.sent["id"]  # its `resume` goes by the name, which a run in another folder may have too
            tracked.config.update(shown)
            return tracked
        os.environ.setdefault("WANDB_DIR", str(self.path.parent))
        tracked = init(project=settings.project, **{"id": self.sent["id"], "resume": "allow"} | kwargs)
        tracked.config.update(shown, allow_val_change=True)
        # wandb drops what is logged below its own step: a late evaluation, and the steps that a resume makes again.
        tracked.define_metric("*", step_metric="step")
        if tracked.url:
            with redirect_stdout(self.terminal):
                log(f"wandb: {tracked.url}")
        return tracked

    def _send(self, tracked: Any) -> None:
        is_last = False
        while not is_last:
            is_last = bool(select.select([sys.stdin], [], [], 1)[0])
            records = list(self.unsent())
            for step, values in records:
                if self.name == "wandb":
                    tracked.log(values | {"step": step})
                else:
                    tracked.log(values, step=step)
            if records:
                write_json(self.path, self.sent)
        tracked.finish()


class Trackers(ExitStack):
    """Keeps a process for each of `log.trackers`, until its `with` block ends. One that fails costs one warning.

    The run goes on from `progress`. For a finished run that is None, and the trackers get only what they lack.
    """

    def __init__(self, run: RunDir, progress: Progress | None) -> None:
        super().__init__()
        for name in set(run.config.log.trackers):
            feed = TrackerFeed(name, run.config)
            if progress:  # the steps after the checkpoint come again
                feed.sent["steps"] = min(feed.sent["steps"], progress.step)
            elif not any(TrackerFeed(name, run.config).unsent()):
                continue
            try:
                self._start(feed)
            except (UserError, OSError) as error:
                feed.warn(f"cannot start ({error})")

    def _start(self, feed: TrackerFeed) -> None:
        write_json(feed.path, feed.sent)
        mark = self.enter_context(reaper.guard(TRACKER_MARK))
        with feed.path.with_suffix(".log").open("wb") as messages:
            process: Any = subprocess.Popen(
                [sys.executable, "-P", "-c", START_FEED, PACKAGE.parent],
                env=os.environ | {TRACKER_MARK: str(mark)},
                bufsize=0,
                stdin=subprocess.PIPE,
                stderr=messages,
                start_new_session=True,
            )
        pickle.dump(feed, process.stdin)  # not as arguments, which a tracker would record: `log.kwargs` may hold a key
        self.callback(self._finish, feed, process)

    @staticmethod
    def _finish(feed: TrackerFeed, process: subprocess.Popen) -> None:
        """Have it send the rest. Ctrl-C cuts the wait short."""
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=CLOSE_SECONDS)  # which closes its standard input
        signal.signal(signal.SIGINT, previous)
        process.kill()
        if process.wait():
            feed.warn("did not answer, or was killed")
