"""TRANSITION. What each row of a step was trained with, for the report and for whoever asks later. See docs/formats.md."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from flatgrpo.errors import UserError, brief
from flatgrpo.files import atomic, step_name
from flatgrpo.summaries import Summary


def path(output_dir: Path, step: int) -> Path:
    return output_dir / "trained" / step_name(step) / "rows.parquet"


from flatgrpo.rollouts import trained_table as table  # noqa


def write(output_dir: Path, step: int, used: pa.Table) -> None:
    with atomic(path(output_dir, step)) as temporary, temporary.open("wb") as file:
        pq.write_table(used, file)


def restore(output_dir: Path, step: int, rows: list[Summary]) -> bool:
    """Give the rows their stored advantages and terms. False if the step has no record."""
    if not (file := path(output_dir, step)).exists():
        return False
    try:
        with pq.ParquetFile(file.absolute()) as opened:
            stored: list[dict[str, Any]] = opened.read().to_pylist()
    except pa.ArrowException as error:
        raise UserError(f"Cannot read {file} ({brief(error)}). Move it away to compute the advantages anew.") from None
    if len(stored) != len(rows):
        raise UserError(f"This step trained on {len(stored)} rows, and its rollout files now hold {len(rows)}.")
    for row, used in zip(rows, stored, strict=True):
        row.sample.columns.pop("advantages", None)
        if values := used.pop("advantages"):
            row.sample.columns["advantages"] = values[0] if len(values) == 1 else np.array(values)
        terms = [name.removeprefix("tokens_") for name in used if name.startswith("tokens_")]
        row.sample.terms = {term: (used[f"tokens_{term}"], used[f"weight_{term}"]) for term in terms}
    return True
