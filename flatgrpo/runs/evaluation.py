"""The records of a held-out evaluation, and the result that follows from them. docs/evaluation.md has the fields.

Each sampler, or each rank of eval.py, writes its samples' records to a parquet file (see flatgrpo/evaluator.py). One
process then works out the result from these parts, and joins them. A file's metadata says how it was made, so it can
be summarised and compared wherever it is copied to.
"""

import json
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from flatgrpo import rollouts
from flatgrpo.errors import UserError, brief
from flatgrpo.files import atomic, numbered, step_name
from flatgrpo.runs import migrate

FORMAT_VERSION = 1
BATCH_ROWS = 256
COLUMNS = dict.fromkeys(("prompt_id", "sample", "tokens"), pa.int64()) | dict.fromkeys(
    ("set", "prompt_key", "prompt", "answer", "completion", "messages", "finish_reason", "scoring_error", "logged"),
    pa.large_string(),
)

Record = dict[str, Any]  # one sample
Result = dict[str, Any]  # as in evals/


@dataclass
class Summariser:
    """Turns records into means over the prompts, with standard errors. A prompt's samples are one observation."""

    score_names: list[str]  # "reward", and then "reward_<name>" for each function
    sets: list[str]  # the names in eval.sets
    samples: int
    pass_at: list[int]
    counts_errors: bool = False
    headline: str = "reward"  # the field that measures the task
    accuracy_of: str = ""  # the score that says right or wrong, if it gives only 0 and 1. By default the first.
    sets_in_training: Sequence[str] = ()
    graded: Container[str] = ()  # see `result_of`

    def summarise(self, records: Iterable[Record]) -> Result:
        """With `eval.sets`, each set counts the same, whatever its size."""
        by_set: dict[str, dict[int, list[Record]]] = defaultdict(lambda: defaultdict(list))
        for record in records:
            by_set[record["set"]][record["prompt_id"]].append(record)
        sets = {name: self._summarise_set(list(by_set[name].values())) for name in self.sets or [""]}
        result = self._over_sets(sets) | {"sets": sets} if self.sets else sets[""]
        for name in self.sets_in_training:
            result["on_training_prompts"] = sets[name]["on_training_prompts"] = True
        return result | {"headline": self.headline}

    def _over_sets(self, sets: dict[str, Result]) -> Result:
        result: Result = {}
        for key in dict.fromkeys(key for own in sets.values() for key in own):
            name = key.removeprefix("stderr_")
            values = [own[key] for own in sets.values() if own.get(name) is not None]
            # A mean of only some sets would pass for that of all, and eval.keep_best would be blind to the others.
            needs_all = name in ("accuracy", "reward", self.headline) or name.startswith("pass@")
            if not values or None in values or (needs_all and len(values) < len(sets)):
                result[key] = None
            elif key != name:  # the variances of independent means add up
                result[key] = math.hypot(*values) / len(values)
            else:
                result[key] = sum(values) if key in ("prompts", "scored") else fmean(values)
        return result | {"samples": self.samples}

    def _summarise_set(self, prompts: list[list[Record]]) -> Result:
        def scores(name: str) -> list[list[float]]:
            """The valid scores of each prompt that has any."""
            found = ([sample[name] for sample in prompt if sample[name] is not None] for prompt in prompts)
            return list(filter(None, found))

        column = self.accuracy_of or self.score_names[1]
        verdicts = scores(column)
        is_graded = column in self.graded and self.headline != "accuracy"  # which is of a grader that we know
        if is_graded or set().union(*verdicts) - {0, 1}:
            verdicts = []  # it does not say right or wrong
        by_prompt = {"accuracy": list(map(fmean, verdicts))}
        by_prompt |= {name: list(map(fmean, scores(name))) for name in self.score_names}
        for k in sorted(self.pass_at or {1, self.samples}):
            by_prompt[f"pass@{k}"] = [pass_at(k, len(x), x.count(1)) for x in verdicts if len(x) >= k]

        result: Result = {}
        for name, values in by_prompt.items():
            result[name] = fmean(values) if values else None
            result[f"stderr_{name}"] = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        by_episode = defaultdict(list)  # these are plain means, with no standard error
        for prompt in prompts:
            for sample in prompt:
                if self.counts_errors:
                    by_episode["reward_error_frac"].append(sample["scoring_error"] is not None)
                for name, value in json.loads(sample["logged"] or "{}").items():
                    if rollouts.is_metric(name):
                        by_episode[name].append(value)
        result |= {name: fmean(by_episode[name]) for name in sorted(by_episode)}
        return result | {"prompts": len(prompts), "scored": len(by_prompt["reward"]), "samples": self.samples}


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one (arXiv:2107.03374)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def result_of(parts: list[Path], graded: Container[str] = ()) -> Result:
    """`graded` names the scores that are known to give more than 0 and 1, though they may give only those here."""
    about = read_about(parts[0])
    columns = ["set", "prompt_id", "scoring_error", "logged", *about["scores"]]
    records = (record for part in parts for record in read_records(part, columns))
    return about["result"] | Summariser(**about["summariser"], graded=graded).summarise(records)


def headline(results: Sequence[Result]) -> str:
    """The one field by which a run's results are shown and compared."""
    return (results[-1].get("headline") if results else None) or migrate.guess_headline(results)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def numbers(result: Result, prefix: str = "") -> dict[str, float]:
    """The numbers in a result or in a step's metrics, by the names of their curves: `accuracy`, `<set>/accuracy`."""
    found = {prefix + name: x for name, x in result.items() if is_number(x) and name != "step"}
    for name, own in result.get("sets", {}).items():
        found |= numbers(own, f"{prefix}{name}/")
    return found


def write_records(path: Path, about: dict[str, Any], records: Iterator[Record]) -> None:
    """Write them batch by batch, so that few texts are in memory. Keys that are no columns are left out."""
    metadata = {key: json.dumps(value) for key, value in ({"format_version": FORMAT_VERSION} | about).items()}
    schema = pa.schema(COLUMNS | dict.fromkeys(about["scores"], pa.float64()), metadata)
    # Given a path, pyarrow would take a name such as run-07:15 for a URL.
    with path.open("wb") as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
        while batch := list(islice(records, BATCH_ROWS)):
            writer.write_table(pa.Table.from_pylist(batch, schema))


def join_parts(parts: list[Path], target: Path, result: Result) -> None:
    """Write one file with the records of all parts, and with their result in its metadata."""
    with atomic(target) as temporary:
        records = (record for part in parts for record in read_records(part))
        write_records(temporary, read_about(parts[0]) | {"result": result}, records)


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
    if "scores" not in about or COLUMNS.keys() - schema.names:
        raise UserError(f"{file} is not from an evaluation. Name a run, or records from eval.py.")
    if about.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{file} is in format {about.get('format_version')}, and this flatgrpo reads 1. Upgrade it.")
    return about


def read_records(file: Path, columns: list[str] | None = None) -> Iterator[Record]:
    """The rows of any parquet file, with those of the `columns` that it has. Only one batch is in memory."""
    with _opened(file) as opened:
        for batch in opened.iter_batches(BATCH_ROWS, columns=columns, use_threads=False):
            yield from batch.to_pylist()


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
        found = named.resolve().parents[1] / "evaluated" / named.stem / "samples.parquet"
    if not found.is_file():
        raise UserError(
            f"{named} has no records of each prompt. "
            "Make some with eval.py CONFIG --step N --records FILE.parquet, and give that file to report.py --compare."
        )
    return found
