"""One rank's samples of a step, as tensors over the tokens that the loss takes.

Axes: N the scored tokens, sample after sample; K the terms of the loss, the primary first. A slot is an index into N.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from flatgrpo.rollouts import Sample
from flatgrpo.trainer.distributed import World

ONE_CPU = World()
PROBE_EVERY, PROBE_TOKENS = 16, 16  # see `Batch.probe`


class Scores(NamedTuple):
    """What a model makes of some scored tokens."""

    logprobs: Tensor  # with top-k or top-p, normalised over the tokens that were kept, like the sampler's
    entropy: Tensor
    full_logprobs: Tensor  # normalised over the whole vocabulary, or over all that a grammar allowed


class Batch:
    """It scores the tokens that the terms take, or else those of `loss_mask`: at most `limit` of each sample."""

    def __init__(
        self,
        samples: Sequence[Sample],
        world: World = ONE_CPU,
        term_names: Sequence[str] = (),
        limit: int | None = None,
    ) -> None:
        self.samples, self.world, self.term_names = samples, world, term_names
        # For each sample, the indices of the tokens that any term needs. They may be more or fewer than `loss_mask`.
        self.scored = []
        for sample in samples:
            masks = [sample.masks[name] for name in term_names if sample.denominators.get(name)]
            self.scored.append(np.flatnonzero(np.any(masks or [sample.loss_mask], axis=0))[:limit])

        self.targets = self._per_token((sample.input_ids for sample in samples), np.int64)
        self.sample_index = self._per_token(range(len(samples)), np.int64)
        self.temperature = self._per_token(sample.temperature for sample in samples)
        self.advantages = self._per_token(sample.advantages for sample in samples)
        self.no_lag = self._per_token((sample.lag == 0 for sample in samples), bool)  # known to be on-policy
        was_sampled = self._per_token((sample.loss_mask for sample in samples), bool)
        # The sampler's, or NaN where it gave none.
        self.old_logprobs = self._per_token(sample.logprobs for sample in samples).where(was_sampled, torch.nan)
        # With top-k or top-p, the size of the support that each token was sampled from. 0 is the whole vocabulary.
        self.support_sizes: Tensor | None = None
        if any(sample.kept_counts is not None for sample in samples):
            self.support_sizes = self._per_token((s.kept_counts for s in samples), float).where(was_sampled, 0)
            self.support_sizes = self.support_sizes.nan_to_num().long()
        # With structured output, the tokens that each could have been. Every model is normalised over those.
        self.allowed_sets: list[bytes] = []
        if any(sample.allowed_sets for sample in samples):
            for sample, scored in zip(samples, self.scored, strict=True):
                self.allowed_sets += [sample.allowed_sets[i] if sample.allowed_sets else b"" for i in scored.tolist()]

        # [K, N], both 0 at the tokens that a term does not take.
        self.weights = self.advantages.new_zeros(len(term_names), len(self.targets))
        self.denominators = self.weights.long()
        for k, name in enumerate(term_names):
            denominators = (s.masks.get(name, 0) * s.denominators.get(name, 0) for s in samples)
            self.denominators[k] = self._per_token(denominators, np.int64)
            self.weights[k] = self._per_token(s.weights.get(name) for s in samples).where(self.denominators[k] > 0, 0)

        # With these, the loss can lay out a chunk's tokens without waiting for a GPU.
        self.host_sample_index, self.host_denominators = self.sample_index.cpu(), self.denominators.cpu()

        self.ref_logprobs: Tensor | None = None
        self.teacher_logprobs: Tensor | None = None
        self.start: Scores | None = None  # the policy's before the first update, which sets them

    def probe(self) -> tuple["Batch", Tensor]:
        """The first 16 scored tokens of each sample in every 16th group, and their slots in this batch."""
        groups = list(dict.fromkeys(sample.group for sample in self.samples))
        chosen = set(groups[::PROBE_EVERY])
        rows = [row for row, sample in enumerate(self.samples) if sample.group in chosen]
        part = Batch([self.samples[row] for row in rows], self.world, self.term_names, PROBE_TOKENS)
        starts = np.cumsum([0, *map(len, self.scored)])
        slots = [starts[row] + np.arange(len(scored)) for row, scored in zip(rows, part.scored, strict=True)]
        return part, torch.from_numpy(np.concatenate([np.empty(0, np.int64), *slots])).to(self.world.device)

    def _per_token(self, values: Iterable[Any], dtype: type = np.float32) -> Tensor:
        """For each sample one value, or one for each of its `input_ids` -> [N]. None becomes NaN."""
        parts: list[np.ndarray] = [
            np.broadcast_to(np.asarray(value, dtype), len(sample.input_ids))[scored]
            for value, sample, scored in zip(values, self.samples, self.scored, strict=True)
        ]
        return torch.from_numpy(np.concatenate([np.empty(0, dtype), *parts])).to(self.world.device)

    def token_table(self, truncated: bool) -> pa.Table:
        """For `train.export_tokens`, after the updates. docs/loss.md describes the columns.

        `truncated` says that the run has top-k or top-p, so that a rank with no samples has the same columns.
        """
        assert self.start is not None
        offsets = np.cumsum([0, *(len(sample.input_ids) for sample in self.samples)])
        places = self._per_token(map(np.arange, offsets[:-1], offsets[1:]), np.int64).cpu()

        def lists(values: Tensor, fill: float) -> pa.Array:  # [N], and what stands at the tokens that were not scored
            flat = torch.full([offsets[-1]], fill, dtype=values.dtype)
            flat[places] = values.cpu()
            return pa.LargeListArray.from_arrays(offsets, pa.array(flat.numpy(), from_pandas=True))  # NaN is null

        measured = {
            "logprobs": self.start.logprobs,
            "sampler_logprobs": self.old_logprobs,
            "ref_logprobs": self.ref_logprobs,
            "teacher_logprobs": self.teacher_logprobs,
            "entropy": self.start.entropy,
            "advantage": self.advantages,
            "full_logprobs": self.start.full_logprobs if truncated or self.support_sizes is not None else None,
        }
        masks = self.denominators > 0
        taken = {"overlay_mask": masks[1:].any(0), "overlay_weight": self.weights[1:].sum(0)}
        for name, mask, weight in zip(self.term_names, masks, self.weights, strict=True):
            taken |= {f"mask_{name}": mask, f"weight_{name}": weight}
        return pa.table(
            {
                "source": pa.array([sample.where for sample in self.samples], pa.string()),
                "input_ids": pa.array([sample.input_ids for sample in self.samples], pa.large_list(pa.int64())),
                **{name: lists(values, np.nan) for name, values in measured.items() if values is not None},
                **{name: lists(values, 0) for name, values in taken.items()},
            }
        )
