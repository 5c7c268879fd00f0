"""Sample completions: make the rows and their rules, and hand them to an engine.

Tokens are drawn from softmax(logits / temperature), after top-k and top-p if those are set. Each row has its own random
numbers, fixed by its prompt's seed, so a completion does not depend on what else is in flight. Our engine is
scheduler.py, which runs inside HF `generate`. plain.py serves the models that it cannot, and vllm_engine.py is the
other choice of `infer.engine`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase as Tokenizer

from flatgrpo import compaction
from flatgrpo.chat import templates, transcript
from flatgrpo.config import CompactionConfig, InferConfig
from flatgrpo.engine import decoding, hf as plain, kv_cache as pages, scheduler, vllm as vllm_engine
from flatgrpo.engine.rows import Answers, Completion, Row, Rules
from flatgrpo.engine.vllm import Vllm
from flatgrpo.errors import UserError
from flatgrpo.model import attention, probe

TRAIN_STREAM, EVAL_STREAM = 1, 2  # part of each seed, so that training and evaluation never share random numbers
NO_COMPACTION = CompactionConfig()
Model = PreTrainedModel | Vllm
Room = Sequence[int] | Sequence[Sequence[int]] | None
Images = Sequence[tuple[bytes, ...]]


def sample(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Sequence[list[int]],
    seeds: Sequence[Sequence[int]],
    settings: InferConfig,
    window: CompactionConfig = NO_COMPACTION,
    room: Room = None,
    images: Images = (),
) -> list[Completion]:
    """`group_size` completions for each prompt, prompt by prompt. Temperature 0 is greedy.

    `room` lowers `max_new_tokens` for each prompt, or for each row of each prompt, to 1 at the least.
    `images` has the files of each prompt's images.
    """
    rows = make_rows(prompts, seeds, settings, room, images)
    generate(model, tokenizer, rows, settings, window, lambda finished, _: [(row, None) for row in finished])
    return [row.completion for row in rows]


def make_rows(
    prompts: Sequence[list[int]], seeds: Sequence[Sequence[int]], settings: InferConfig, room: Room, images: Images = ()
) -> list[Row]:
    limits = np.full((len(prompts), settings.group_size), settings.max_new_tokens)
    if room:
        limits = np.minimum(limits, np.reshape(room, (len(prompts), -1))).clip(min=1)
    rows = []
    for group, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
        noise = np.random.default_rng(seed).random((settings.group_size, settings.max_new_tokens), np.float32)
        context, own = list(prompt), images[group] if images else ()
        for drawn, limit in zip(noise, limits[group], strict=True):
            rows.append(Row(context, drawn[:limit], group, images=own))
    return rows


def generate(
    model: Model,
    tokenizer: Tokenizer,
    rows: list[Row],
    settings: InferConfig,
    window: CompactionConfig,
    answers: Answers,
) -> None:
    """Fill in the rows' completions, and those of the turns that `answers` gives for them."""
    if isinstance(model, Vllm) and any(row.images for row in rows):
        raise UserError('A prompt has images, which are not passed to vLLM. Remove infer.engine = "vllm".')
    ends = end_tokens(model, tokenizer)
    unsaid = transcript.unsaid_tokens(tokenizer, ends)
    stop_rule, places = _stop_rule(tokenizer, settings.stop), settings.batch_size
    rules = Rules(settings.temperature, frozenset(ends), stop_rule, places, window, settings.top_k, settings.top_p)

    def with_text(finished: list[Row], wait: bool) -> list[tuple[Row, Row | None]]:
        for row in finished:
            ids, completion = row.completion.ids, row.completion
            after_prompt = len(row.context) + len(ids) - row.window_start
            completion.evictions = compaction.schedule(
                row.window_start, after_prompt, window.window_size, window.stride
            )
            completion.text = transcript.decode_after(row.context, [i for i in ids if i not in unsaid], tokenizer)
        with torch.inference_mode(False):  # a tool may have a model of its own
            return answers(finished, wait)

    if isinstance(model, Vllm):
        return vllm_engine.run(model, rows, rules, with_text)
    fast = probe.fast_with_images(model) if any(row.images for row in rows) else attention.on_fast_path(model)
    if window.window_size:
        attention.require_fast_path(model, "compaction.window_size is set", not fast)
    # `generate` fills whatever we leave unset from the model's own defaults, so those go away while we sample.
    defaults, model.generation_config = model.generation_config, GenerationConfig()
    try:
        with torch.inference_mode():
            if not fast:
                plain.run(model, rows, rules, with_text)
            elif rows:
                _generate_paged(model, rows, rules, settings, with_text)
    finally:
        model.generation_config = defaults


def end_tokens(model: Model, tokenizer: Tokenizer) -> set[int]:
    """Every end token that the tokenizer or the model names, and the one with which the chat template ends a turn."""
    named = (tokenizer, model.generation_config, model.config.get_text_config())
    ends = {int(i) for x in named if getattr(x, "eos_token_id", None) is not None for i in np.ravel(x.eos_token_id)}
    return ends | templates.end_of_turn(tokenizer, ends)


def take_counts(model: Model) -> dict[str, float]:
    """The metrics of our engine since this was last called."""
    if (decoder := vars(model).get("flatgrpo_decoder")) is None:
        return {}
    counts, decoder.counts = decoder.counts, Counter()
    used = {"slot_use": counts["places_used"] / counts["places"]} if counts["places"] else {}
    return {name: counts[name] for name in ("decode_passes", "prefill_tokens")} | used


def _stop_rule(tokenizer: Tokenizer, strings: list[str]) -> Callable[[list[int]], bool]:
    # A token is a byte or more, and decoding may drop the leading space of the first one it is given.
    tail = max((len(string.encode()) for string in strings), default=0) + 1

    def has_stop_string(ids: list[int]) -> bool:
        text = tokenizer.decode(ids[-tail:], clean_up_tokenization_spaces=False) if strings else ""
        return any(string in text for string in strings)

    return has_stop_string


def _generate_paged(model: Any, rows: list[Row], rules: Rules, settings: InferConfig, answers: Answers) -> None:
    decoder, on_gpu = decoding.decoder_of(model), model.device.type == "cuda"
    rules = decoding.prepare(
        decoder, rules, settings.cache_gb, on_gpu if settings.compile == "auto" else settings.compile
    )
    first = torch.tensor([rows[0].context[:1]], device=model.device)  # it wants an input; the loop has all the rows
    try:
        model.generate(
            first,
            attention_mask=torch.ones_like(first),
            generation_config=GenerationConfig(max_new_tokens=1, use_cache=False),
            custom_generate=lambda *_, **__: scheduler.run(decoder, rows, rules, answers),
        )
    finally:
        if not on_gpu:  # the trainer may need the memory now
            pages.shrink(decoder.pool)
