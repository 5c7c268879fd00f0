"""Open what `data.path` or `eval.path` names as a `datasets.Dataset`: a file, a folder, a hub name or a function."""

import csv
import json
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, DatasetDict

from config import Source
from utils import UserError, brief, load_function

FILE_TYPES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")


def load(source: Source, section: str) -> Dataset:
    if not source.path:
        raise UserError(f'{section}.path is not set. Name a file, a folder, a hub dataset or "file.py:function".')
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # what it logs as an error it also raises
    made = load_function(source.path, f"{section}.path")() if ".py:" in source.path else None
    try:
        found = _open(source, section) if ".py:" not in source.path else _from_rows(made)
    except UserError:
        raise
    except Exception as error:  # the readers behind `datasets` share no error type
        raise UserError(f'Cannot load {section}.path "{source.path}" ({brief(error)}).') from None
    if isinstance(found, DatasetDict):
        split = source.split or ("train" if section == "data" else "test")
        if split not in found:
            splits = ", ".join(map(str, found))
            raise UserError(f'{source.path} has no split "{split}". Its splits: {splits}. Set {section}.split.')
        found = found[split]
    if len(found) == 0:
        raise UserError(f"{source.path} has no rows. Check {section}.path.")
    return found


def _from_rows(made: Any) -> Dataset | DatasetDict:
    if isinstance(made, Dataset | DatasetDict):
        return made
    rows = list(made)
    names = dict.fromkeys(name for row in rows for name in row.keys())  # noqa: SIM118 (a row may be no dict)
    return Dataset.from_dict({name: [row.get(name) for row in rows] for name in names})


def _open(source: Source, section: str) -> Any:
    path = Path(source.path).expanduser()
    suffix = path.suffix.lower()
    if path.is_dir():
        saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
        return datasets.load_from_disk(path) if saved else datasets.load_dataset(str(path), source.subset or None)
    if not path.exists():
        if suffix in (*FILE_TYPES, ".py") or source.path.startswith((".", "/", "~")):
            raise UserError(f"There is no file {path.resolve()}. Check {section}.path.")
        return datasets.load_dataset(source.path, source.subset or None)
    if suffix not in FILE_TYPES:
        raise UserError(f'{section}.path is "{path}". Use {", ".join(FILE_TYPES)}, or "file.py:function".')
    if path.stat().st_size == 0:
        return []
    if suffix == ".parquet":
        return Dataset.from_parquet(str(path))
    return _open_json(path) if suffix in (".jsonl", ".json") else _open_csv(path)


def _open_json(path: Path) -> Any:
    found = Dataset.from_json(str(path))
    # Arrow takes text such as 2024-03-01 for a time. JSON has no times, so read those columns again as text.
    times = [name for name, kind in found.features.items() if getattr(kind, "dtype", "").startswith("timestamp")]
    if not times:
        return found
    text = path.read_text(encoding="utf-8-sig").strip()
    return _from_rows(json.loads(text) if text[0] == "[" else map(json.loads, filter(str.strip, text.split("\n"))))


def _open_csv(path: Path) -> Any:
    """Every cell stays text: 007, 1.50 and NA are answers, not numbers or gaps."""
    csv.field_size_limit(2**31 - 1)
    with open(path, encoding="utf-8-sig", newline="") as file:
        header = next((line for line in file if line.strip(" \t\r\n,;")), "")
        file.seek(0)
        separator = max("\t,;" if path.suffix.lower() == ".tsv" else ",\t;", key=header.count)
        # "prompt, answer" shows that the space is part of the separator. Otherwise it belongs to the text.
        reader = csv.reader(file, delimiter=separator, skipinitialspace=f"{separator} " in header, strict=True)
        filled = (cells for cells in reader if any(map(str.strip, cells)))
        names, rows = [name.strip() for name in next(filled, [])], []
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise UserError(f'{path} has two columns called "{repeated[0]}". Rename one.')
        for cells in filled:
            if len(cells) < len(names) or any(cells[len(names) :]):
                raise UserError(
                    f"{path}, line {reader.line_num} has {len(cells)} cells, but the header has {len(names)}. Put the "
                    "header on the first line, and quotes around any cell that holds the separator."
                )
            rows.append({name: cell for name, cell in zip(names, cells, strict=False) if name})
    return _from_rows(rows)
