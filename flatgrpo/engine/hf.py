"""HF's own decoding loop and cache, for models that our attention cannot drive. It takes one context a call.

Some architectures' caches give other logits than their forward, a few only past a window. So whenever a row is the
longest yet, it is checked. If it fails, each token takes a whole forward from then on.
"""

import inspect
from collections import deque
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from flatgrpo.engine import model_runner as passes, rows
from flatgrpo.engine.rows import Answers, Completion, Row, Rules
from flatgrpo.errors import UserError, brief, log
from flatgrpo.model import lm_head as head, longrope, vision
from flatgrpo.model.vision import Picture

LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.3}  # of the mean error in a row's log-probabilities


def run(model: Any, first: list[Row], rules: Rules, answers: Answers) -> None:
    waiting, unanswered = deque(first), 0
    while waiting or unanswered:
        batch = [waiting.popleft()] if waiting else []
        while waiting and len(batch) < rules.places and _same(waiting[0], batch[0]):
            batch.append(waiting.popleft())
        if batch:
            _sample(model, batch, rules)
        answered = answers(batch, not waiting)
        unanswered += len(batch) - len(answered)
        waiting += [following for _, following in answered if following is not None]


def _same(one: Row, other: Row) -> bool:
    return one.context == other.context and one.images == other.images


def _sample(model: Any, batch: list[Row], rules: Rules) -> None:
    if not vars(model).get("flatgrpo_no_cache"):
        try:
            _generate(model, batch, rules)
            return _check(model, max(reversed(batch), key=lambda row: len(row.completion.ids)), rules)
        except (UserError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # whatever its cache trips over
            log(f"sampler: {model.name_or_path} cannot use its cache ({brief(error)}). A token takes a whole forward.")
            vars(model)["flatgrpo_no_cache"] = True
    for row in batch:
        row.completion = Completion()
        while not row.completion.finish_reason:
            _draw([row], _logits(model, row, row.context + row.completion.ids, 1), len(row.completion.ids), rules)


def _generate(model: Any, batch: list[Row], rules: Rules) -> None:
    """Nothing is padded, and HF is left no choice but the token that we drew."""
    input_ids = torch.tensor([batch[0].context], device=model.device)

    def force_our_draw(so_far: Tensor, logits: Tensor) -> Tensor:
        tokens = _draw(batch, logits, so_far.shape[1] - input_ids.shape[1], rules)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    def finished(*_: Any, **__: Any) -> Tensor:
        return torch.tensor([bool(row.completion.finish_reason) for row in batch], device=model.device)

    most = max(len(row.noise) for row in batch)
    with vision.whole_inputs(model, input_ids, _picture(batch[0])) as inputs:
        model.generate(
            **inputs,
            attention_mask=torch.ones_like(input_ids),
            generation_config=GenerationConfig(max_new_tokens=most, do_sample=True, num_return_sequences=len(batch)),
            logits_processor=LogitsProcessorList([force_our_draw]),
            stopping_criteria=StoppingCriteriaList([finished]),
        )


def _draw(batch: list[Row], logits: Tensor, index: int, rules: Rules) -> Tensor:
    """logits [rows, vocabulary] -> each row's token number `index`, which the unfinished ones take."""
    noise = np.array([row.noise[min(index, len(row.noise) - 1)] for row in batch])
    drawn = passes.draw_by_rules(logits, torch.from_numpy(noise).to(logits.device), rules)
    for row, token, logprob, *kept in zip(batch, *(x.tolist() for x in drawn), strict=True):
        if not row.completion.finish_reason:
            rows.add_token(row, token, logprob, token in rules.end_tokens, rules, *kept)
    return drawn[0]


def _check(model: Any, row: Row, rules: Rules) -> None:
    ids, checked = row.context + row.completion.ids, vars(model).get("flatgrpo_checked", 0)
    if len(ids) <= checked or len(row.completion.ids) < 2:
        return
    short = longrope.short_length(model) or 0  # tokens from before the frequencies changed are not comparable
    first = max(len(row.context), short + 1 if len(ids) > short + 1 else 0, len(ids) - 64)
    last, tensor = slice(first - len(ids), None), partial(torch.tensor, device=model.device)
    logits, kept = _logits(model, row, ids[:-1], len(ids) - first), row.completion.kept[last]
    expected, *_ = head.token_scores(
        logits, tensor(ids[last]), tensor([rules.temperature or 1.0]), tensor(kept) if kept else None
    )
    error = float((expected - tensor(row.completion.logprobs[last])).abs().mean())
    if error * min(1.0, rules.temperature or 1.0) > LIMITS.get(model.dtype, 0.3):
        raise ValueError(f"its log-probabilities are off by {error:.2g}")
    vars(model)["flatgrpo_checked"] = len(ids)


def _logits(model: Any, row: Row, ids: list[int], count: int) -> Tensor:
    """After the last `count` of the tokens, [count, vocabulary]."""
    fewer = {"logits_to_keep": count} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    with vision.whole_inputs(model, torch.tensor([ids], device=model.device), _picture(row)) as inputs:
        return model(**inputs, **fewer, use_cache=False).logits[0, -count:]


def _picture(row: Row) -> Picture | None:
    return Picture(row.context, row.images) if row.images else None
