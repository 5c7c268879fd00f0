"""Supervised warm-up: the conversations of `data.messages_column` as rows, as if the model had written them."""

import json
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer

from flatgrpo.chat import rendering as chat, transcript
from flatgrpo.chat.transcript import Transcript
from flatgrpo.config import Config
from flatgrpo.errors import UserError, log
from flatgrpo.images import BadImage
from flatgrpo.prompts import messages, pictures, sources as prompts, tables
from flatgrpo.prompts.mixing import Pick
from flatgrpo.prompts.sources import Prompts

NOT_A_CONVERSATION = "a conversation must be {}. Check data.messages_column."


def load(
    config: Config, tokenizer: Tokenizer, max_tokens: int | None, check: bool, vocab_size: int | None = None
) -> Prompts:
    dataset, column = tables.load(config.data, "data", [config.data.messages_column]), config.data.messages_column
    if column not in dataset.column_names:
        raise tables.no_column(config.data.path, dataset, column, "Set data.messages_column.")
    source = prompts.with_images(Prompts(config.data.path, dataset, config, tokenizer, max_tokens, vocab_size))
    if check:
        prompts.note_unseen_images(source)
    skipped = [index + 1 for index in range(len(dataset)) if check and not take(source, index)]  # now, not hours in
    if len(skipped) == len(dataset):
        raise UserError(f'{source.name} has no usable conversation. Set data.bad_prompts to "refuse" to see why.')
    if skipped:
        log(f"{source.name}: skipping {len(skipped)} conversations that are bad, the first in row {skipped[0]}.")
    return source


def records(picks: list[Pick], group_ids: list[int]) -> list[dict[str, Any]]:
    """Some groups of a step in the rollout format. Each is one conversation."""
    common = {"temperature": 1.0, "advantages": 0.0}
    rows = ((i, row) for i in group_ids for row in take(picks[i].source, picks[i].row))
    return [row | common | {"group_id": i, "episode_id": i} for i, row in rows]


def take(source: Prompts, index: int) -> list[dict[str, Any]]:
    """One conversation's rows: none if it is empty, too long or unreadable and `data.bad_prompts` skips it."""
    try:
        return _rows(source, index)
    except BadImage as error:
        return _bad(source, f"{prompts.where(source, index)}: it {error}")


def _rows(source: Prompts, index: int) -> list[dict[str, Any]]:
    tokenizer, where, table = source.tokenizer, prompts.where(source, index), source.dataset[index : index + 1]
    (cell,), (tools,) = table[source.config.data.messages_column], prompts.tools_of(source, table, [index], [[]])
    given: Any = [] if messages.is_blank(cell) else messages.checked(cell, tokenizer, where, NOT_A_CONVERSATION, True)
    given, sources = prompts.place_images(source, given, prompts.image_cells(source, table)[0], index)
    files = pictures.read(sources, source.name, source.config)
    conversation, config = prompts.with_system_prompt(source, given), chat.with_tools(source.config, tools)
    turns = [i for i, message in enumerate(conversation) if i > 0 and message["role"] == "assistant"]
    rows: list[Transcript] = []
    for turn in turns:
        if conversation[turn - 1]["role"] == "assistant":
            raise UserError(f"{where}: messages {turn} and {turn + 1} are both the assistant's. Join them.")
        context, text = chat.render_turn(conversation[: turn + 1], tokenizer, config, where)
        chat.check_described(tools, context, where)
        if fault := prompts.fault(source, context + text):
            return _bad(source, f"{where}: it {fault}")
        text = _ended(text, tokenizer, config.infer.stop)
        shown = files[: pictures.count(conversation[:turn])]
        with_images = partial(pictures.encode, files=shown, config=config, where=where)
        transcript.move_on(rows, context, tokenizer, None, shown, with_images)
        transcript.append(rows[-1], text, transcript.encode_after(context, text, tokenizer), trained=True)
        rows[-1].turns.append(text)

    if not rows:
        return _bad(source, f"{where}: the assistant never replies")
    if (longest := max(len(row.ids) for row in rows)) > (source.context or longest):
        return _bad(source, f"{where}: {longest} tokens exceed the limit of {source.context}")
    if fault := prompts.fault(source, ids=[max(row.ids) for row in rows]):
        return _bad(source, f"{where}: it {fault}")
    common = {"prompt_id": index, "messages": json.dumps(conversation[turns[0] :], default=str)}
    common |= {"source": source.label} if source.label else {}
    return [transcript.columns(row) | common for row in rows]


def _bad(source: Prompts, problem: str) -> list[dict[str, Any]]:
    if source.config.data.bad_prompts == "refuse":
        raise UserError(f'{problem}. Fix or remove the row, or set data.bad_prompts to "skip".')
    return []


def _ended(text: str, tokenizer: Tokenizer, stop: list[str]) -> str:
    """A turn up to where sampling would stop. If the template writes no end of turn, the model still needs one."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    ends = (*special, *tokenizer.all_special_tokens, *stop)
    if text.rstrip().endswith(ends):
        return text.rstrip()
    return text if text.endswith(ends) else text + (tokenizer.eos_token or "")
