"""Held-out evaluation: accuracy, reward and pass@k, and a record of every sample. docs/evaluation.md has the fields.

Each sampler, or each rank of eval.py, plays a part of the prompts and writes its samples' records to a parquet file.
One process then works out the result from the parts, and joins them. A file's metadata says how it was made, so it
can be summarised and compared wherever it is copied to.
"""

import hashlib
import json
import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from flatgrpo import rollouts
from flatgrpo.config import Config
from flatgrpo.errors import UserError, brief
from flatgrpo.files import atomic, numbered, step_name
from flatgrpo.runs import history
from flatgrpo.runs.run_dir import Job, Version

if TYPE_CHECKING:  # report.py reads records, and must not import torch
    from flatgrpo.engine import Engine
    from flatgrpo.episode import Episode
    from flatgrpo.prompts.source import Prompt, Source
    from flatgrpo.task import Task

FORMAT_VERSION = 1
BATCH_ROWS = 256
COLUMNS = {"set": pa.string(), "prompt_id": pa.int64(), "prompt_key": pa.string(), "sample": pa.int64()}
COLUMNS |= dict.fromkeys(("prompt", "answer", "completion", "messages", "finish_reason"), pa.large_string())
COLUMNS |= {"tokens": pa.int64(), "scoring_error": pa.large_string(), "logged": pa.large_string()}
SET_SETTINGS = {"prompt_column", "answer_column", "prompt_template", "system_prompt"}  # what a set may have of its own
# A comparison of two results names those of these that differ. It checks the rewards and the prompts by themselves.
NOTED_SETTINGS = ("model.dtype", "model.quantize", "model.processor_kwargs", "data.chat")

Record = dict[str, Any]  # one sample
Result = dict[str, Any]  # as in evals/


class Evaluator:
    """Plays the held-out prompts. Make it right after the task, since it notes the user's files as they are then."""

    def __init__(self, task: "Task", config: Config) -> None:
        self.task, self.config = task, config
        self.score_names = ["reward", *(f"reward_{reward.name}" for reward in task.rewards)]
        self.code = history.scoring_digests(config)
        # The hash covers all but the weights that a result depends on, in whatever order the sets come and wherever
        # they lie. Results with equal hashes can be compared. Stored runs hold such hashes, so keep the formula.
        asked = {x.name: [x.digest, x.settings.model_dump(include=SET_SETTINGS)] for x in task.held_out}
        settings = history.flattened(config.model_dump(mode="json", exclude_defaults=True))
        scoring = {key: value for key, value in settings.items() if history.changes_scoring(key)}
        self.hash = hashlib.sha256(json.dumps([asked, scoring, self.code], sort_keys=True).encode()).hexdigest()[:16]

    def write_part(self, job: Job, engine: "Engine", run_episode: Callable[..., Any]) -> None:
        """Do a sampler's job. The part gets into the run folder only once it is whole."""
        with tempfile.TemporaryDirectory() as folder:
            local = Path(folder, job.path.name)
            self.play(local, engine, run_episode, job.version, job.worker, self.config.infer.workers)
            with atomic(job.path) as temporary:
                shutil.copyfile(local, temporary)

    def play(
        self,
        target: Path,
        engine: "Engine",
        run_episode: Callable[..., Any],
        version: Version | None = None,
        part: int = 0,
        parts: int = 1,
    ) -> None:
        """Write the records of one of `parts` parts to `target`, batch by batch, so that few texts are in memory."""
        schema = pa.schema(COLUMNS | dict.fromkeys(self.score_names, pa.float64()))
        with pq.ParquetWriter(target, _with_about(schema, self._about(version)), compression="zstd") as writer:
            for source in self.task.held_out:  # a set shares no batch with another, so it scores as it does alone
                for prompts in _batches(source, part, parts, self.task.eval_batch_size):
                    groups = self.task.evaluate(engine, prompts, run_episode)
                    records = [self._record(episode, i) for group in groups for i, episode in enumerate(group)]
                    writer.write_table(pa.Table.from_pylist(records, schema), BATCH_ROWS)

    def _record(self, episode: "Episode", sample: int) -> Record:
        from flatgrpo.prompts.tables import as_text

        prompt, scores = episode.prompt, episode.scores
        # The key is equal for the same question and answer, in whatever row, set or chat template.
        said = [prompt.content] if isinstance(prompt.content, str) else [x.get("content") for x in prompt.content]
        images = [hashlib.sha256(file).hexdigest() for file in prompt.images]
        # An environment makes its task from the whole row.
        judged_by = prompt.columns if self.config.environment.name else as_text(prompt.columns.get("answer"))
        key = hashlib.sha256(as_text([said, prompt.tools, images, judged_by]).encode()).hexdigest()[:24]
        logged = {name: value for name, value in scores.items() if rollouts.is_metric(name) or name.startswith("text/")}
        return scores | {  # the schema picks the scores that are columns
            "set": prompt.source,
            "prompt_id": prompt.id,
            "prompt_key": key,
            "sample": sample,
            "prompt": as_text(prompt.text),
            "answer": prompt.answer,
            "completion": as_text(episode.completion),
            "messages": as_text(episode.messages) if self.task.multi_turn else None,
            "finish_reason": episode.finish_reason,
            "tokens": len(episode.completion_ids),
            "logged": as_text(logged) if logged else None,
        }

    def _about(self, version: Version | None) -> dict[str, Any]:
        """The metadata of a part. Its `result` has no figures yet."""
        from flatgrpo.prompts.tables import as_text

        config, rewards = self.config, self.task.rewards
        scores: dict[str, Any] = {f"reward_{reward.name}": as_text(reward.kwargs) for reward in rewards}
        scores["reward"] = sorted([x.name, x.weight, as_text(x.kwargs)] for x in rewards if x.weight)
        settings = history.flattened(config.model_dump(mode="json", exclude={"rewards"}))
        summariser = Summariser(
            self.score_names,
            sets=[source.name for source in config.eval.sets],
            samples=config.eval.samples,
            pass_at=config.eval.pass_at,
            counts_errors=config.infer.on_reward_error == "invalid",
        )
        named = name_weights(config.model.name, version)
        return {
            "format_version": FORMAT_VERSION,
            "weights_id": named["weights_id"],
            "eval_hash": self.hash,
            "result": named | {"eval_hash": self.hash},
            "scores": scores,
            "settings": {
                k: v for k, v in settings.items() if history.changes_scoring(k) or k.startswith(NOTED_SETTINGS)
            },
            "code": sorted(self.code.values()),
            "summariser": asdict(summariser),
        }


def _batches(source: "Source", part: int, parts: int, size: int) -> Iterator[list["Prompt"]]:
    """One part's prompts, at most `size` at a time."""
    if source.has_images():  # they are read only when their turn comes
        rows = range(part, len(source), parts)
        return filter(None, (source.take(rows[first : first + size]) for first in range(0, len(rows), size)))
    longest_first = sorted(source.take(range(len(source))), key=lambda prompt: -len(prompt.ids))
    prompts = longest_first[part::parts]  # about equal work for every part
    return (prompts[first : first + size] for first in range(0, len(prompts), size))


def name_weights(model: str, version: Version | None) -> Result:
    """Whose result it is: `version` of a run that began with `model`, or else that model itself."""
    from flatgrpo.model.loading import revision

    named: Result = {"model": model, "model_revision": None, "step": None, "weights_id": None}
    with suppress(OSError, ValueError, UserError):  # a run goes on after its base has been deleted
        named["model_revision"] = revision(model)
    with suppress(OSError, ValueError, TypeError):  # a version.json may be another program's
        version = version or Version.read(Path(model))
    if version:
        named |= {"step": version.number, "weights_id": version.id}
    return named


@dataclass
class Summariser:
    """Turns records into means over the prompts, with standard errors. A prompt's samples are one observation."""

    score_names: list[str]  # "reward", and then "reward_<name>" for each function
    sets: list[str]  # the names in eval.sets
    samples: int
    pass_at: list[int]
    counts_errors: bool = False

    def summarise(self, records: Iterable[Record]) -> Result:
        """With `eval.sets`, each set counts the same, whatever its size."""
        by_set: dict[str, dict[int, list[Record]]] = defaultdict(lambda: defaultdict(list))
        for record in records:
            by_set[record["set"]][record["prompt_id"]].append(record)
        if not self.sets:
            return self._summarise_set(list(by_set[""].values()))

        sets = {name: self._summarise_set(list(by_set[name].values())) for name in self.sets}
        result: Result = {}
        for key in dict.fromkeys(key for own in sets.values() for key in own):
            name = key.removeprefix("stderr_")
            values = [own[key] for own in sets.values() if own.get(name) is not None]
            # A mean of only some sets would pass for that of all, and eval.keep_best would be blind to the others.
            needs_all = name in ("accuracy", "reward") or name.startswith("pass@")
            if not values or None in values or (needs_all and len(values) < len(sets)):
                result[key] = None
            elif key != name:  # the variances of independent means add up
                result[key] = math.hypot(*values) / len(values)
            else:
                result[key] = sum(values) if key in ("prompts", "scored") else fmean(values)
        return result | {"samples": self.samples, "sets": sets}

    def _summarise_set(self, prompts: list[list[Record]]) -> Result:
        def scores(name: str) -> list[list[float]]:
            """The valid scores of each prompt that has any."""
            found = ([sample[name] for sample in prompt if sample[name] is not None] for prompt in prompts)
            return [values for values in found if values]

        verdicts = scores(self.score_names[1])
        if not all(value in (0, 1) for values in verdicts for value in values):
            verdicts = []  # the first reward function does not say right or wrong
        by_prompt = {"accuracy": list(map(fmean, verdicts))}
        by_prompt |= {name: list(map(fmean, scores(name))) for name in self.score_names}
        for k in sorted(self.pass_at or {1, self.samples}):
            by_prompt[f"pass@{k}"] = [pass_at(k, len(x), x.count(1)) for x in verdicts if len(x) >= k]

        result: Result = {}
        for name, values in by_prompt.items():
            result[name] = fmean(values) if values else None
            result[f"stderr_{name}"] = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        samples = [sample for prompt in prompts for sample in prompt]
        if self.counts_errors:
            result["reward_error_frac"] = fmean(x["scoring_error"] is not None for x in samples) if samples else None
        logged = [json.loads(sample["logged"] or "{}") for sample in samples]
        for name in sorted(filter(rollouts.is_metric, set().union(*logged))):
            result[name] = fmean(figures[name] for figures in logged if name in figures)
        return result | {"prompts": len(prompts), "scored": len(by_prompt["reward"]), "samples": self.samples}


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one (arXiv:2107.03374)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def result_of(parts: list[Path]) -> Result:
    about = read_about(parts[0])
    summariser = Summariser(**about["summariser"])
    columns = ["set", "prompt_id", "scoring_error", "logged", *summariser.score_names]
    return about["result"] | summariser.summarise(record for part in parts for record in read_records(part, columns))


def join_parts(parts: list[Path], target: Path, result: Result) -> None:
    """Write one file with the records of all parts, and with their result in its metadata."""
    with _opened(parts[0]) as first:
        schema = _with_about(first.schema_arrow, {"result": result})
    with (
        atomic(target) as temporary,
        temporary.open("wb") as file,  # pyarrow would take a name such as run-07:15 for a URL
        pq.ParquetWriter(file, schema, compression="zstd") as writer,
    ):
        for path in parts:
            with pq.ParquetFile(path.absolute(), pre_buffer=False) as part:
                for group in range(part.num_row_groups):
                    writer.write_table(part.read_row_group(group, use_threads=False))


def _with_about(schema: pa.Schema, about: dict[str, Any]) -> pa.Schema:
    return schema.with_metadata((schema.metadata or {}) | {key.encode(): json.dumps(x) for key, x in about.items()})


def records_path(run: Path, step: int) -> Path:
    return run / "evaluated" / step_name(step) / "samples.parquet"


def recorded_steps(run: Path) -> list[int]:
    """Those that have both a result and records."""
    return [step for step in numbered(run / "evals") if records_path(run, step).is_file()]


def find_records(named: Path) -> Path:
    """The records of a result in evals/, of a run's last evaluation, or the file itself."""
    if not named.exists():
        raise UserError(f"There is no {named}. Name a run, one of its evals/step_N.json, or records from eval.py.")
    found = named
    if named.is_dir():
        found = records_path(named, max(recorded_steps(named), default=-1))
    elif named.suffix == ".json":
        found = named.resolve().parent.parent / "evaluated" / named.stem / "samples.parquet"
    if not found.is_file():
        raise UserError(
            f"{named} has no records of each prompt. "
            "Make some with eval.py CONFIG --step N --records FILE.parquet, and give that file to report.py --compare."
        )
    return found


@contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file.absolute(), pre_buffer=False) as opened:
            yield opened
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UserError(f"Cannot read {file} ({brief(error)}). Name the records of an evaluation.") from None


def read_about(file: Path) -> dict[str, Any]:
    """The file's metadata: its `result`, what its `scores` mean, and the `settings` and `code` behind them."""
    with _opened(file) as opened:
        schema = opened.schema_arrow
        about = {key.decode(): json.loads(value) for key, value in (schema.metadata or {}).items()}
    if not ({"result", "scores", "settings"} <= about.keys() and COLUMNS.keys() <= set(schema.names)):
        raise UserError(f"{file} is not from an evaluation. Name a run, or records from eval.py.")
    found = about.get("format_version")
    if found != FORMAT_VERSION:
        raise UserError(f"{file} is in format {found}, and this flatgrpo reads {FORMAT_VERSION}. Upgrade it.")
    return about


def read_records(file: Path, columns: list[str]) -> Iterator[Record]:
    with _opened(file) as opened:
        for batch in opened.iter_batches(BATCH_ROWS, columns=columns, use_threads=False):
            yield from batch.to_pylist()
