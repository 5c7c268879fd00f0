"""Open what `data.path` or `eval.path` names as a `datasets.Dataset`: a file, a folder, a hub name or a function.

Arrow gives a column one type, which would turn 007 into 7, 1.50 into 1.5 and 2024-03-01 into a time. So rows that
come as text stay text, in a memory-mapped file, and each is parsed when it is read.
"""

import csv
import hashlib
import json
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict

from config import Source
from support.userfiles import load_function
from support.utils import UserError, brief

TEXT_TYPES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
FILE_TYPES = (*TEXT_TYPES, ".parquet")
TITLE_LINES = 20  # how far down a CSV file's header may be
BETWEEN_ROWS = re.compile(r"[\s,]*")
JsonRow = tuple[Iterable[str], str]  # its column names, and its JSON text


class Spelled(float):
    """A number such as 1.50, which computes as a float and prints as it was written."""

    spelling: str

    def __repr__(self) -> str:
        return self.spelling


def _float(text: str) -> float:
    if repr(float(text)) == text:
        return float(text)
    number = Spelled(text)
    number.spelling = text
    return number


JSON = json.JSONDecoder(parse_float=_float, strict=False)


def load(source: Source, section: str, expected: Sequence[str] = ()) -> Dataset:
    """The rows, to index or iterate over. `expected` columns tell a CSV file's header from a title above it."""
    if not source.path:
        raise UserError(f'{section}.path is not set. Name a file, a folder, a hub dataset or "file.py:function".')
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # what it logs as an error it also raises
    if ".py:" in source.path:
        found = load_function(source.path, f"{section}.path")()
        if not isinstance(found, Dataset | DatasetDict):
            found = _store(_function_rows(found, source.path))
    else:
        try:
            found = _open(source, section, expected)
        except UserError:
            raise
        except Exception as error:  # the readers behind `datasets` share no error type
            raise UserError(f'Cannot load {section}.path "{source.path}" ({brief(error)}).') from None
    if isinstance(found, DatasetDict):
        found = _split(found, source, section)
    if len(found) == 0:
        raise UserError(f"{source.path} has no rows. Check {section}.path.")
    return found


def digest(dataset: Dataset) -> str:
    """Of the number of rows, and up to 1,000 of them at even distances."""
    rows = dataset[np.linspace(0, len(dataset) - 1, min(len(dataset), 1000)).astype(int).tolist()]
    text = json.dumps([len(dataset), rows], default=lambda value: type(value).__name__, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _split(splits: dict[str, Any], source: Source, section: str) -> Any:
    split = source.split or ("train" if section == "data" else "test")
    if split not in splits:
        names = ", ".join(map(str, splits))
        raise UserError(f'{source.path} has no split "{split}". Its splits: {names}. Set {section}.split.')
    return splits[split]


def _open(source: Source, section: str, expected: Sequence[str]) -> Any:
    path = Path(source.path).expanduser()
    suffix = path.suffix.lower()
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return datasets.load_from_disk(path)
    if path.is_dir():
        splits = datasets.load_dataset_builder(str(path), source.subset or None).config.data_files
        files = [Path(file) for file in _split(splits, source, section)]
        if all(file.suffix.lower() in TEXT_TYPES for file in files):
            return _store(chain.from_iterable(_file_rows(file, expected) for file in files))
        return datasets.load_dataset(str(path), source.subset or None)
    if not path.exists():
        if suffix in (*FILE_TYPES, ".py") or source.path.startswith((".", "/", "~")):
            raise UserError(f"There is no file {path.resolve()}. Check {section}.path.")
        return datasets.load_dataset(source.path, source.subset or None)
    if suffix not in FILE_TYPES:
        raise UserError(f'{section}.path is "{path}". Use {", ".join(FILE_TYPES)}, or "file.py:function".')
    return Dataset.from_parquet(str(path)) if suffix == ".parquet" else _store(_file_rows(path, expected))


def _store(rows: Iterator[JsonRow]) -> Dataset:
    """Every column is a view of the same JSON texts, and picks its own value out of them."""
    names: dict[str, None] = {}
    with tempfile.NamedTemporaryFile(prefix="flatgrpo-rows-") as file:  # the mapping outlives the name
        with pa.ipc.new_stream(file.name, pa.schema({"json": pa.string()})) as writer:
            while batch := list(islice(rows, 256)):
                names |= dict.fromkeys(chain.from_iterable(keys for keys, _ in batch))
                writer.write_batch(pa.record_batch({"json": [text for _, text in batch]}))
        texts = pa.ipc.open_stream(pa.memory_map(file.name)).read_all()["json"]

    def parse(batch: dict[str, list[str]]) -> dict[str, list[Any]]:
        assert batch.keys() <= names.keys(), "these columns cannot be renamed"
        parsed = JSON.decode(f"[{','.join(next(iter(batch.values())))}]")
        return {name: [row.get(name) for row in parsed] for name in batch}

    return Dataset(pa.table(dict.fromkeys(names, texts)), fingerprint=uuid.uuid4().hex).with_transform(parse)


def _function_rows(made: Any, spec: str) -> Iterator[JsonRow]:
    for number, row in enumerate(made if isinstance(made, Iterable) else [made], 1):
        try:
            text = json.dumps({**row}, default=lambda array: array.tolist())
        except (TypeError, AttributeError):
            raise UserError(
                f"{spec}, row {number} is {row!r:.80}. Return dicts of text, numbers, lists and dicts, or a Dataset."
            ) from None
        yield row, text


def _file_rows(path: Path, expected: Sequence[str]) -> Iterator[JsonRow]:
    with open(path, encoding="utf-8-sig") as file:
        try:
            is_table = path.suffix.lower() in (".csv", ".tsv")
            yield from _csv_rows(file, path, expected) if is_table else _json_rows(file, path)
        except UnicodeDecodeError:
            raise UserError(f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in Excel).') from None


def _json_rows(file: Iterator[str], path: Path) -> Iterator[JsonRow]:
    """One object a line. A list, or objects over several lines, are read whole."""
    for number, text in enumerate(file, 1):
        try:
            row = JSON.decode(text)
        except json.JSONDecodeError:
            row = None
        if isinstance(row, dict):
            yield row, text
        elif text.strip():
            yield from _json_spans("\n" * (number - 1) + text + "".join(file), path)


def _json_spans(text: str, path: Path) -> Iterator[JsonRow]:
    text, end = text.rstrip(), 0
    if listed := re.match(r"\s*\[", text):
        if not text.endswith("]"):
            raise UserError(f'{path} opens a list with "[" and does not end with "]". Is the file complete?')
        text, end = text[:-1], listed.end()
    while (gap := BETWEEN_ROWS.match(text, end)) and (start := gap.end()) < len(text):
        try:
            row, end = JSON.raw_decode(text, start)
            if not isinstance(row, dict):
                raise json.JSONDecodeError("Expecting an object", text, start)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {error.lineno}, column {error.colno}: {error.msg}, at {text[error.pos :][:30]!r}. "
                'Write each row as a JSON object, such as {"prompt": "..."}, without comments.'
            ) from None
        yield row, text[start:end]


def _csv_rows(file: Iterator[str], path: Path, expected: Sequence[str]) -> Iterator[JsonRow]:
    """Every cell stays text: 007, 1.50 and NA are answers, not numbers or gaps."""
    csv.field_size_limit(2**31 - 1)
    top = list(islice(file, TITLE_LINES))
    above, separator, spaced = _find_header(top, "\t,;|" if path.suffix.lower() == ".tsv" else ",\t;|", expected)
    reader = csv.reader(chain(top[above:], file), delimiter=separator, skipinitialspace=spaced, strict=True)
    filled = (cells for cells in reader if any(map(str.strip, cells)))
    try:
        header = next(filled, [])
        names = [name.strip() for name in header]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise UserError(f'{path} has two columns called "{repeated[0]}". Rename one.')
        while names and not names[-1]:
            names.pop()
        for cells in filled:
            if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
                raise csv.Error(f"it has {len(cells)} cells, but the header ({', '.join(names)}) has {len(names)}")
            if cells != header:  # files that were joined repeat it
                row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
                yield row, json.dumps(row)
    except csv.Error as error:
        raise UserError(
            f"{path}, line {above + reader.line_num}: {error}. Remove lines that are not rows, put quotes around a "
            f"cell that holds {separator!r} or a quote, and double the quotes inside it."
        ) from None


def _find_header(lines: list[str], separators: str, expected: Sequence[str]) -> tuple[int, str, bool]:
    """The first line that names an expected column, its separator, and whether a space belongs to that."""
    wanted = {name.lower() for name in expected}
    found = [(0, separators[0], False)]
    for number, line in enumerate(lines):
        if line.strip(f' \n"{separators}'):
            unquoted = re.sub(r'"[^"]*"', "x", line)
            separator = max(separators, key=unquoted.count)
            found.append((number, separator, f"{separator} " in unquoted))  # as in "prompt, answer"
            if wanted & {cell.strip(' \n"').lower() for cell in line.split(separator)}:
                return found[-1]
    return found[:2][-1]  # with none, the first that is not empty
