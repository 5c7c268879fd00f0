"""An evaluation's records: a parquet file with a row for each sample. docs/evaluation.md describes the columns.

Its metadata has the result and says how that was come by, so the file can be compared wherever it is copied to.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from flatgrpo.errors import UserError, brief
from flatgrpo.files import atomic, step_name
from flatgrpo.runs import storage

FOLDER, FORMAT_VERSION, BATCH_ROWS = "evaluated", 1, 256
TYPES = {"set": pa.string(), "prompt_id": pa.int64(), "prompt_key": pa.string(), "sample": pa.int64()}
TYPES |= dict.fromkeys(("prompt", "answer", "completion", "messages", "finish_reason"), pa.large_string())
TYPES |= {"tokens": pa.int64(), "scoring_error": pa.large_string(), "logged": pa.large_string()}
Record = dict[str, Any]


def path(output_dir: Path, step: int) -> Path:
    return output_dir / FOLDER / step_name(step) / "samples.parquet"


def steps(output_dir: Path) -> list[int]:
    """Those that have both a result and records."""
    return [step for step in storage.numbered(output_dir / "evals") if path(output_dir, step).is_file()]


@contextmanager
def writer(file: IO[bytes], scores: list[str]) -> Iterator[Callable[[list[Record]], None]]:
    """A function that adds records to `file`, so that no more than a batch's texts are in memory."""
    schema = pa.schema(TYPES | dict.fromkeys(scores, pa.float64()))
    with pq.ParquetWriter(file, schema, compression="zstd") as out:
        yield lambda records: out.write_table(pa.Table.from_pylist(records, schema), BATCH_ROWS)


def join(parts: Sequence[IO[bytes]], target: Path, about: dict[str, Any]) -> None:
    """One file of those that `writer` wrote."""
    stored = {key: json.dumps(value) for key, value in ({"format_version": FORMAT_VERSION} | about).items()}
    with atomic(target) as temporary, temporary.open("wb") as file:
        files = [pq.ParquetFile(part, pre_buffer=False) for part in parts]
        with pq.ParquetWriter(file, files[0].schema_arrow.with_metadata(stored), compression="zstd") as out:
            for part in files:
                for group in range(part.num_row_groups):
                    out.write_table(part.read_row_group(group, use_threads=False))


def find(named: Path) -> Path:
    """The records of a result in evals/, of a run's last evaluation, or the file itself."""
    if not named.exists():
        raise UserError(f"There is no {named}. Name a run, one of its evals/step_N.json, or records from eval.py.")
    run, found = named, named
    if named.is_dir():
        found = path(run, max(steps(run), default=-1))
    elif named.suffix == ".json":
        run = named.resolve().parent.parent
        found = run / FOLDER / named.stem / "samples.parquet"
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


def about(file: Path) -> dict[str, Any]:
    """What `join` was told."""
    with _opened(file) as opened:
        found = {key.decode(): json.loads(value) for key, value in (opened.schema_arrow.metadata or {}).items()}
        if not ({"result", "scores", "settings"} <= found.keys() and TYPES.keys() <= {*opened.schema_arrow.names}):
            raise UserError(f"{file} is not from an evaluation. Name a run, or records from eval.py.")
    if (version := found.get("format_version")) != FORMAT_VERSION:
        raise UserError(f"{file} is in format {version}, and this flatgrpo reads {FORMAT_VERSION}. Upgrade it.")
    return found


def stream(file: Path, columns: list[str]) -> Iterator[Record]:
    with _opened(file) as opened:
        for batch in opened.iter_batches(BATCH_ROWS, columns=columns, use_threads=False):
            yield from batch.to_pylist()
