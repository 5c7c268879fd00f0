"""Open what `data.path` or `eval.path` names as a `datasets.Dataset`: a file, folder, hub name, function or task.

We read JSON and CSV files ourselves. Arrow gives a column one type, which would turn 007 into 7, 1.50 into 1.5 and
2024-03-01 into a time. So their rows are kept as JSON text in a memory-mapped file, and each is parsed when it is read.
"""

import base64
import csv
import hashlib
import inspect
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import datasets
import pyarrow as pa
from datasets import Dataset, DatasetDict
from PIL import Image

from flatgrpo import images, pickling
from flatgrpo.config import Source
from flatgrpo.errors import UserError, brief, log
from flatgrpo.rewards import gym
from flatgrpo.user_code import load_function

TEXT_TYPES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
FEW_ROWS = 25  # to read at a time, where they may hold images
TITLE_LINES = 20  # how far down a CSV file's header may be
OPENING_QUOTE = r'(?:^|\t) *"'
DOUBLED_QUOTE = r'(?:^|\t) *"[^"\t]*(?:""[^"\t]*)+"(?:\t|$)'  # "a ""b"" c", which only a CSV writer makes
NEXT_JSON_ROW = re.compile(r"[^\s,]")
FILE_KEY = uuid.uuid4().hex  # marks bytes or an image in the JSON text of a function's row
Row = dict[str, Any]
JsonRow = tuple[Row, str]  # a row, and its JSON text


class SpelledFloat(float):
    """A number such as 1.50, which computes as a float and prints as it was written."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __repr__(self) -> str:
        return self.spelling


def _parse_float(text: str) -> float:
    return float(text) if repr(float(text)) == text else SpelledFloat(text)


JSON = json.JSONDecoder(parse_float=_parse_float, strict=False)


def load(settings: Source, section: str, expected: Sequence[str] = ()) -> Dataset | DatasetDict:
    """What `settings` of the section "data" or "eval" name: a DatasetDict if that has splits of its own.

    splits.py chooses the rows. The `expected` columns tell a CSV file's header from a title above it.
    """
    path = settings.path
    if not path:
        raise UserError(f'{section}.path is not set. Name a file, a folder, a hub dataset or "file.py:function".')
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # what it logs as an error it also raises
    if path.startswith(gym.PREFIX):
        if settings.subset:
            raise UserError(f"{path} has no subsets. Remove subset, and give the task's settings as kwargs.")
        split = split_name(settings, section, ("train", "test"))
        found = DatasetDict({split: _store(_function_rows(gym.rows(path, settings.kwargs, split), path))})
    elif path.startswith(pickling.PREFIX) or (".py:" in path and not os.path.exists(expanded(path))):
        found = _call(settings, section)
    elif settings.kwargs:
        raise UserError(f"{path} is no function or reasoning-gym task, so it takes no kwargs. Remove them.")
    else:
        try:
            found = _open(settings, section, expected)
        except UserError:
            raise
        except Exception as error:  # the readers behind `datasets` share no error type
            raise UserError(f'Cannot load {section}.path "{path}" ({brief(error)}).') from None
    return found


def expanded(path: str) -> Path:
    """With the home folder for ~. Path.expanduser raises on a name such as ~old.csv."""
    return Path(os.path.expanduser(path))


def rows(dataset: Dataset, indices: Sequence[int], batch_size: int = FEW_ROWS) -> Iterator[tuple[int, Row]]:
    """Each index with its row. `datasets` is many times faster if it is asked for rows in batches."""
    for first in range(0, len(indices), batch_size):
        batch = indices[first : first + batch_size]
        yield from zip(batch, dataset.__getitems__(batch), strict=True)


def get_cell(row: Row, column: str) -> Any:
    """None if there is no such column. "a.b" may be a key of the dicts in column a."""
    if column in row:
        return row[column]
    outer, _, key = column.partition(".")
    return row[outer].get(key) if isinstance(row.get(outer), dict) else None


def as_text(value: Any) -> str:
    """A cell as text that parquet can hold: text as it is, all else as JSON. It is the same in every process."""
    if not isinstance(value, str):
        try:
            value = json.dumps(value, ensure_ascii=False, sort_keys=True, default=_plain)
        except (TypeError, ValueError):  # keys that JSON does not have
            value = str(value)
    return value.encode(errors="backslashreplace").decode()  # half a surrogate pair has no UTF-8


def _plain(value: Any) -> Any:
    if isinstance(value, images.Unopened):
        return f"image {hashlib.sha256(value.file).hexdigest()[:16]}"
    if isinstance(value, set | frozenset):
        return sorted(map(as_text, value))
    if hasattr(value, "tolist"):  # numpy's and torch's
        return value.tolist()
    return type(value).__name__ if " at 0x" in str(value) else str(value)  # an address differs between processes


def digest(dataset: Dataset) -> str:
    """Of every cell of every row."""
    hashed = hashlib.sha256()
    for _, row in rows(dataset, range(len(dataset)), 100):
        hashed.update(as_text(row).encode())
    return hashed.hexdigest()


def split_name(settings: Source, section: str, names: Iterable[str] | None = None) -> str:
    """The split that is asked for, without its slice. It must be one of `names`, if there are any."""
    split = settings.split.partition("[")[0].strip() or ("train" if section == "data" else "test")
    if names is not None and split not in names:
        raise UserError(
            f'{settings.path} has no split "{split}". Its splits: {", ".join(names):.200}. Set {section}.split.'
        )
    return split


def _store(rows: Iterator[JsonRow], decoder: json.JSONDecoder = JSON) -> Dataset:
    """A dataset over a memory-mapped file of the rows' JSON texts.

    Every column is a view of those same texts. A transform parses them when rows are read, and picks out the values.
    """
    merged: Row = {}  # has the keys of all rows
    schema = pa.schema({"json": pa.large_string()})
    with tempfile.NamedTemporaryFile(prefix="flatgrpo-rows-") as file:  # the mapping outlives the name
        with pa.ipc.new_stream(file.name, schema) as writer:
            while batch := list(islice(rows, 256)):
                for row, _ in batch:
                    merged |= row
                writer.write_batch(pa.record_batch([[text for _, text in batch]], schema=schema))
        texts = pa.ipc.open_stream(pa.memory_map(file.name)).read_all()["json"]

    def parse(batch: dict[str, list[str]]) -> dict[str, list[Any]]:
        parsed = decoder.decode(f"[{','.join(next(iter(batch.values())))}]")
        return {name: [row.get(name) for row in parsed] for name in batch}

    return Dataset(pa.table(dict.fromkeys(merged, texts)), fingerprint=uuid.uuid4().hex).with_transform(parse)


# Functions


def _call(settings: Source, section: str) -> Dataset | DatasetDict:
    """The rows that a user's function returns."""
    function = load_function(settings.path, f"{section}.path")
    signature = inspect.signature(function, follow_wrapped=False)
    split, kwargs = split_name(settings, section), dict(settings.kwargs)
    takes_split = "split" in signature.parameters
    if takes_split and (
        settings.split.partition("[")[0] or signature.parameters["split"].default in (signature.empty, "train")
    ):
        kwargs.setdefault("split", split)
        if settings.split and kwargs["split"] != split:
            raise UserError(f'{section}.split is "{split}", but its kwargs have another split. Remove one of them.')
    try:
        signature.bind(**kwargs)
    except TypeError as error:
        raise UserError(f"{settings.path}{signature} cannot be called ({error}). Fix its kwargs.") from None
    made = function(**kwargs)
    if not isinstance(made, Dataset | DatasetDict):
        made = _store(_function_rows(made, settings.path), json.JSONDecoder(object_hook=_from_json))
    return DatasetDict({split: made}) if takes_split and isinstance(made, Dataset) else made


def _function_rows(made: Any, spec: str) -> Iterator[JsonRow]:
    for number, row in enumerate(made if isinstance(made, Iterable) else [made], 1):
        try:
            named = {str(name): value for name, value in row.items()}
            yield named, json.dumps(named, default=_as_json)
        except (TypeError, AttributeError, ValueError):
            raise UserError(
                f"{spec}, row {number} is {row!r:.80}. "
                "Return dicts of text, numbers, images, lists and dicts, or a Dataset."
            ) from None


def _as_json(value: Any) -> Any:
    """For what a function may return and JSON does not have: a path, an image, bytes or an array."""
    match value:
        case Path():
            return str(value)
        case Image.Image():
            return _as_json(images.encoded(value)) | {"is_image": True}
        case bytes():
            return {FILE_KEY: base64.b64encode(value).decode()}
    return value.tolist()


def _from_json(value: Row) -> Any:
    if FILE_KEY not in value:
        return value
    file = base64.b64decode(value[FILE_KEY])
    return images.Unopened(file) if "is_image" in value else file


# Files, folders and the hub


def _open(settings: Source, section: str, expected: Sequence[str]) -> Dataset | DatasetDict:
    path = expanded(settings.path).absolute()
    suffix = path.suffix.lower()
    if not path.exists():
        if suffix in (*TEXT_TYPES, ".parquet", ".py") or settings.path.startswith((".", "/", "~")):
            raise UserError(f"There is no file {path}. Check {section}.path.")
        return datasets.load_dataset(settings.path, settings.subset or None)
    if path.is_dir():
        path = path.resolve()
        if unreadable := next(path.rglob("*::*"), None):
            raise UserError(f'The library `datasets` would take {unreadable} for a URL. Rename it without "::".')
    elif suffix in TEXT_TYPES:
        return _store(_text_rows([path], expected))
    elif suffix != ".parquet":
        raise UserError(f'{section}.path is "{path}". Use {", ".join(TEXT_TYPES)}, .parquet, or "file.py:function".')

    # `datasets` reads a path with *, ?, [ or :: as a pattern or a URL, so we show it links under a plain name instead.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "flatgrpo").resolve()
        folder.mkdir()
        if path.is_file():
            (folder / "train.parquet").symlink_to(path)
            return _cached(datasets.load_dataset_builder(str(folder), cache_dir=scratch), [path])["train"]
        if re.search(r"[*?[]|::", str(path)):
            shutil.copytree(path, folder, copy_function=os.symlink, dirs_exist_ok=True)
        else:
            folder = path
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return datasets.load_from_disk(folder)

        builder = datasets.load_dataset_builder(str(folder), settings.subset or None)
        # It tells by their names which files are in which split.
        splits = {str(name): files for name, files in builder.config.data_files.items()}
        split = "train" if [*splits] == ["train"] else split_name(settings, section, splits)  # a column may divide that
        files = [path / os.path.relpath(file, folder) for file in splits[split]]
        if all(file.suffix.lower() in TEXT_TYPES for file in files):
            return DatasetDict({split: _store(_text_rows(files, expected))})
        return _cached(builder, [*map(Path, chain(*splits.values())), *path.glob("README.md")])


def _cached(builder: datasets.DatasetBuilder, files: list[Path]) -> DatasetDict:
    """One memory-mapped copy for all processes. `datasets` would key it on the mtime alone, which `cp -p` keeps."""
    stamps = [(file.resolve(), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    key = hashlib.sha256(f"{builder.dataset_name} {builder.config.name} {stamps!a}".encode()).hexdigest()
    builder.download_and_prepare(os.path.abspath(f"{datasets.config.HF_DATASETS_CACHE}/flatgrpo/{key[:32]}"))
    return builder.as_dataset()


def _text_rows(paths: list[Path], expected: Sequence[str]) -> Iterator[JsonRow]:
    for path in paths:
        with open(path, encoding="utf-8-sig") as file:
            try:
                if path.suffix.lower() in (".csv", ".tsv"):
                    table = CsvFile(file, path, expected)
                    for _, row in table.rows(table.is_quoted()):
                        yield row, json.dumps(row)
                else:
                    yield from _json_lines(file, path)
            except UnicodeDecodeError:
                raise UserError(f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in Excel).') from None


def _json_lines(file: TextIO, path: Path) -> Iterator[JsonRow]:
    """One object a line. From the first line that is something else, the rest of the file is read whole."""
    for lines_above, text in enumerate(file):
        try:
            row = JSON.decode(text)
        except json.JSONDecodeError:
            row = None
        if isinstance(row, dict):
            yield row, text
        elif text.strip():  # the line breaks keep the line numbers of errors right
            yield from _json_objects("\n" * lines_above + text + file.read(), path)


def _json_objects(text: str, path: Path) -> Iterator[JsonRow]:
    """A list of objects, or objects one after another."""
    end = 0
    if text.lstrip().startswith("["):
        if not text.rstrip().endswith("]"):
            raise UserError(f'{path} opens a list with "[" and does not end with "]". Is the file complete?')
        text, end = text.rpartition("]")[0], text.index("[") + 1
    while found := NEXT_JSON_ROW.search(text, end):
        start = found.start()
        try:
            if found[0] != "{":
                raise json.JSONDecodeError("Expecting an object", text, start)
            row, end = JSON.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {error.lineno}, column {error.colno}: {error.msg}, at {text[error.pos :][:30]!r}. "
                'Write each row as a JSON object, such as {"prompt": "..."}, without comments.'
            ) from None
        yield row, text[start:end]


class CsvFile:
    """A CSV or TSV file as people save it. Every cell stays text: 007, 1.50 and NA are answers, not numbers or gaps."""

    def __init__(self, file: TextIO, path: Path, expected: Sequence[str]) -> None:
        """Find the header and its separator. It is the first line to name an expected column, or else the first."""
        csv.field_size_limit(2**31 - 1)
        self.file, self.path = file, path
        self.expected = set(map(str.lower, expected))
        separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",\t;|"
        candidates = []
        for lines_above, line in enumerate(islice(file, TITLE_LINES)):
            if line.strip(f' \n"{separators}'):
                unquoted = re.sub(r'"[^"]*"', "x", line)
                separator = max(separators, key=unquoted.count)
                is_title = self.expected.isdisjoint(map(_as_name, line.split(separator)))
                candidates.append((is_title, lines_above, separator, f"{separator} " in unquoted))
        # If `spaced`, a space belongs to the separator, as in "prompt, answer".
        _, self.lines_above, self.separator, self.spaced = min(candidates, default=(True, 0, ",", False))

    def is_quoted(self) -> bool:
        """Whether quotes are CSV quoting, as pandas and Excel write it. In a TSV file that was typed, they are text."""
        if self.separator != "\t" or not self._has(OPENING_QUOTE):
            return True
        header = next(self._lines())
        if header.startswith('"') or self._has(DOUBLED_QUOTE):
            return True
        with_quoting = self._first_lines(quoted=True)
        joined = self._first_lines(quoted=False) - with_quoting  # rows of their own only if quotes are text
        if not joined:
            return True
        if not with_quoting:
            return False
        doubt = f"{self.path}, line {min(joined)} may be a row, or may go on from the line above it within quotes."
        if "\t" not in header:  # in one column, every line break that pandas quotes looks like this
            log(f"{doubt} Such lines are read as one row.")
            return True
        raise UserError(
            f"{doubt} If it is a row, put quotes around each cell that holds a quote, and double the quotes inside it. "
            "If it goes on, put quotes around the header's names too (quoting=csv.QUOTE_ALL in pandas)."
        )

    def rows(self, quoted: bool) -> Iterator[tuple[int, Row]]:
        """Each row with the number of its first line."""
        records = self._records(quoted)
        line, header = next(records, (0, []))
        names = list(map(str.strip, header))
        for name in names:
            if name and names.count(name) > 1:
                raise UserError(f'{self.path}, line {line}: the header has two columns called "{name}". Rename one.')
        while names and not names[-1]:
            names.pop()
        known = set(map(_as_name, names)) - {""}
        for line, cells in records:
            if not known.isdisjoint(map(_as_name, cells)) and self._is_header(cells, known):
                if list(map(_as_name, cells)) == list(map(_as_name, header)):  # files that were joined repeat it
                    continue
                raise UserError(
                    f"{self.path}, line {line}: {cells!r:.200} looks like a second header, unlike the first, "
                    f"{header!r:.200}. If files were joined, give them the same columns in the same order, and remove "
                    "this line. If it is a row, rename the columns."
                )
            if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
                cause = f"it has {len(cells)} cells, but the header ({', '.join(names)}) has {len(names)}"
                raise self._bad_row(line, cause)
            yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}

    def _is_header(self, cells: list[str], known: set[str]) -> bool:
        """Sharing some names is not enough: under question,A,B,answer a row may well hold A and B."""
        names = list(filter(None, map(_as_name, cells)))
        shared, expected = known.intersection(names), known & self.expected
        return len(shared) in (len(names), len(known)) or (len(shared) > 1 and bool(expected) and expected <= shared)

    def _records(self, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        """The number of the first line of each record that is not empty, and its cells."""
        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = csv.reader(
            self._lines(), delimiter=self.separator, skipinitialspace=self.spaced, quoting=quoting, strict=True
        )
        line = self.lines_above + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = self.lines_above + reader.line_num + 1
        except csv.Error as error:
            raise self._bad_row(line, f"its quotes do not pair up ({error})") from None

    def _bad_row(self, line: int, cause: str) -> UserError:
        return UserError(
            f"{self.path}, line {line}: {cause}. Remove lines that are not rows, put quotes around a cell that holds "
            f"{self.separator!r} or a quote, and double the quotes inside it."
        )

    def _first_lines(self, quoted: bool) -> set[int]:
        """Those of all rows, or none if the file cannot be read this way."""
        try:
            return {line for line, _ in self.rows(quoted)}
        except UserError:
            return set()

    def _has(self, quotes: str) -> bool:
        return any('"' in line and re.search(quotes, line) for line in self._lines())

    def _lines(self) -> Iterator[str]:
        """From the header on."""
        self.file.seek(0)
        return islice(self.file, self.lines_above, None)


def _as_name(cell: str) -> str:
    return cell.strip().strip('\ufeff" ').lower()
