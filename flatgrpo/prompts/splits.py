"""Which rows `data.split` or `eval.split` stands for. A split is honoured or refused, never ignored."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from datasets import Dataset, DatasetDict, ReadInstruction

from flatgrpo.config import Source
from flatgrpo.errors import UserError
from flatgrpo.prompts.tables import split_name


def choose(found: Dataset | DatasetDict, settings: Source, section: str) -> tuple[Dataset, Sequence[int]]:
    """A dataset of those that `tables.load` has found, and its rows that are in the split."""
    dataset, is_divided = found, False
    if isinstance(found, DatasetDict):
        # `datasets` calls all rows "train" if it knows of no splits. A column may still divide them.
        is_divided = not ([*found] == ["train"] and _split_column(found["train"]))
        dataset = found[split_name(settings, section, found) if is_divided else "train"]
    rows = np.arange(len(dataset))
    if len(dataset) and not is_divided:
        rows = rows[_in_split(dataset, settings, section)]

    if "[" in settings.split:
        piece = settings.split[settings.split.index("[") :].replace(" ", "")
        try:
            (span,) = ReadInstruction.from_spec(f"rows{piece}").to_absolute({"rows": len(rows)})
        except (ValueError, AssertionError):
            raise UserError(f'{section}.split is "{settings.split}". Write one slice, as in "train[:90%]".') from None
        rows = rows[span.from_ : span.to]
    if not len(rows):
        within = f' in the split "{settings.split}"' if settings.split else ""
        raise UserError(f"{settings.path} has no rows{within}. Check {section}.{'split' if within else 'path'}.")
    return dataset, rows.tolist()


def _split_column(dataset: Dataset) -> str:
    return next((name for name in dataset.column_names if name.strip().lower() == "split"), "")


def _in_split(dataset: Dataset, settings: Source, section: str) -> np.ndarray:
    """[rows] a mask of those in the wanted split, by a column named "split". Without one, all rows are one split."""
    wanted, is_named = split_name(settings, section), bool(settings.split.partition("[")[0])
    column = _split_column(dataset)
    if column:
        batches = dataset.select_columns([column]).iter(1000)
        as_name = getattr(dataset.features[column], "int2str", str)  # a ClassLabel holds numbers
        cells = [as_name(cell).strip().lower() for batch in batches for cell in batch[column]]
        names = dict.fromkeys(cells)
        # If no split is named, the column counts only if it has several values, with "train" or "test" among them.
        if is_named or (len(names) > 1 and names.keys() & {"train", "test"}):
            if wanted.lower() not in names:
                split_name(settings, section, names)
            return np.array(cells) == wanted.lower()
    elif wanted not in ("train", split_name(Source(), section), *re.split(r"[\W_]", Path(settings.path).name)):
        raise UserError(
            f'{settings.path} has no splits, so none is "{wanted}". Remove {section}.split, give the rows a column '
            '"split", or name a slice such as "train[90%:]".'
        )
    return np.ones(len(dataset), bool)
