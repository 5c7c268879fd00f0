"""Sample groups of completions with HF `generate` and our own decoding loop.

Each prompt is prefilled once for its group, and finished rows leave the batch. Tokens are drawn from
softmax(logits / temperature) and nothing else. Each row has its own random numbers, fixed by its prompt's seed, so a
completion does not depend on what else is in the batch.

Axes: R rows, C completion tokens, V vocabulary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers import PreTrainedTokenizerBase as Tokenizer

from config import CompactionConfig, InferConfig
from modeling import attention
from prompting import templates, transcript
from runfolder import compaction
from sampler import kvcache
from support.utils import UserError

TRAIN_STREAM, EVAL_STREAM = 1, 2  # part of each seed, so that training and evaluation never share random numbers
NO_COMPACTION = CompactionConfig()


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)  # as sampled, the stop token included
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str = ""  # "stop" or "length"; empty until then
    text: str = ""  # all but end and padding tokens, as it follows the prompt
    evictions: list[dict[str, int]] = field(default_factory=list)


Stops = Callable[[list[int]], bool]  # whether a completion ends with its last token
Extend = Callable[[Tensor, Tensor], tuple[Tensor, list[bool]]]  # logits [R, V], rows [R] -> tokens [R], finished


@torch.inference_mode()
def sample(
    model: PreTrainedModel,
    tokenizer: Tokenizer,
    prompts: Sequence[list[int]],
    seeds: Sequence[Sequence[int]],
    settings: InferConfig,
    window: CompactionConfig = NO_COMPACTION,
    room: Sequence[int] | Sequence[Sequence[int]] | None = None,
) -> list[Completion]:
    """`group_size` completions for each prompt, prompt by prompt. Temperature 0 is greedy.

    `room` lowers `max_new_tokens` for each prompt, or for each row of each prompt, to 1 at the least.
    """
    limits = np.full((len(prompts), settings.group_size), settings.max_new_tokens)
    if room:
        limits = np.minimum(limits, np.reshape(room, (len(prompts), -1)))
    fast = attention.on_fast_path(model)
    if window.window_size:
        attention.require_fast_path(model, "compaction.window_size is set")
    per_call = max(1, settings.batch_size // settings.group_size) if fast else 1
    end_ids = end_tokens(model, tokenizer)
    stops, unsaid = _stop_rule(end_ids, tokenizer, settings.stop), transcript.unsaid_tokens(tokenizer, end_ids)
    completions: list[Completion] = []
    # `generate` fills whatever we leave unset from the model's own defaults, so those go away while we sample.
    defaults, model.generation_config = model.generation_config, GenerationConfig()
    try:
        for first in range(0, len(prompts), per_call):
            part = slice(first, first + per_call)
            shape = (settings.group_size, settings.max_new_tokens)
            drawn = np.concatenate([np.random.default_rng(seed).random(shape, np.float32) for seed in seeds[part]])
            rows, noise = [Completion() for _ in drawn], torch.from_numpy(drawn).to(model.device)
            extend = _extender(rows, noise, stops, limits[part].ravel().tolist(), settings.temperature)
            if fast:
                _generate_shared(model, prompts[part], extend, settings, window)
            else:
                _generate_plain(model, prompts[part], extend, settings)
            completions += rows
    finally:
        model.generation_config = defaults
    for index, completion in enumerate(completions):
        prompt = prompts[index // settings.group_size]
        completion.evictions = compaction.schedule(len(prompt), len(completion.ids), window.window_size, window.stride)
        completion.text = transcript.decode_after(prompt, [i for i in completion.ids if i not in unsaid], tokenizer)
    return completions


def draw(logits: Tensor, noise: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """logits [R, V], noise [R] in [0, 1) -> tokens [R] and their log-probabilities [R].

    Inverts the cumulative distribution, which takes one random number a row where `multinomial` takes V.
    """
    distribution = (logits.float() / (temperature or 1.0)).log_softmax(-1)
    if temperature == 0:
        tokens = distribution.argmax(-1, keepdim=True)
    else:
        cumulative = distribution.exp().cumsum_(-1)
        # 1 - noise is in (0, 1], so the search cannot land on a token of probability 0. NaN lands past the end.
        tokens = torch.searchsorted(cumulative, (1 - noise[:, None]) * cumulative[:, -1:])
        tokens.clamp_(max=logits.shape[1] - 1)
    return tokens[:, 0], distribution.gather(1, tokens)[:, 0]


def end_tokens(model: PreTrainedModel, tokenizer: Tokenizer) -> set[int]:
    """Every end token that the tokenizer or the model names, and the one with which the chat template ends a turn."""
    named = (tokenizer, model.generation_config, model.config.get_text_config())
    ends = {int(i) for x in named if getattr(x, "eos_token_id", None) is not None for i in np.ravel(x.eos_token_id)}
    return ends | templates.end_of_turn(tokenizer, ends)


def _stop_rule(end_ids: set[int], tokenizer: Tokenizer, strings: list[str]) -> Stops:
    """A row stops at an end token, or once its text holds a stop string."""
    # A token is a byte or more, and decoding may drop the leading space of the first one it is given.
    tail = max((len(string.encode()) for string in strings), default=0) + 1

    def stops(ids: list[int]) -> bool:
        if ids[-1] in end_ids:
            return True
        text = tokenizer.decode(ids[-tail:], clean_up_tokenization_spaces=False) if strings else ""
        return any(string in text for string in strings)

    return stops


def _extender(
    completions: list[Completion], noise: Tensor, stops: Stops, limits: list[int], temperature: float
) -> Extend:
    """A function to call once a position: it draws a token for each row that it is given, and records it."""
    columns = iter(noise.T)  # noise is [R, C]

    def extend(logits: Tensor, rows: Tensor) -> tuple[Tensor, list[bool]]:
        tokens, logprobs = draw(logits, next(columns)[rows], temperature)
        finished = []
        for row, token, logprob in zip(rows.tolist(), tokens.tolist(), logprobs.tolist(), strict=True):
            completion = completions[row]
            if not completion.finish_reason:
                if not logprob > -torch.inf:
                    raise UserError(
                        "The model's logits are not finite. If training diverged, move the newest checkpoint away, "
                        "to go back to the one before, and lower train.lr."
                    )
                completion.ids.append(token)
                completion.logprobs.append(logprob)
                if stops(completion.ids):
                    completion.finish_reason = "stop"
                elif len(completion.ids) == limits[row]:
                    completion.finish_reason = "length"
            finished.append(bool(completion.finish_reason))
        return tokens, finished

    return extend


def _generate_shared(
    model: Any, prompts: Sequence[list[int]], extend: Extend, settings: InferConfig, window: CompactionConfig
) -> None:
    capacity = min(settings.max_new_tokens - 1, window.window_size or settings.max_new_tokens)
    lens = torch.tensor([len(prompt) for prompt in prompts])
    longest = int(lens.max())

    def decoding_loop(model: PreTrainedModel, input_ids: Tensor, **_: Any) -> None:
        unpadded = [row[-len(prompt) :] for row, prompt in zip(input_ids, prompts, strict=True)]
        cache, logits = kvcache.prefill(model, unpadded, settings.group_size, capacity)
        while True:
            tokens, finished = extend(logits, cache.rows)
            if all(finished):
                return
            if any(finished):
                tokens = tokens[kvcache.drop(cache, finished)]
            if cache.length == capacity:  # only ever with compaction, and as `compaction.schedule` records it
                kvcache.evict(cache, window.stride)
            logits = kvcache.decode(model, cache, tokens)

    model.generate(
        torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device),
        attention_mask=(torch.arange(longest) >= longest - lens[:, None]).long().to(model.device),
        generation_config=GenerationConfig(max_new_tokens=settings.max_new_tokens, use_cache=False),
        custom_generate=decoding_loop,
    )


def _generate_plain(model: Any, prompts: Sequence[list[int]], extend: Extend, settings: InferConfig) -> None:
    """HF's own loop and cache, on one prompt so that nothing is padded. Its greedy search takes the token we drew."""
    input_ids = torch.tensor(list(prompts) * settings.group_size, device=model.device)
    rows = torch.arange(len(input_ids), device=model.device)
    finished: list[bool] = []

    def force_our_draw(_: Tensor, logits: Tensor) -> Tensor:
        tokens, finished[:] = extend(logits, rows)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        generation_config=GenerationConfig(max_new_tokens=settings.max_new_tokens, do_sample=False),
        logits_processor=LogitsProcessorList([force_our_draw]),
        stopping_criteria=StoppingCriteriaList([lambda *_, **__: torch.tensor(finished, device=model.device)]),
    )
