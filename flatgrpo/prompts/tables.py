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
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict
from PIL import Image

from flatgrpo import images, pickling
from flatgrpo.config import Source
from flatgrpo.errors import UserError, brief
from flatgrpo.prompts import text_files
from flatgrpo.prompts.text_files import JsonRow
from flatgrpo.rewards import gym
from flatgrpo.user_code import load_function

FILE_TYPES = (*text_files.SUFFIXES, ".parquet")
DIGEST_ROWS, DIGEST_BATCH = 1000, 25
NOT_LITERAL = re.compile(r"[*?[]|::")  # in a path, `datasets` reads these as a pattern or a chain of URLs
COLONS = "\uf03a\uf03a"  # stands for :: in a link's name
FILE_KEY = uuid.uuid4().hex  # marks bytes or an image in the JSON text of a function's row
Row = dict[str, Any]


def load(settings: Source, section: str, expected: Sequence[str] = ()) -> Dataset:
    """The rows that `settings` of the section "data" or "eval" name. For `expected`, see `text_files.read`."""
    path = settings.path
    if not path:
        raise UserError(f'{section}.path is not set. Name a file, a folder, a hub dataset or "file.py:function".')
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # what it logs as an error it also raises
    found: Any
    if path.startswith(gym.PREFIX):
        if settings.subset:
            raise UserError(f"{path} has no subsets. Remove subset, and give the task's settings as kwargs.")
        split = _split({"train": "train", "test": "test"}, settings, section)
        found = _store(_function_rows(gym.rows(path, settings.kwargs, split), path))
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
    if isinstance(found, DatasetDict):
        found = _split(found, settings, section)
    if len(found) == 0:
        raise UserError(f"{path} has no rows. Check {section}.path.")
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


def digest(dataset: Dataset) -> str:
    """The hash of the JSON text [number of rows, {column: cells}], with up to 1,000 rows at even distances.

    Stored runs hold it, so these bytes must not change. Rows may hold images, so the text is never in memory whole.
    """
    chosen = np.linspace(0, len(dataset) - 1, min(len(dataset), DIGEST_ROWS)).astype(int).tolist()
    hashed = hashlib.sha256(f"[{len(dataset)}, {{".encode())
    pieces = defaultdict(list)  # for each column, where the text of each batch lies in the file
    with tempfile.TemporaryFile() as file:
        for first in range(0, len(chosen), DIGEST_BATCH):
            for name, cells in dataset[chosen[first : first + DIGEST_BATCH]].items():
                text = json.dumps(cells, default=_stand_in, sort_keys=True)
                if text.startswith("["):
                    opening = ", " if first else "["
                    closing = "" if first + DIGEST_BATCH < len(chosen) else "]"
                    text = opening + text[1:-1] + closing
                elif first:  # a dataset with a numpy or torch format gives arrays, for which one type name stands
                    continue
                pieces[name].append((file.tell(), file.write(text.encode())))
        for place, name in enumerate(sorted(pieces)):
            hashed.update(f"{', ' if place else ''}{json.dumps(name)}: ".encode())
            for start, size in pieces[name]:
                file.seek(start)
                hashed.update(file.read(size))
    hashed.update(b"}]")
    return hashed.hexdigest()


def _stand_in(value: Any) -> str:
    return hashlib.sha256(value.file).hexdigest() if isinstance(value, images.Unopened) else type(value).__name__


def _split(splits: dict[str, Any], settings: Source, section: str) -> Any:
    split = settings.split or ("train" if section == "data" else "test")
    if split not in splits:
        names = ", ".join(map(str, splits))
        raise UserError(f'{settings.path} has no split "{split}". Its splits: {names}. Set {section}.split.')
    return splits[split]


def _call(settings: Source, section: str) -> Dataset | DatasetDict:
    """The rows that a user's function returns."""
    function = load_function(settings.path, f"{section}.path")
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        signature.bind(**settings.kwargs)
    except TypeError as error:
        raise UserError(f"{settings.path}{signature} cannot be called ({error}). Fix its kwargs.") from None
    made = function(**settings.kwargs)
    if isinstance(made, Dataset | DatasetDict):
        return made
    return _store(_function_rows(made, settings.path), json.JSONDecoder(object_hook=_from_json))


def _open(settings: Source, section: str, expected: Sequence[str]) -> Any:
    """A file, a folder or a hub dataset."""
    path = expanded(settings.path)
    suffix = path.suffix.lower()
    if path.is_dir():
        return _open_folder(path.resolve(), settings, section, expected)
    if not path.exists():
        if suffix in (*FILE_TYPES, ".py") or settings.path.startswith((".", "/", "~")):
            raise UserError(f"There is no file {path.resolve()}. Check {section}.path.")
        return datasets.load_dataset(settings.path, settings.subset or None)
    if suffix in text_files.SUFFIXES:
        return _store(text_files.read(path, expected))
    if suffix != ".parquet":
        raise UserError(f'{section}.path is "{path}". Use {", ".join(FILE_TYPES)}, or "file.py:function".')
    with _links({"train.parquet": path.resolve()}) as folder:
        return _cached(datasets.load_dataset_builder(str(folder), cache_dir=str(folder.parent)), [path])["train"]


def _open_folder(path: Path, settings: Source, section: str, expected: Sequence[str]) -> Any:
    """What `save_to_disk` wrote, or files that are named by split. `datasets` tells which file is in which split."""
    with ExitStack() as stack:
        folder, scratch = path, None
        if NOT_LITERAL.search(str(path)) or any(path.rglob("*::*")):
            inside = (file for file in path.rglob("*") if file.is_symlink() or not file.is_dir())
            folder = stack.enter_context(_links({str(x.relative_to(path)).replace("::", COLONS): x for x in inside}))
            scratch = str(folder.parent)
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return datasets.load_from_disk(folder)
        builder = datasets.load_dataset_builder(str(folder), settings.subset or None, cache_dir=scratch)
        splits = {  # with the files' real names, for messages
            split: [Path(file.replace(str(folder), str(path), 1).replace(COLONS, "::")) for file in files]
            for split, files in builder.config.data_files.items()
        }
        files = _split(splits, settings, section)
        if all(file.suffix.lower() in text_files.SUFFIXES for file in files):
            return _store(row for file in files for row in text_files.read(file, expected))
        return _cached(builder, [*chain(*splits.values()), *path.glob("README.md")])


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
    stats = [(str(file.resolve()), file.stat()) for file in files]
    stamps = [(name, stat.st_size, stat.st_mtime, stat.st_ctime) for name, stat in stats]
    key = hashlib.sha256(json.dumps([builder.dataset_name, builder.config.name, stamps]).encode()).hexdigest()
    builder.download_and_prepare(str(Path(datasets.config.HF_DATASETS_CACHE, "flatgrpo", key[:32]).absolute()))
    return builder.as_dataset()


def _store(rows: Iterator[JsonRow], decoder: json.JSONDecoder = text_files.JSON) -> Dataset:
    """A dataset over a memory-mapped file of the rows' JSON texts.

    Every column is a view of those same texts. A transform parses them when rows are read, and picks out the values.
    """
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
    """For what a function may return and JSON does not have: a path, bytes, an image or an array."""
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
