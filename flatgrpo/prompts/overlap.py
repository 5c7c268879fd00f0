"""Keep held-out prompts out of training."""

from contextlib import suppress

import numpy as np

from flatgrpo.errors import UserError, log
from flatgrpo.prompts.messages import BadPrompt, as_chat
from flatgrpo.prompts.source import Source
from flatgrpo.prompts.tables import Row, as_text, split_name

Keys = tuple[int, ...]  # the hashes of one row


def separate(train: list[Source], held_out: list[Source], quiet: bool = False) -> list[str]:
    """Take the held-out prompts out of the training sources. Returns the names of the sets that still share some.

    A source stays whole if nothing would be left of it, or if an older release began its run.
    """
    sets = {own: set().union(*_keys(own)) for own in held_out}
    everything, in_training = set().union(*sets.values()), set()
    for source in train:
        keys = _keys(source) if everything and source.weight else []
        kept = [index for index, own in enumerate(keys) if everything.isdisjoint(own)]
        if len(kept) == len(keys):
            continue
        if any(keys[index] for index in kept) and not source.keeps_all_rows:
            if not quiet:
                log(f"{source.path}: {len(keys) - len(kept):,} rows are also held out, and are left out of training.")
            source.keep(kept)
            continue
        trained = set().union(*keys)
        for own in (own for own in held_out if not trained.isdisjoint(sets[own])):
            _check_meant(source, own)
            in_training.add(own.name)
    return sorted(in_training)


def _check_meant(source: Source, held_out: Source) -> None:
    """Refuse two splits of one source that have other names and the same prompts."""
    names = split_name(source.settings, "data"), split_name(held_out.settings, "eval")
    if source.path == held_out.path and held_out.settings.split and len(set(names)) > 1 and not source.keeps_all_rows:
        raise UserError(
            f'{source.path} has the same prompts as "{names[0]}" and as "{names[1]}". Give the rows a column "split", '
            'or set data.split and eval.split to slices such as "train[:90%]" and "train[90%:]".'
        )


def _keys(source: Source) -> list[Keys]:
    """For each row, hashes of its prompt. A bad row has none, and is reported elsewhere."""
    found: list[Keys] = [()] * len(source)
    systems = np.zeros(len(source), np.int64)
    for index, row in source.rows(range(len(source))):
        with suppress(BadPrompt, UserError):
            systems[index], found[index] = _row_keys(source, index, row)
    # The system message counts only where the rows differ more in that than in the rest, so that it is the question.
    instructions = len(np.unique(systems[systems != 0]))
    if instructions > 1 and instructions > len(set(filter(None, found))):
        return [
            tuple(hash((system, key)) for key in keys) for system, keys in zip(systems.tolist(), found, strict=True)
        ]
    return found


def _row_keys(source: Source, index: int, row: Row) -> tuple[int, Keys]:
    """Of the system message, and of the rest. They ignore the answer, white space and data.prompt_template."""
    content, tools, files = source.read(index, row)
    rest = [as_text(tools), *(file if isinstance(file, bytes) else file.read_bytes() for file in files)]
    cells = source.cells(row, source.task_columns)
    rest += [f"{name} {as_text(cells[name])}" for name in sorted(cells) if name.lower() != "split"]
    system = [message["content"] for message in as_chat(content) if message["role"] == "system"]
    messages = [message for message in as_chat(content) if message["role"] != "system"]
    said = [as_text(message["content"]) for message in messages]
    asked = [said]
    if source.has_conversations:  # each of the assistant's turns has a prompt of its own
        asked = [said[:end] for end, message in enumerate(messages) if message["role"] == "assistant"]
    elif source.template:
        asked.append([as_text(cell) for cell in source.cells(row, source.field_columns).values()])
    return hash(str(system)), tuple(hash((*(" ".join(text.split()) for text in texts), *rest)) for texts in asked)
