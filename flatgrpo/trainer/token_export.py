"""With `train.export_tokens`, write what the trainer computed for each token. docs/loss.md describes the columns."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from flatgrpo.config import Config, truncates
from flatgrpo.files import atomic, step_name
from flatgrpo.trainer.batch import Batch


def write(config: Config, step: int, rank: int, ranks: int, batch: Batch) -> None:
    """One row for each that this rank ran, after the step's updates. Entry i of a list describes token i."""
    offsets = np.cumsum([0, *(len(row.input_ids) for row in batch.rows)])
    nothing = np.empty(0, np.int64)
    scored = np.concatenate([nothing, *(row.scored + at for row, at in zip(batch.rows, offsets, strict=False))])

    def lists(flat: np.ndarray) -> pa.Array:
        return pa.LargeListArray.from_arrays(offsets, pa.array(flat, from_pandas=True))  # NaN becomes null

    def spread(values: Tensor, fill: float) -> pa.Array:  # [N], and what stands at the tokens that were not scored
        found = values.cpu().numpy()
        flat = np.full(offsets[-1], fill, found.dtype)
        flat[scored] = found
        return lists(flat)

    measured = {
        "logprobs": batch.start_logprobs,
        "sampler_logprobs": batch.old_logprobs,
        "ref_logprobs": batch.ref_logprobs,
        "teacher_logprobs": batch.teacher_logprobs,
        "entropy": batch.start_entropy,
        "advantage": batch.advantages,
    }
    if batch.kept is not None:
        measured["full_logprobs"] = batch.full_start_logprobs
    elif truncates(config.infer):  # so that a rank with no rows has the same columns
        measured["full_logprobs"] = batch.start_logprobs
    masks = batch.shares > 0
    chosen = {"overlay_mask": masks[1:].any(0), "overlay_weight": batch.weights[1:].sum(0)}
    for term, mask, weight in zip(config.loss.terms().values(), masks, batch.weights, strict=True):
        chosen |= {f"mask_{term.label()}": mask, f"weight_{term.label()}": weight}
    columns = {
        "source": pa.array([row.where for row in batch.rows], pa.string()),
        "input_ids": lists(np.concatenate([nothing, *(row.input_ids for row in batch.rows)])),
        **{name: spread(values, np.nan) for name, values in measured.items() if values is not None},
        **{name: spread(values, 0) for name, values in chosen.items()},
    }
    path = config.output_dir / "tokens" / step_name(step) / f"part-{rank:03d}-of-{ranks:03d}.parquet"
    with atomic(path) as temporary, temporary.open("wb") as file:
        pq.write_table(pa.table(columns), file)
