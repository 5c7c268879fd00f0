"""Open what `data.path` or `eval.path` names as a `datasets.Dataset`: a file, a folder, a hub name or a function."""

import csv
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, DatasetDict, Features, Value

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
    if suffix in (".jsonl", ".json"):
        return Dataset.from_json(str(path))
    # Every cell stays text: 007, 1.50 and NA are answers, not numbers or gaps.
    separator = "\t" if suffix == ".tsv" else ","
    with open(path, encoding="utf-8-sig", newline="") as file:
        names = next(row for row in csv.reader(file, delimiter=separator) if row)
    features = Features({name: Value("string") for name in names})
    return Dataset.from_csv(str(path), features=features, sep=separator, na_filter=False, index_col=False)
