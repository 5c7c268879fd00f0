"""Open what `data.path` or `eval.path` names as a `datasets.Dataset`: a file, folder, hub name, function or task.

Arrow gives a column one type, which would turn 007 into 7, 1.50 into 1.5 and 2024-03-01 into a time. So rows that
come as text stay text, in a memory-mapped file, and each is parsed when it is read.
"""

import base64
import hashlib
import inspect
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict
from PIL import Image

from flatgrpo import images, pickling as handed
from flatgrpo.config import Source
from flatgrpo.errors import UserError, brief
from flatgrpo.prompts import delimited
from flatgrpo.rewards import gym
from flatgrpo.user_code import load_function

TEXT_TYPES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
FILE_TYPES = (*TEXT_TYPES, ".parquet")
TITLE_LINES = 20  # how far down a CSV file's header may be
BETWEEN_ROWS = re.compile(r"[\s,]*")
NOT_LITERAL = re.compile(r"[*?[]|::")  # in a path, `datasets` reads these as a pattern or a chain of URLs
COLONS = "\uf03a\uf03a"  # stands for :: in a link's name
FILE_KEY = uuid.uuid4().hex  # marks bytes or an image in the JSON text of a function's row
Row = dict[str, Any]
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
    found: Any
    if source.path.startswith(gym.PREFIX):
        found = _store(_function_rows(_gym_rows(source, section), source.path))
    elif source.path.startswith(handed.PREFIX) or (
        ".py:" in source.path and not os.path.exists(os.path.expanduser(source.path))
    ):
        found = _call(source, section)
        if not isinstance(found, Dataset | DatasetDict):
            found = _store(_function_rows(found, source.path), json.JSONDecoder(object_hook=_from_json))
    elif source.kwargs:
        raise UserError(f"{source.path} is no function or reasoning-gym task, so it takes no kwargs. Remove them.")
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


def expanded(path: str) -> Path:
    """With the home folder for ~. Path.expanduser raises on a name such as ~old.csv."""
    return Path(os.path.expanduser(path))


def rows(dataset: Dataset, indices: Sequence[int], batch_size: int) -> Iterator[tuple[int, Row]]:
    """Each index with its row. `datasets` is many times faster if it is asked for rows in batches."""
    for first in range(0, len(indices), batch_size):
        batch = indices[first : first + batch_size]
        table = dataset[batch]
        for index, cells in zip(batch, zip(*table.values(), strict=True), strict=True):
            yield index, dict(zip(table, cells))  # noqa: B905


def get_cell(row: Row, column: str | None) -> Any:
    """None if there is no such column. "a.b" may be a key of the dicts in column a."""
    if not column:
        return None
    if column in row:
        return row[column]
    outer, _, key = column.partition(".")
    return (row[outer] or {}).get(key)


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
        return f"image {_stand_in(value)[:16]}"
    if isinstance(value, set | frozenset):
        return sorted(map(as_text, value))
    if hasattr(value, "tolist"):  # numpy's and torch's
        return value.tolist()
    return type(value).__name__ if " at 0x" in str(value) else str(value)  # an address differs between processes


# TRANSITION: use Source.no_column
def no_column(path: str, dataset: Dataset, name: str, way_out: str) -> UserError:
    if set(dataset.column_names) <= {"image", "label"}:  # all that `datasets` makes of a folder of images
        files = (file for file in Path(os.path.expanduser(path)).glob("*") if file.suffix.lower() in FILE_TYPES)
        if file := min((file for file in files if file.name not in ("state.json", "dataset_info.json")), default=None):
            way_out = f"It was read as a folder of images. Name the file with the rows, such as {file}, as the path."
    return UserError(f'{path} has no column "{name}". Its columns: {", ".join(dataset.column_names)}. {way_out}')


def digest(dataset: Dataset) -> str:
    """Of the number of rows, and up to 1,000 of them at even distances, as the JSON text [number, {column: cells}]."""
    chosen = np.linspace(0, len(dataset) - 1, min(len(dataset), 1000)).astype(int).tolist()
    pieces: dict[str, list[tuple[int, int]]] = {}  # where each column's text lies in the file
    with tempfile.TemporaryFile() as file:  # rows may hold images, so few are in memory at a time
        for first in range(0, len(chosen), 25):
            for name, cells in dataset[chosen[first : first + 25]].items():
                text = json.dumps(cells, default=_stand_in, sort_keys=True)
                if text.startswith("["):
                    text = (", " if first else "[") + text[1:-1] + "]" * (first + 25 >= len(chosen))
                elif first:  # an array, for which one name stands
                    continue
                pieces.setdefault(name, []).append((file.tell(), file.write(text.encode())))
        hashed = hashlib.sha256(f"[{len(dataset)}, {{".encode())
        for place, name in enumerate(sorted(pieces)):
            hashed.update(f"{', ' * bool(place)}{json.dumps(name)}: ".encode())
            for start, size in pieces[name]:
                file.seek(start)
                hashed.update(file.read(size))
    hashed.update(b"}]")
    return hashed.hexdigest()


def _stand_in(value: Any) -> str:
    return hashlib.sha256(value.file).hexdigest() if isinstance(value, images.Unopened) else type(value).__name__


def _gym_rows(source: Source, section: str) -> list[dict[str, Any]]:
    if source.subset:
        raise UserError(f"{source.path} has no subsets. Remove subset, and give the task's settings as kwargs.")
    return gym.rows(source.path, source.kwargs, _split({"train": "train", "test": "test"}, source, section))


def _call(source: Source, section: str) -> Any:
    function = load_function(source.path, f"{section}.path")
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        signature.bind(**source.kwargs)
    except TypeError as error:
        raise UserError(f"{source.path}{signature} cannot be called ({error}). Fix its kwargs.") from None
    return function(**source.kwargs)


def _split(splits: dict[str, Any], source: Source, section: str) -> Any:
    split = source.split or ("train" if section == "data" else "test")
    if split not in splits:
        names = ", ".join(map(str, splits))
        raise UserError(f'{source.path} has no split "{split}". Its splits: {names}. Set {section}.split.')
    return splits[split]


def _open(source: Source, section: str, expected: Sequence[str]) -> Any:
    path = Path(os.path.expanduser(source.path))  # Path.expanduser raises on a name such as ~old.csv
    suffix = path.suffix.lower()
    if path.is_dir():
        return _open_folder(path.resolve(), source, section, expected)
    if not path.exists():
        if suffix in (*FILE_TYPES, ".py") or source.path.startswith((".", "/", "~")):
            raise UserError(f"There is no file {path.resolve()}. Check {section}.path.")
        return datasets.load_dataset(source.path, source.subset or None)
    if suffix not in FILE_TYPES:
        raise UserError(f'{section}.path is "{path}". Use {", ".join(FILE_TYPES)}, or "file.py:function".')
    if suffix in TEXT_TYPES:
        return _store(_file_rows(path, expected))
    with _links({"train.parquet": path.resolve()}) as folder:
        return _cached(datasets.load_dataset_builder(str(folder), cache_dir=str(folder.parent)), [path])["train"]


def _open_folder(path: Path, source: Source, section: str, expected: Sequence[str]) -> Any:
    with _literal(path) as folder:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return datasets.load_from_disk(folder)
        scratch = None if folder == path else str(folder.parent)
        builder = datasets.load_dataset_builder(str(folder), source.subset or None, cache_dir=scratch)
        splits = {
            split: [Path(file.replace(str(folder), str(path), 1).replace(COLONS, "::")) for file in files]
            for split, files in builder.config.data_files.items()
        }
        files = _split(splits, source, section)
        if all(file.suffix.lower() in TEXT_TYPES for file in files):
            return _store(chain.from_iterable(_file_rows(file, expected) for file in files))
        return _cached(builder, [*chain(*splits.values()), *path.glob("README.md")])


@contextmanager
def _literal(folder: Path) -> Iterator[Path]:
    """The folder, or a stand-in for it if `datasets` would not take its name as it is."""
    if not (NOT_LITERAL.search(str(folder)) or any(folder.rglob("*::*"))):
        yield folder
        return
    files = (file for file in folder.rglob("*") if file.is_symlink() or not file.is_dir())
    with _links({str(file.relative_to(folder)).replace("::", COLONS): file for file in files}) as links:
        yield links


@contextmanager
def _links(targets: dict[str, Path]) -> Iterator[Path]:
    """A plainly named folder of links, alone in a temporary one. `datasets` has no way to escape a name."""
    temporary = os.path.realpath(tempfile.gettempdir())
    with tempfile.TemporaryDirectory(dir="/tmp" if NOT_LITERAL.search(temporary) else temporary) as scratch:
        folder = Path(scratch).resolve() / "flatgrpo"
        folder.mkdir()
        for name, target in targets.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(target)
        yield folder


def _cached(builder: datasets.DatasetBuilder, files: list[Path]) -> DatasetDict:
    """One memory-mapped copy for all processes. `datasets` would key it on the mtime alone, which `cp -p` keeps."""
    stamps = [(str(file.resolve()), (stat := file.stat()).st_size, stat.st_mtime, stat.st_ctime) for file in files]
    key = hashlib.sha256(json.dumps([builder.dataset_name, builder.config.name, stamps]).encode()).hexdigest()
    builder.download_and_prepare(str(Path(datasets.config.HF_DATASETS_CACHE, "flatgrpo", key[:32]).absolute()))
    return builder.as_dataset()


def _store(rows: Iterator[JsonRow], decoder: json.JSONDecoder = JSON) -> Dataset:
    """Every column is a view of the same JSON texts, and picks its own value out of them."""
    names: dict[str, None] = {}
    with tempfile.NamedTemporaryFile(prefix="flatgrpo-rows-") as file:  # the mapping outlives the name
        with pa.ipc.new_stream(file.name, pa.schema({"json": pa.large_string()})) as writer:
            while batch := list(islice(rows, 256)):
                names |= dict.fromkeys(chain.from_iterable(row for row, _ in batch))
                writer.write_batch(pa.record_batch({"json": pa.array([text for _, text in batch], pa.large_string())}))
        texts = pa.ipc.open_stream(pa.memory_map(file.name)).read_all()["json"]
    keys = {name.encode(errors="backslashreplace").decode(): name for name in names}  # Arrow takes no half emoji

    def parse(batch: dict[str, list[str]]) -> dict[str, list[Any]]:
        assert batch.keys() <= keys.keys(), "these columns cannot be renamed"
        parsed = decoder.decode(f"[{','.join(next(iter(batch.values())))}]")
        return {name: [row.get(keys[name]) for row in parsed] for name in batch}

    return Dataset(pa.table(dict.fromkeys(keys, texts)), fingerprint=uuid.uuid4().hex).with_transform(parse)


def _function_rows(made: Any, spec: str) -> Iterator[JsonRow]:
    for number, row in enumerate(made if isinstance(made, Iterable) else [made], 1):
        try:
            named = {str(name): value for name, value in {**row}.items()}
            text = json.dumps(named, default=_as_json)
        except (TypeError, AttributeError, ValueError):
            raise UserError(
                f"{spec}, row {number} is {row!r:.80}. "
                "Return dicts of text, numbers, images, lists and dicts, or a Dataset."
            ) from None
        yield named, text


def _as_json(value: Any) -> Any:
    """For a path, bytes, an image or an array."""
    if isinstance(value, Path):
        return str(value)
    if not isinstance(value, bytes | Image.Image):
        return value.tolist()
    try:
        file = value if isinstance(value, bytes) else images.encoded(value)
    except OSError:  # it is a bad prompt, like any broken image
        file = b""
    return {FILE_KEY: base64.b64encode(file).decode(), "image": not isinstance(value, bytes)}


def _from_json(value: dict[str, Any]) -> Any:
    if FILE_KEY not in value:
        return value
    file = base64.b64decode(value[FILE_KEY])
    return images.Unopened(file) if value["image"] else file


def _file_rows(path: Path, expected: Sequence[str]) -> Iterator[JsonRow]:
    with open(path, encoding="utf-8-sig") as file:
        try:
            if path.suffix.lower() in (".csv", ".tsv"):
                yield from ((row, json.dumps(row)) for row in delimited.rows(file, path, expected, TITLE_LINES))
            else:
                yield from _json_rows(file, path)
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
