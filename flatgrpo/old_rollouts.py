"""TRANSITION. The rollout format: where a step's parquet files lie, how they are written, and how a row is read and checked.

docs/formats.md describes the columns. Any program may write these files, so reading trusts nothing. pyarrow gets
absolute paths or open files, since it takes a name such as run-07:15 for a URL.
"""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray

from flatgrpo import compaction, nfs
from flatgrpo.errors import UserError, brief
from flatgrpo.files import atomic, step_name
from flatgrpo.runs import storage
from flatgrpo.runs.versions import Version

FORMAT_VERSION = 1
IMAGES_VERSION = 2  # of a file with images, so that a trainer which knows of none refuses it
PROCESS_VERSION = 3  # likewise of one with `scores_by_token`. It may have images too.
TRUNCATED_VERSION = 4  # likewise of one with `kept_counts`. It may have both of those too.
# These mark the records of an older format in which a user's column has a name that a later format took.
OWN_MARKS = {"scores_by_token": "scores_are_own", "kept_counts": "kept_counts_are_own"}
RECORD_BATCH_ROWS = 64
WRITTEN_TYPES = {
    "input_ids": pa.list_(pa.int32()),
    "logprobs": pa.list_(pa.float32()),
    "loss_mask": pa.list_(pa.bool_()),
    "prompt_len": pa.int32(),
    "temperature": pa.float64(),
    "group_id": pa.int64(),
    "policy_version": pa.int64(),
    "prompt_id": pa.int64(),
    "evictions": pa.list_(pa.struct([(name, pa.int32()) for name in ("at", "start", "count")])),
    "finish_reason": pa.string(),
    "prompt": pa.string(),
    "completion": pa.string(),
    "scoring_error": pa.string(),
}
# The columns that the trainer reads, and the kinds it takes them in.
READ_KINDS = {
    "input_ids": ["list of int"],
    "prompt_len": ["int"],
    "loss_mask": ["list of bool", "list of int"],
    "logprobs": ["list of float", "list of int"],
    "temperature": ["float", "int"],
    "group_id": ["int"],
    "episode_id": ["int"],
    "reward": ["float", "int", "bool"],
    "advantages": ["float", "int", "list of float", "list of int"],
    "policy_version": ["int"],
    "evictions": ["list of {at: int, count: int, start: int}", "list of null"],
    "finish_reason": ["string"],
}
IMAGE_TYPES = {"image_files": pa.list_(pa.large_binary()), "image_indices": pa.list_(pa.int32())}
IMAGE_KINDS = {"image_files": ["list of binary", "list of null"], "image_indices": ["list of int", "list of null"]}
PROCESS_TYPES = {"scores_by_token": pa.list_(pa.float64())}
PROCESS_KINDS = {"scores_by_token": ["list of float", "list of int"]}
TRUNCATED_TYPES = {"kept_counts": pa.list_(pa.int32())}
TRUNCATED_KINDS = {"kept_counts": ["list of int"]}
KINDS_BY_VERSION = {
    str(FORMAT_VERSION): READ_KINDS,
    str(IMAGES_VERSION): READ_KINDS | IMAGE_KINDS,
    str(PROCESS_VERSION): READ_KINDS | IMAGE_KINDS | PROCESS_KINDS,
    str(TRUNCATED_VERSION): READ_KINDS | IMAGE_KINDS | PROCESS_KINDS | TRUNCATED_KINDS,
}
EPISODE_FIGURES = ("turns", "tool_calls", "tool_errors", "tool_timeouts")


@dataclass(frozen=True)
class Limits:
    """What the trainer holds a step's rows to."""

    step: int
    max_staleness: int
    vocab_size: int
    context: int | None
    temperature: float  # for rows that name none
    window_size: int = 0  # the most completion tokens that a token may have seen; 0 is any number


@dataclass
class Row:
    input_ids: NDArray[np.int64]  # [length]
    scored: NDArray[np.int64]  # [n] the indices of the masked-in tokens
    logprobs: NDArray[np.float32] | None = None  # [n]; None, or NaN, where the sampler gave none
    advantages: NDArray[np.float32] | None = None  # [n]; None leaves it to the reward
    temperature: float = 1.0
    expires: NDArray[np.int64] | None = None  # [length] see compaction.py; None if nothing was evicted
    lag: int | None = None  # updates since it was sampled, if known
    weights: NDArray[np.float32] | None = None  # [terms, n] see terms.py; None is one term, weighted by the advantage
    shares: NDArray[np.float32] | None = None  # [terms, n] the factor that averages a term; 0 outside its mask
    where: str = ""  # its file and row
    images: tuple[bytes, ...] = ()  # the files of those that its placeholders stand for, in order
    kept: NDArray[np.int64] | None = None  # [n] how many tokens each was drawn from; None, or 0, is all

    @property
    def prompt(self) -> NDArray[np.int64]:
        """All that comes before the first scored token."""
        return self.input_ids[: self.scored[0]]


def is_figure(column: str) -> bool:
    """Whether its mean over episodes is a metric of the same name. scoring/figures.py names the user's."""
    return column in EPISODE_FIGURES or column.startswith(("extra/", "metric/"))


def turns(loss_mask: ArrayLike) -> list[slice]:
    """A row's turns, which are its runs of masked-in tokens."""
    edges = np.flatnonzero(np.diff(np.asarray(loss_mask, bool), prepend=False, append=False))
    return [slice(start, end) for start, end in edges.reshape(-1, 2).tolist()]


def step_folder(output_dir: Path, step: int) -> Path:
    return output_dir / "rollouts" / step_name(step)


def part_path(output_dir: Path, step: int, part: int, parts: int) -> Path:
    return step_folder(output_dir, step) / f"part-{part:03d}-of-{parts:03d}.parquet"


def complete_parts(folder: Path) -> list[Path] | None:
    """A step's files, once all the parts that their names announce are there."""
    names = storage.listing(folder)
    matches = [match for name in names if (match := re.fullmatch(r"part-(\d+)-of-(\d+)\.parquet", name))]
    parts = {int(match[1]): folder / match[0] for match in matches}
    totals = {int(match[2]) for match in matches}
    if not matches:
        return None
    if len(totals) > 1 or len(parts) < len(matches) or max(parts) >= max(totals):
        listed = ", ".join(sorted(match[0] for match in matches))
        raise UserError(f"{folder} holds parts that do not belong together: {listed}. Number n parts from 0 to n - 1.")
    return [parts[part] for part in sorted(parts)] if len(parts) == max(totals) else None


def write(path: Path, records: list[dict[str, Any]], metadata: dict[str, Any] | None = None) -> None:
    """Write one part atomically. Metadata values are stored as JSON."""
    has_images = any(isinstance(file, bytes) for record in records for file in _image_files(record))
    version, types = (IMAGES_VERSION, WRITTEN_TYPES | IMAGE_TYPES) if has_images else (FORMAT_VERSION, WRITTEN_TYPES)
    if any(scores_by_token(record) is not None for record in records):
        version, types = PROCESS_VERSION, types | PROCESS_TYPES
    if any(kept_counts(record) is not None for record in records):
        version, types = TRUNCATED_VERSION, types | TRUNCATED_TYPES
    records = _each_image_once(records) if has_images else records
    names = dict.fromkeys(name for record in records for name in record) or ["input_ids", "reward", "group_id"]
    columns = {name: _column(name, [record.get(name) for record in records], path, types) for name in names}
    stored = {key: json.dumps(value) for key, value in ({"format_version": version} | (metadata or {})).items()}
    with atomic(path) as temporary, temporary.open("wb") as file:
        pq.write_table(pa.table(columns, metadata=stored), file, row_group_size=RECORD_BATCH_ROWS * 4)


def kept_counts(record: dict[str, Any]) -> Any:
    """For each token, how many top-k and top-p left to draw it from. None if the row was drawn from all."""
    return _unless_own(record, "kept_counts")


def scores_by_token(record: dict[str, Any]) -> Any:
    """None if the row has no process rewards."""
    return _unless_own(record, "scores_by_token")


def _unless_own(record: dict[str, Any], name: str) -> Any:
    values = record.get(name)
    return values if isinstance(values, list | tuple | np.ndarray) and not record.get(OWN_MARKS[name]) else None


def _image_files(record: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(files) if isinstance(files := record.get("image_files"), list | tuple) else ()


def _each_image_once(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """An image stays in the first row that has it, and every row names its own by their order in the file."""
    numbers: dict[bytes, int] = {}
    stored = []
    for record in records:
        new = [file for file in dict.fromkeys(_image_files(record)) if file not in numbers]
        numbers.update({file: len(numbers) + place for place, file in enumerate(new)})
        stored.append(record | {"image_files": new, "image_indices": [numbers[x] for x in _image_files(record)]})
    return stored


def _column(name: str, values: list[Any], path: Path, types: dict[str, pa.DataType]) -> pa.Array:
    is_score = name.startswith("reward") and all(isinstance(value, Real | np.bool_ | None) for value in values)
    try:
        if is_score:
            return pa.array([None if value is None else float(value) for value in values], pa.float64())
        return pa.array(values, types.get(name))
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise UserError(f'{path}: cannot store the column "{name}" ({brief(error)}). Give it one type.') from None


@nfs.retried
def metadata(path: Path, key: str) -> Any:
    """One JSON value from the file's metadata, or None."""
    try:
        return json.loads((pq.read_metadata(path.absolute()).metadata or {}).get(key.encode(), "null"))
    except json.JSONDecodeError:
        raise UserError(f'{path}: the metadata "{key}" is not JSON. Write it with json.dumps.') from None
    except (pa.ArrowException, OSError) as error:
        raise _not_whole(path, error) from None


def is_live(part: Path, version: Version) -> bool:
    """Whether the file is there, and does not come from weights that a resume has abandoned."""
    try:
        return version.descends_from(metadata(part, "weights_id"))
    except UserError as error:
        if isinstance(error.__context__, FileNotFoundError):
            return False
        raise


@nfs.retried
def is_torn(part: Path) -> bool:
    """Whether the file is there, and cannot be read to its end."""
    try:
        with pq.ParquetFile(part.absolute()) as file:
            for _ in file.iter_batches(RECORD_BATCH_ROWS, use_threads=False):
                pass
    except (pa.ArrowException, OSError) as error:
        if nfs.is_stale(error):
            raise
        return not isinstance(error, FileNotFoundError | PermissionError)
    return False


def _not_whole(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is not a whole parquet file ({brief(error)}). Write it again, then rename it into place.")


def timings(files: list[Path]) -> dict[str, float]:
    """What the samplers noted in the files' metadata. Of times and passes it is the slowest one's."""
    noted = [metadata(path, "timings") or {} for path in files]
    values = {name: [other[name] for other in noted if name in other] for one in noted for name in one}
    combine: dict[str, Any] = {"prefill_tokens": sum, "slot_use": fmean}
    return {name: combine.get(name, max)(found) for name, found in values.items()}


def stream(path: Path, all_columns: bool = False) -> Iterator[dict[str, Any]]:
    """The file's records, one record batch in memory at a time. Lists are numpy arrays, and nulls are left out.

    `image_files` is a tuple of all the row's images. The file's images stay in memory while it is read.
    """
    return nfs.resumed(lambda: _records(path, all_columns))


def _records(path: Path, all_columns: bool) -> Iterator[dict[str, Any]]:
    try:
        with pq.ParquetFile(path.absolute(), pre_buffer=False) as file:
            columns = _columns_to_read(path, file)
            has_images, resolve = _version(file) != str(FORMAT_VERSION), _image_resolver(path)
            mark = {}
            if columns and all_columns:  # not only those that the trainer reads
                mark = {OWN_MARKS[name]: True for name in OWN_MARKS.keys() & {*file.schema_arrow.names} - {*columns}}
                columns = file.schema_arrow.names
            for batch in file.iter_batches(RECORD_BATCH_ROWS, columns=columns, use_threads=False) if columns else ():
                values = [_cells(batch[name]) for name in columns]
                for cells in zip(*values, strict=True):
                    record = {name: cell for name, cell in zip(columns, cells, strict=True) if cell is not None}
                    yield (resolve(record) if has_images else record) | mark
    except (pa.ArrowException, OSError) as error:
        raise _not_whole(path, error) from None


def _image_resolver(path: Path) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """A function to call on each record in turn, which undoes `_each_image_once`. Equal images give one tuple."""
    files: list[bytes] = []
    tuples: dict[tuple[bytes, ...], tuple[bytes, ...]] = {}
    rows = itertools.count()

    def resolve(record: dict[str, Any]) -> dict[str, Any]:
        row, before = next(rows), len(files)
        files.extend(record.pop("image_files", ()))
        indices = record.pop("image_indices", np.arange(before, len(files))).tolist()
        if not all(isinstance(i, int) and 0 <= i < len(files) and files[i] for i in indices):
            raise UserError(
                f"{path}, row {row}: an image is null, or image_indices names none of the {len(files)} so far. "
                "Fix the program that wrote it; docs/formats.md has the format."
            )
        own = tuple(files[i] for i in indices)
        return record | {"image_files": tuples.setdefault(own, own)} if own else record

    return resolve


def _cells(column: pa.Array) -> list[Any]:
    if _kind(column.type).startswith("list") and not pa.types.is_struct(column.type.value_type):
        return [cell.values.to_numpy(zero_copy_only=False) if cell.is_valid else None for cell in column]
    return column.to_pylist()


def _kind(kind: pa.DataType) -> str:
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return "list of " + _kind(kind.value_type)
    if pa.types.is_dictionary(kind):
        return _kind(kind.value_type)
    if pa.types.is_struct(kind):
        return "{" + ", ".join(sorted(f"{field.name}: {_kind(field.type)}" for field in kind)) + "}"
    if pa.types.is_integer(kind):
        return "int"
    return "float" if pa.types.is_floating(kind) else str(kind).removeprefix("large_").removesuffix("_view")


def _version(file: pq.ParquetFile) -> str:
    return (file.metadata.metadata or {}).get(b"format_version", b"1").decode(errors="replace")


def _columns_to_read(path: Path, file: pq.ParquetFile) -> list[str]:
    if (version := _version(file)) not in KINDS_BY_VERSION:
        raise UserError(f"{path} is in rollout format {version}, and this flatgrpo reads 1 to 4. Upgrade it.")
    if file.metadata.num_rows == 0:
        return []
    kinds = {field.name: _kind(field.type) for field in file.schema_arrow}
    if "input_ids" not in kinds or not ("advantages" in kinds or {"reward", "group_id"} <= kinds.keys()):
        raise UserError(
            f'{path} needs "input_ids" with either "advantages", or "reward" and "group_id". '
            f"Its columns: {', '.join(kinds)}."
        )
    if version == str(FORMAT_VERSION) and kinds.get("image_files") == "list of binary":
        raise UserError(f'{path} has image_files. Set "format_version" to {IMAGES_VERSION} in its metadata.')
    known = KINDS_BY_VERSION[version]
    if kinds.get("scores_by_token", "null") != "null" and b"format_version" not in (file.metadata.metadata or {}):
        raise UserError(
            f'{path} has scores_by_token. Set "format_version" to {PROCESS_VERSION} in its metadata to train on them, '
            f"or to {FORMAT_VERSION} if the column is your own."
        )
    wanted = known | {name: READ_KINDS["reward"] for name in kinds if name.startswith("reward_") or is_figure(name)}
    wanted["completion"] = wanted["scoring_error"] = wanted["source"] = ["string"]
    for name in known.keys() & kinds.keys():
        if kinds[name] not in (*wanted[name], "null"):
            raise UserError(f'{path}: column "{name}" holds {kinds[name]}. Write it as {wanted[name][0]}.')
    return [name for name, kind in kinds.items() if kind in wanted.get(name, ())]


def parse(record: dict[str, Any], limits: Limits, where: str) -> Row:
    """Check a record and turn it into a Row. `where` names its file and row."""

    def require(condition: Any, problem: str) -> None:
        if not condition:
            raise UserError(f"{where}: {problem}. Fix the program that wrote it; docs/formats.md has the format.")

    ids = record.get("input_ids", np.empty(0))
    require(len(ids) > 0, "input_ids is empty")
    require(ids.dtype.kind in "iu", "input_ids holds a null")
    require(ids.min() >= 0 and ids.max() < limits.vocab_size, f"an id is outside the vocabulary of {limits.vocab_size}")
    require(len(ids) <= (limits.context or len(ids)), f"{len(ids)} tokens exceed the context of {limits.context}")
    for name in ("loss_mask", "logprobs", "advantages"):
        if isinstance(record.get(name), np.ndarray):
            require(len(record[name]) == len(ids), f"{name} has {len(record[name])} entries for {len(ids)} input_ids")

    prompt_len = record.get("prompt_len", 1)
    require(1 <= prompt_len <= len(ids), f"prompt_len is {prompt_len}, outside 1 to {len(ids)}")
    mask = record.get("loss_mask", np.arange(len(ids)) >= prompt_len)
    require(((mask == 0) | (mask == 1)).all(), "loss_mask holds something other than true and false")
    require(not mask[:prompt_len].any(), f"loss_mask is true before token {prompt_len}, where the completion starts")
    row = Row(ids.astype(np.int64), np.flatnonzero(mask), temperature=record.get("temperature", limits.temperature))
    row.where = where
    if isinstance(record.get("image_files"), tuple):  # in format 1, such a column is the user's own
        row.images = record["image_files"]
    require(0 < row.temperature < math.inf, f"temperature is {row.temperature}, not above 0")
    for name in ("logprobs", "advantages"):
        if name in record:
            setattr(row, name, np.broadcast_to(record[name], len(ids))[row.scored].astype(np.float32))
            require(np.isfinite(getattr(row, name)).all(), f"{name} is not finite at a masked-in token")

    if (counts := kept_counts(record)) is not None:
        require(len(counts) == len(ids), f"kept_counts has {len(counts)} entries for {len(ids)} input_ids")
        fits = (counts[row.scored] >= 0) & (counts[row.scored] <= limits.vocab_size)
        require(fits.all(), f"kept_counts is null or outside 0 to {limits.vocab_size} at a masked-in token")
        row.kept = counts[row.scored].astype(np.int64)
    if (scores := scores_by_token(record)) is not None:
        require(len(scores) == len(ids), f"scores_by_token has {len(scores)} entries for {len(ids)} input_ids")
        require(np.isfinite(scores[row.scored]).all(), "scores_by_token is not finite at a masked-in token")
        require(not np.nan_to_num(scores[mask == 0]).any(), "scores_by_token is not 0 at a masked-out token")
    require(not math.isinf(record.get("reward", 0)), "reward is infinite")
    require("advantages" in record or "reward" not in record or "group_id" in record, "group_id is null")
    evictions = record.get("evictions", ())
    require(all(evictions), "evictions holds a null")
    if len(evictions) or limits.window_size:
        try:
            expires = compaction.expiry(evictions, len(ids))
            if limits.window_size:
                start = record.get("prompt_len", row.scored.min(initial=len(ids)))
                compaction.check_window(expires, start, limits.window_size)
        except ValueError as error:
            require(False, str(error))
        row.expires = expires if len(evictions) else None

    version, oldest = record.get("policy_version", limits.step), max(0, limits.step - limits.max_staleness)
    require(
        oldest <= version <= limits.step,
        f"policy_version is {version}, but infer.max_staleness allows {oldest} to {limits.step} at this step",
    )
    if "policy_version" in record or oldest == limits.step:
        row.lag = limits.step - version
    return row
