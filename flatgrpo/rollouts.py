"""The rollout format: `Sample` is one row of a step's parquet files, for the sampler, the trainer and the report.

docs/formats.md describes the columns. Any program may write these files, so reading trusts nothing. pyarrow gets
absolute paths or open files, since it takes a name such as run-07:15 for a URL.

Axes: L the tokens of a sample. Entry i of a per-token column describes token i.
"""

import json
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from numbers import Integral, Real
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from flatgrpo import compaction
from flatgrpo.errors import UserError, brief
from flatgrpo.files import atomic, is_stale, listing, retried

INT32_LIST = pa.list_(pa.int32())
EVICTIONS = pa.list_(pa.struct(dict.fromkeys(("at", "start", "count"), pa.int32())))
# The type that we write each column in (None leaves it to pyarrow), and the kinds that we read, as `_kind` names them.
COLUMNS = {
    "input_ids": (INT32_LIST, "list of int"),
    "prompt_len": (pa.int32(), "int"),
    "loss_mask": (None, "list of bool or list of int"),
    "logprobs": (pa.list_(pa.float32()), "list of float or list of int"),
    "temperature": (pa.float64(), "float or int"),
    "group_id": (pa.int64(), "int"),
    "episode_id": (pa.int64(), "int"),
    "reward": (pa.float64(), "float or int or bool"),
    "advantages": (None, "float or int or list of float or list of int"),
    "policy_version": (pa.int64(), "int"),
    "evictions": (EVICTIONS, "list of {at: int, count: int, start: int} or list of null"),
    "finish_reason": (None, "string"),
    "image_files": (pa.list_(pa.large_binary()), "list of binary or list of null"),
    "image_indices": (INT32_LIST, "list of int or list of null"),
    "scores_by_token": (pa.list_(pa.float64()), "list of float or list of int"),
    "kept_counts": (INT32_LIST, "list of int"),
    "allowed_sets": (pa.list_(pa.large_binary()), "list of binary or list of null"),
    "allowed_indices": (INT32_LIST, "list of int or list of null"),
    "role": (None, "string"),
}
# A column that changes what a row means takes a new format, so that an older trainer refuses the file. In a file of an
# older format, a column of that name is the user's own.
SINCE_FORMAT = {"image_files": 2, "image_indices": 2, "scores_by_token": 3, "kept_counts": 4}
SINCE_FORMAT |= {"allowed_sets": 5, "allowed_indices": 5, "role": 5}
NEWEST_FORMAT = max(SINCE_FORMAT.values())
# A value of these columns is stored in the first row that has it. A row names its values by their order in the file.
STORED_ONCE = {"image_files": "image_indices", "allowed_sets": "allowed_indices"}
FIELDS = [name for name in COLUMNS if name not in STORED_ONCE.values()]  # the columns that are attributes of a Sample
RECORD_BATCH_ROWS = 64
EPISODE_COUNTS = ("turns", "tool_calls", "tool_errors", "tool_timeouts", "refused_calls")
METRIC_PREFIXES = ("extra/", "metric/", "role/")


@dataclass(frozen=True)
class Limits:
    """What the trainer holds a step's samples to."""

    step: int
    max_staleness: int  # the most updates by which a sample may lag
    vocab_size: int = 2**31
    context: int | None = None
    temperature: float = 1.0  # for samples that name none
    window_size: int = 0  # the most completion tokens that a token may have seen; 0 is any number


@dataclass(eq=False, slots=True)
class Sample:
    """One token sequence of an episode. None is a null. Per-token columns are given as lists, and read as arrays."""

    input_ids: Any = ()  # [L] prompt and completion
    prompt_len: int | None = None
    loss_mask: Any = None  # [L] the tokens that the policy produced; by default, all after the prompt
    logprobs: Any = None  # [L] the sampler's
    temperature: float | None = None
    group_id: int | None = None
    episode_id: int | None = None
    reward: Any = None  # a number. With none, or NaN, and no advantages, the sample is invalid.
    advantages: Any = None  # a number, or [L]
    policy_version: int | None = None
    evictions: list[dict[str, int]] | None = None  # see compaction.py
    finish_reason: str | None = None
    image_files: Sequence[bytes] = ()  # in the order of their placeholders
    scores_by_token: Any = None  # [L] process rewards
    kept_counts: Any = None  # [L] how many tokens top-k and top-p left to sample each from; 0 is all
    allowed_sets: Sequence[bytes] = ()  # [L] what a grammar allowed each to be; see `pack_allowed`
    role: str | None = None  # if the episodes have several players, each with its own reward
    extra: dict[str, Any] = field(default_factory=dict)  # all other columns, such as completion and reward_<name>

    # The rest is not stored. The trainer fills it in.
    where: str = ""  # the file and row, for messages
    reward_weights: dict[str, float] = field(default_factory=dict)  # from the file's metadata, by function
    lag: int | None = None  # updates since it was sampled, if that is known
    images_start: int = 0  # the first image token
    images_end: int | None = None  # the first token after the images and the token that closes them
    # By the name of a loss term: which tokens it takes [L], their weights [L], and what it divides their losses by.
    masks: dict[str, np.ndarray] = field(default_factory=dict)
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    denominators: dict[str, int] = field(default_factory=dict)  # 0 if the term skips the sample
    terms: dict[str, tuple[int, float | None]] = field(default_factory=dict)  # in short: (tokens, their mean weight)

    def __post_init__(self) -> None:
        self.input_ids = np.asarray(self.input_ids)
        if self.loss_mask is None:
            self.loss_mask = np.arange(len(self.input_ids)) >= (self.prompt_len or 1)
        self.loss_mask = np.asarray(self.loss_mask)

    @classmethod
    def from_columns(cls, columns: dict[str, Any], fields: Iterable[str] = FIELDS) -> "Sample":
        """The columns named in `fields` become attributes, and the others `extra`."""
        extra = dict(columns)
        return cls(**{name: extra.pop(name) for name in fields if name in extra}, extra=extra)

    def columns(self) -> dict[str, Any]:
        """The row by the names of its columns, less the attributes that are null."""
        values = {name: getattr(self, name) for name in FIELDS}
        values |= {name: values[name] or None for name in STORED_ONCE}
        return {name: value for name, value in values.items() if value is not None} | self.extra

    @property
    def group(self) -> Hashable:
        """Equal for the samples that are compared with each other. One without a `group_id` stands alone."""
        return self.where if self.group_id is None else (self.group_id, self.role)

    @property
    def episode(self) -> Hashable:
        return self.group, self.where if self.episode_id is None else self.episode_id

    @property
    def has_reward(self) -> bool:
        return self.reward is not None and not math.isnan(self.reward)

    @property
    def prompt_ids(self) -> np.ndarray:
        """All that comes before the first masked-in token."""
        return self.input_ids[: self.loss_mask.argmax() or None]

    def turns(self) -> list[slice]:
        return turns(self.loss_mask)

    def expiry(self) -> np.ndarray | None:
        """[L] the first query that no longer sees each token. None if nothing was evicted."""
        return compaction.expiry(self.evictions, len(self.input_ids)) if self.evictions else None

    def episode_metrics(self) -> dict[str, float]:
        """Each reward function's score, and the episode's other numbers. All samples of an episode have the same."""
        return {name: float(x) for name, x in self.extra.items() if _is_of_episode(name) and isinstance(x, Real)}

    def check(self, limits: Limits) -> None:
        """Raise ValueError if it breaks the format. Fill in `temperature` and `lag`, and make the arrays compact."""
        ids, mask, length, vocab_size = self.input_ids, self.loss_mask, len(self.input_ids), limits.vocab_size
        _require(length, "input_ids is empty")
        _require(ids.dtype.kind in "iu", "input_ids holds a null")
        _require(ids.min() >= 0 and ids.max() < vocab_size, f"an id is outside the vocabulary of {vocab_size}")
        _require(length <= (limits.context or length), f"{length} tokens exceed the context of {limits.context}")
        prompt_len = 1 if self.prompt_len is None else self.prompt_len
        _require(1 <= prompt_len <= length, f"prompt_len is {prompt_len}, outside 1 to {length}")
        _require(((mask == 0) | (mask == 1)).all(), "loss_mask holds something other than true and false")
        _require(not mask[:prompt_len].any(), f"loss_mask is true before token {prompt_len}, in the prompt")

        # These are copies. A view would keep the whole record batch in memory.
        self.input_ids = ids.astype(np.int32)
        self.loss_mask = mask = mask.astype(bool)
        if self.logprobs is not None:
            self.logprobs = np.array(self.logprobs, np.float32)

        for name in ("loss_mask", "logprobs", "advantages", "scores_by_token", "kept_counts"):
            values = getattr(self, name)
            if values is None:
                continue
            values = np.asarray(values, np.float32)
            _require(values.shape in ((), (length,)), f"{name} has {values.size} entries for {length} input_ids")
            if name == "scores_by_token":
                _require(not np.nan_to_num(values[~mask]).any(), f"{name} is not 0 at a masked-out token")
            elif name == "kept_counts":
                fits = (values >= 0) & (values <= vocab_size)
                _require(fits[mask].all(), f"{name} is null or outside 0 to {vocab_size} at a masked-in token")
            _require((np.isfinite(values) | ~mask).all(), f"{name} is not finite at a masked-in token")
        if self.allowed_sets:
            count = len(self.allowed_sets)
            _require(count == length, f"allowed_indices has {count} entries for {length} input_ids")
            size = 1 << int(ids.max()).bit_length()  # the report does not know the vocabulary
            for place, allowed in enumerate(self.allowed_sets):
                if allowed and not (mask[place] and unpack_allowed(allowed, size)[ids[place]]):
                    raise ValueError(f"token {place} has an allowed set, and is masked out or not in that set")
        if self.temperature is None:
            self.temperature = limits.temperature
        _require(0 < self.temperature < math.inf, f"temperature is {self.temperature}, not above 0")
        if self.reward is not None:
            _require(not math.isinf(self.reward), "reward is infinite")
            _require(self.advantages is not None or self.group_id is not None, "group_id is null")

        expiry = compaction.expiry(self.evictions or (), length)
        if limits.window_size:
            compaction.check_window(expiry, self.prompt_len or len(self.prompt_ids), limits.window_size)

        step, oldest, version = limits.step, max(0, limits.step - limits.max_staleness), self.policy_version
        if version is not None:
            problem = f"policy_version is {version}, but this step allows {oldest} to {step} (see train.max_policy_lag)"
            _require(oldest <= version <= step, problem)
            self.lag = step - version
        elif oldest == step:
            self.lag = 0


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


@lru_cache(maxsize=256)
def pack_allowed(bitmask: bytes) -> bytes:
    """A set of tokens as it is stored. In `bitmask`, token t is bit t % 8 of byte t // 8."""
    return zlib.compress(bitmask, 1)


@lru_cache(maxsize=256)
def unpack_allowed(allowed: bytes, vocab_size: int) -> np.ndarray:
    """[vocab_size] true for the tokens of a stored set. Empty bytes are the whole vocabulary."""
    if not allowed:
        return np.ones(vocab_size, bool)
    try:
        bitmask = zlib.decompressobj().decompress(allowed, vocab_size // 8 + 1)
    except zlib.error:
        raise ValueError("an allowed set is not compressed with zlib") from None
    return np.unpackbits(np.frombuffer(bitmask + b"\0", np.uint8), count=vocab_size, bitorder="little").view(bool)


def is_metric(column: str) -> bool:
    """Whether its mean over episodes is a metric of the same name. Reward functions log the ones with a prefix."""
    return column in EPISODE_COUNTS or column.startswith(METRIC_PREFIXES)


def _is_of_episode(column: str) -> bool:
    return column.startswith("reward_") or is_metric(column)


def call_title(number: int, call: dict[str, Any]) -> str:
    """One entry of the `calls` column in words, without its texts."""
    parts = [f"call {number} to {call['model'] or 'the model'}", f"{call['tokens']} tokens"]
    parts += ["cut off"] if call["finish_reason"] == "length" else []
    parts += [f"goes on from call {call['parent']}"] if call["parent"] else []
    parts += [f"new row: {call['why']}"] if call["why"] else []
    return "; ".join(parts + call["overridden"])


def turns(loss_mask: np.ndarray) -> list[slice]:
    """A sample's turns, which are its runs of masked-in tokens."""
    edges = np.flatnonzero(np.diff(loss_mask, prepend=False, append=False))
    return [slice(start, end) for start, end in edges.reshape(-1, 2).tolist()]


def write(path: Path, samples: Sequence[Sample], metadata: dict[str, Any] | None = None) -> None:
    """Write one part atomically, in the lowest format that holds it. Metadata values are stored as JSON."""
    rows = [sample.columns() for sample in samples]
    for name, indices in STORED_ONCE.items():
        if any(name in row for row in rows):
            numbers: dict[bytes, int] = {}
            for row in rows:
                values = row.get(name, ())
                row[name] = [value for value in dict.fromkeys(values) if value not in numbers]
                row[indices] = [numbers.setdefault(value, len(numbers)) for value in values]

    arrays = {}
    # A reader needs these three, even if all their values are null.
    for name in dict.fromkeys(chain(("input_ids", "reward", "group_id"), *rows)):
        kind = COLUMNS[name][0] if name in COLUMNS else None
        values = [row.get(name) for row in rows]
        if name.startswith("reward_") and all(isinstance(value, Real | None) for value in values):
            kind = pa.float64()
        try:
            arrays[name] = pa.array(values, kind)
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise UserError(f'{path}: cannot store the column "{name}" ({brief(error)}). Give it one type.') from None
    version = max(SINCE_FORMAT.get(name, 1) for name in arrays)
    stored = {key: json.dumps(value) for key, value in ({"format_version": version} | (metadata or {})).items()}
    write_table(path, pa.table(arrays, metadata=stored))


def write_table(path: Path, table: pa.Table) -> None:
    with atomic(path) as temporary, temporary.open("wb") as file:
        pq.write_table(table, file, row_group_size=RECORD_BATCH_ROWS * 4)


@contextmanager
def _open(path: Path, way_out: str = "Write it again, then rename it into place.") -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path.absolute(), pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole parquet file ({brief(error)}). {way_out}") from None


@retried
def read(path: Path, limits: Limits | None = None, all_columns: bool = False) -> list[Sample]:
    """One file's samples, checked if there are `limits`. By default `extra` has only what the step's metrics need."""
    samples: list[Sample] = []
    stored: dict[str, list[bytes]] = defaultdict(list)  # by column, the values of the rows so far
    reward_weights = metadata(path, "reward_weights") or {}
    with _open(path) as file:
        kinds = {column.name: _kind(column.type) for column in file.schema_arrow}
        fields = _check_schema(path, file, kinds)
        texts = [name for name in ("completion", "scoring_error", "source") if kinds.get(name) == "string"]
        names = [name for name in kinds if all_columns or name in fields + texts or _is_of_episode(name)]
        for batch in file.iter_batches(RECORD_BATCH_ROWS, columns=names, use_threads=False):
            for cells in zip(*map(_cells, batch.columns), strict=True):
                row = {name: x for name, x in zip(batch.column_names, cells, strict=True) if x is not None}
                where = f"{path}, row {len(samples)}"
                try:
                    for name in STORED_ONCE.keys() & fields:
                        row[name] = _resolved(row, name, stored[name])
                    sample = Sample.from_columns(row, fields)
                    if limits:
                        sample.check(limits)
                except ValueError as error:
                    raise UserError(
                        f"{where}: {error}. Fix the program that wrote it; docs/formats.md has the format."
                    ) from None
                sample.where, sample.reward_weights = where, reward_weights
                samples.append(sample)
    return samples


def _check_schema(path: Path, file: pq.ParquetFile, kinds: dict[str, str]) -> list[str]:
    """Returns the columns that the file's format defines."""
    stated = (file.metadata.metadata or {}).get(b"format_version")
    version = (stated or b"1").decode(errors="replace")
    if version not in map(str, range(1, NEWEST_FORMAT + 1)):
        raise UserError(f"{path} is in rollout format {version}, and we read 1 to {NEWEST_FORMAT}. Upgrade flatgrpo.")
    if file.metadata.num_rows == 0:
        return []
    if "input_ids" not in kinds or not ("advantages" in kinds or {"reward", "group_id"} <= kinds.keys()):
        raise UserError(
            f'{path} needs "input_ids" with either "advantages", or "reward" and "group_id". '
            f"Its columns: {', '.join(kinds)}."
        )
    for name in STORED_ONCE:
        if int(version) < SINCE_FORMAT[name] and kinds.get(name) == "list of binary":
            raise UserError(f'{path} has {name}. Set "format_version" to {SINCE_FORMAT[name]} in its metadata.')
    if not stated and kinds.get("scores_by_token", "null") != "null":
        raise UserError(
            f'{path} has scores_by_token. Set "format_version" to 3 in its metadata to train on them, '
            "or to 1 if the column is your own."
        )
    fields = [name for name in COLUMNS if SINCE_FORMAT.get(name, 1) <= int(version)]
    for name in fields:
        accepted = COLUMNS[name][1]
        if kinds.get(name, "null") not in ("null", *accepted.split(" or ")):
            raise UserError(f'{path}: column "{name}" holds {kinds[name]}. Write it as {accepted}.')
    return fields


def _kind(kind: pa.DataType) -> str:
    """An Arrow type in words, whatever its width and encoding."""
    if pa.types.is_dictionary(kind):
        return _kind(kind.value_type)
    if hasattr(kind, "value_type"):
        return "list of " + _kind(kind.value_type)
    if pa.types.is_struct(kind):
        return "{" + ", ".join(sorted(f"{member.name}: {_kind(member.type)}" for member in kind)) + "}"
    return re.sub(r"^(u|half|large_)|(\d+|_view)$", "", str(kind)).replace("double", "float")


def _cells(column: pa.Array) -> list[Any]:
    """A column's values. Lists become numpy arrays, except for lists of structs or of nothing."""
    if re.match("list of (?!{|null)", _kind(column.type)):
        return [cell.values.to_numpy(zero_copy_only=False) if cell.is_valid else None for cell in column]
    return column.to_pylist()


def _resolved(row: dict[str, Any], name: str, stored: list[bytes]) -> tuple[bytes, ...]:
    """For a column of STORED_ONCE: add the values that the row stores to the file's, and return those that it uses."""
    before = len(stored)
    stored.extend(row.pop(name, ()))
    indices = row.pop(STORED_ONCE[name], range(before, len(stored)))
    found = all(isinstance(i, Integral) and 0 <= int(i) < len(stored) and stored[i] is not None for i in indices)
    _require(found, f"{name} holds a null, or {STORED_ONCE[name]} names none of the {len(stored)} so far")
    return tuple(stored[i] for i in indices)


@retried
def is_torn(path: Path) -> bool:
    """Whether the file is there, and cannot be read to its end."""
    try:
        with _open(path) as file:
            file.scan_contents()
    except UserError as error:
        if is_stale(error):
            raise
        return not isinstance(error.__context__, FileNotFoundError | PermissionError)
    return False


@retried
def metadata(path: Path, key: str) -> Any:
    """One JSON value from the file's metadata, or None."""
    try:
        with _open(path) as file:
            return json.loads((file.metadata.metadata or {}).get(key.encode(), "null"))
    except json.JSONDecodeError:
        raise UserError(f'{path}: the metadata "{key}" is not JSON. Write it with json.dumps.') from None


def timings(files: list[Path]) -> dict[str, float]:
    """What the samplers noted in the files' metadata. Of times and passes it is the slowest one's."""
    noted = defaultdict(list)
    for path in files:
        for name, value in (metadata(path, "timings") or {}).items():
            noted[name].append(value)
    combine: dict[str, Any] = {"prefill_tokens": sum, "slot_use": fmean}
    return {name: combine.get(name, max)(values) for name, values in noted.items()}


def complete_parts(folder: Path) -> list[Path] | None:
    """A step's files, once all the parts that their names announce are there."""
    matches = [match for name in listing(folder) if (match := re.fullmatch(r"part-(\d+)-of-(\d+)\.parquet", name))]
    if not matches:
        return None
    parts = {int(match[1]): folder / match[0] for match in matches}
    totals = {int(match[2]) for match in matches}
    if len(totals) > 1 or len(parts) < len(matches) or max(parts) >= max(totals):
        listed = ", ".join(sorted(match[0] for match in matches))
        raise UserError(f"{folder} holds parts that do not belong together: {listed}. Number n parts from 0 to n - 1.")
    return [parts[part] for part in sorted(parts)] if len(parts) == max(totals) else None


def trained_table(samples: Sequence[Sample], term_names: Sequence[str]) -> pa.Table:
    """What each sample of a step was trained with, for trained/step_N/rows.parquet."""
    advantages = [None if s.advantages is None else np.ravel(s.advantages).astype(float) for s in samples]
    columns = {"advantages": pa.array(advantages, pa.list_(pa.float64()))}
    for name in term_names:
        taken = [sample.terms.get(name, (0, None)) for sample in samples]
        columns[f"tokens_{name}"] = pa.array([tokens for tokens, _ in taken], pa.int64())
        columns[f"weight_{name}"] = pa.array([weight for _, weight in taken], pa.float64())
    return pa.table(columns)


def restore_trained(path: Path, samples: Sequence[Sample]) -> bool:
    """Give a step's samples the `advantages` and `terms` of their `trained_table`. False if there is no such file."""
    if not path.exists():
        return False
    with _open(path, "Move it away to compute the advantages anew.") as file:
        rows = file.read().to_pylist()
    if len(rows) != len(samples):
        raise UserError(f"This step trained on {len(rows)} rows, and its rollout files now hold {len(samples)}.")
    for sample, row in zip(samples, rows, strict=True):
        values = row["advantages"] or [None]
        sample.advantages = values[0] if len(values) == 1 else np.array(values)
        names = [name.removeprefix("tokens_") for name in row if name.startswith("tokens_")]
        sample.terms = {name: (row[f"tokens_{name}"], row[f"weight_{name}"]) for name in names}
    return True
