"""Supervised warm-up: a conversation of `data.messages_column` as an episode, as if the model had written its turns."""

import json

import numpy as np
from transformers import PreTrainedTokenizerBase as Tokenizer

from flatgrpo.chat.template import encode_after
from flatgrpo.engine import Request, SamplingParams
from flatgrpo.episode import Episode
from flatgrpo.errors import UserError, log
from flatgrpo.prompts import images
from flatgrpo.prompts.source import BadPrompt, Source
from flatgrpo.rollouts import Sample


def samples(source: Source, index: int, stop: list[str], group_id: int = 0) -> list[Sample]:
    """The samples of one conversation, or none if `data.bad_prompts` skips it. `stop` is `infer.stop`."""
    try:
        episode = _replay(source, index, stop)
    except BadPrompt as error:
        if source.settings.bad_prompts == "skip":
            return []
        way_out = 'Fix or remove the row, or set data.bad_prompts to "skip".'
        raise UserError(f"{source.where(index)}: it {error}. {way_out}") from None
    messages = json.dumps(episode.messages, default=str)
    return list(
        episode.samples(group_id=group_id, episode_id=group_id, temperature=1.0, advantages=0.0, messages=messages)
    )


def check(source: Source, stop: list[str]) -> None:
    """Find bad conversations now, not hours into the run."""
    source.images.log_unused()
    skipped = [index for index in range(len(source)) if not samples(source, index, stop)]
    if len(skipped) == len(source):
        raise UserError(f'{source.path} has no usable conversation. Set data.bad_prompts to "refuse" to see why.')
    if skipped:
        first = source.row_numbers[skipped[0]] + 1
        log(f"{source.path}: skipping {len(skipped)} conversations that are bad, the first in row {first}.")


def _replay(source: Source, index: int, stop: list[str]) -> Episode:
    prompt, encoder = source.conversation(index), source.encoder
    assert isinstance(prompt.content, list)
    messages, episode = prompt.content, Episode(prompt, encoder)
    turns = [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]
    if not turns:
        raise BadPrompt("has nothing to train on: the assistant never replies")
    for turn in turns:
        if messages[turn - 1]["role"] == "assistant":
            raise UserError(f"{prompt.where}: messages {turn} and {turn + 1} are both the assistant's. Join them.")
        context, text = encoder.template.render_turn(messages[: turn + 1], prompt.where, prompt.tools)
        encoder.check_text(context + text)
        text = _with_end(text, encoder.tokenizer, stop)
        read = episode.trajectory.context(context, prompt.images[: images.count(messages[:turn])], exact=True)
        written = Request(
            read.ids, SamplingParams(), np.empty(0, np.float32), ids=encode_after(context, text, encoder.tokenizer)
        )
        episode.trajectory.record(read, written, text, text)

    for row in episode.rows:
        if encoder.max_tokens and len(row.ids) > encoder.max_tokens:
            raise BadPrompt(f"is too long: {len(row.ids)} tokens exceed the limit of {encoder.max_tokens}")
        encoder.check_ids(row.ids)
    episode.messages = messages[turns[0] :]
    return episode


def _with_end(text: str, tokenizer: Tokenizer, stop: list[str]) -> str:
    """A turn up to where sampling would stop. If the template writes no end of turn, the model still needs one."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    ends = (*special, *tokenizer.all_special_tokens, *stop)
    if text.rstrip().endswith(ends):
        return text.rstrip()
    return text if text.endswith(ends) else text + (tokenizer.eos_token or "")
