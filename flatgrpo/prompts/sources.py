"""From a dataset to prompts: load it, turn text or chat messages into tokens, and choose each step's rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
from datasets import Dataset
from PIL.Image import Image
from transformers import PreTrainedTokenizerBase as Tokenizer

from flatgrpo import images
from flatgrpo.chat import rendering as chat
from flatgrpo.config import Config
from flatgrpo.errors import UserError, log
from flatgrpo.images import BadImage
from flatgrpo.prompts import messages, pictures, tables
from flatgrpo.prompts.messages import Schema, is_blank

CHECK_ROWS, CHECK_BYTES = 10_000, 10_000_000  # the most that is tokenised before a run
CHECK_PIXELS, CHECK_PICTURED = 300_000_000, 16  # the most that is decoded then, and the rows with images tokenised
FEW_ROWS = 50  # to read at a time, where they may hold images
PIXELS_PER_BYTE = 200  # roughly, to rank prompts by length
SEEDS = 100_000  # rows for an environment that has no dataset
STAND_INS = 10_000  # rows to try in place of a skipped one
NOT_A_PROMPT = "the prompt must be text or {}. Check data.prompt_column, and give each prompt its own row."
VERL_ANSWER = "reward_model.ground_truth"
FIELD = re.compile(r"\{(\{[^{}]*\})\}|(?<!\\boxed)\{([^\W\d][\w .-]*)\}")  # {{text}} or {column}
HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")  # JSON can spell these, and no tokenizer takes them
UNREADABLE = 2**31 - 1  # as the size of a prompt, so that it is among those that are checked
Content = str | list[dict[str, Any]]


@dataclass
class Prompt:
    id: int  # its row in the dataset
    content: Content  # text or messages, as reward functions get it
    text: str  # as the model gets it
    ids: list[int]
    columns: dict[str, Any]  # the rest of its row, and its text as `rendered_prompt`
    tools: list[Schema] = field(default_factory=list)  # those of data.tools_column
    fault: str = ""  # why the model cannot read it, if it cannot
    images: tuple[bytes, ...] = ()  # their files, in order
    source: str = ""  # the name of its table in data.mix or eval.sets
    where: str = ""  # its file and row
    cell: dict[str, Any] = field(default_factory=dict)  # its prompt column as the dataset has it, for an environment


@dataclass
class Prompts:
    """A dataset, and all it takes to turn its rows into prompts."""

    name: str
    dataset: Dataset
    config: Config
    tokenizer: Tokenizer
    context: int | None
    vocab_size: int | None = None  # the model's, which may be less than the tokenizer's
    image_column: str | None = None  # the one whose images the model gets
    watched: set[str] = field(default_factory=set)  # signs of images that it does not get, each to be logged once
    label: str = ""  # the name of its table in data.mix or eval.sets


def load(
    config: Config, section: str, tokenizer: Tokenizer, context: int | None, vocab_size: int | None = None
) -> Prompts:
    """The prompts of the "data" or the "eval" section."""
    source = config.data if section == "data" else config.eval
    if config.environment.name and not source.path:
        name, dataset = config.environment.name, Dataset.from_dict({"seed": range(SEEDS)})
    else:
        name, dataset = source.path, tables.load(source, section, _fields(config))
    prompts = with_images(Prompts(name, dataset, config, tokenizer, context, vocab_size))
    if section == "eval" and 0 < config.eval.max_prompts < len(dataset):
        prompts.dataset = prompts.dataset.select(range(config.eval.max_prompts))
    for name in _fields(config):
        if not (_find(prompts, name) or _left_to_reset(prompts)):
            template = f"Fix data.prompt_template, where {{{{{name}}}}} gives the text {{{name}}}."
            raise _no_column(prompts, name, template if config.data.prompt_template else "Set data.prompt_column.")
    return prompts


def _left_to_reset(prompts: Prompts) -> bool:
    """Whether the rows have no prompt, so that an environment's `reset` writes all of it."""
    config = prompts.config
    usual = config.data.prompt_column == "prompt" and not config.data.prompt_template
    return bool(config.environment.name) and usual and not _find(prompts, "prompt")


def with_images(prompts: Prompts) -> Prompts:
    """Settle which column holds images. Under "auto", one without any is the rewards', as all are for a text model."""
    config, wanted = prompts.config, prompts.config.data.image_column
    if wanted == "auto":
        found = [name for name in _usual_image_columns(prompts) if _sees(prompts) and _holds_images(prompts, name)]
        if len(found) > 1:
            raise UserError(f"{prompts.name} has the columns {' and '.join(found)}. Set data.image_column to one.")
        prompts.image_column = next(iter(found), None)
    elif wanted:
        if not (name := _find(prompts, wanted)):
            raise _no_column(prompts, wanted, "Set data.image_column.")
        if not _sees(prompts):
            raise UserError(f"data.image_column is set, but {pictures.blind(config)}. Choose another model.")
        prompts.image_column = name
    for column in filter(None, (prompts.image_column, *_text_columns(prompts))):
        if pictures.image_features(prompts.dataset, column) and _sees(prompts):
            prompts.dataset = pictures.undecoded(prompts.dataset, column)
    return prompts


def _sees(prompts: Prompts) -> bool:
    return pictures.sees(prompts.config.model.name)


def _text_columns(prompts: Prompts) -> list[str | None]:
    """Those that may hold messages, and so image parts."""
    return [_find(prompts, x) for x in (prompts.config.data.prompt_column, prompts.config.data.messages_column) if x]


def _usual_image_columns(prompts: Prompts) -> list[str]:
    """Unless data.prompt_template writes it into the prompt."""
    return [name for x in ("images", "image") if x not in _fields(prompts.config) and (name := _find(prompts, x))]


def _holds_images(prompts: Prompts, name: str) -> bool:
    """Judging by the first few rows in which it holds anything."""
    dataset = pictures.undecoded(prompts.dataset, name)
    for first in range(0, len(dataset), FEW_ROWS):
        cells = enumerate(dataset[first : first + FEW_ROWS].get(name, ()), first)
        if sources := [source for index, cell in cells for source in pictures.listed(cell, where(prompts, index))]:
            return any(pictures.is_meant(source, prompts.name) for source in sources)
    return False


def note_unseen_images(prompts: Prompts) -> None:
    """Log the columns of images that the model does not get. From now on, `place_images` logs signs of others."""
    config, unseen, why = prompts.config, _usual_image_columns(prompts), pictures.blind(prompts.config)
    if _sees(prompts):
        prompts.watched = pictures.marks(config) | pictures.MESSAGE_KEYS
        used = [prompts.image_column, *_text_columns(prompts)]
        unseen += [
            name
            for name, cells in prompts.dataset[:FEW_ROWS].items()
            if name.strip().lower() in ("video", "videos")
            or pictures.image_features(prompts.dataset, name)
            or pictures.within(cells, Image | images.Unopened)
        ]
        unseen = [name for name in unseen if not any(f"{x}.".startswith(f"{name}.") for x in used if x)]
        source = f'"{prompts.image_column}"' if prompts.image_column else "no column"
        why = f"it gets no videos, and the images of {source} (see data.image_column)"
    elif config.data.image_column != "auto":
        return
    for name in dict.fromkeys(unseen):
        log(f'{prompts.name}: the model does not get the column "{name}", since {why}.')


def has_images(prompts: Prompts) -> bool:
    if prompts.image_column or not _sees(prompts):
        return bool(prompts.image_column)
    batches = (range(first, first + FEW_ROWS) for first in range(0, len(prompts.dataset), FEW_ROWS))
    contents = (x for rows in batches for x in _contents(prompts, prompts.dataset[rows.start : rows.stop], rows))
    return any(isinstance(content, list) and pictures.parts(content) for content in contents)


def image_cells(prompts: Prompts, table: dict[str, list[Any]]) -> list[Any]:
    return _column(table, prompts.image_column) if prompts.image_column else [None] * len(next(iter(table.values())))


def place_images(prompts: Prompts, content: Content, cell: Any, index: int) -> tuple[Content, list[Any]]:
    """A row's messages with a part for each image, and the images. Beside an image column, text is a user's message."""
    content, sources = _placed(prompts, content, cell, index)
    for sign in sorted(pictures.unplaced(content, prompts.watched)) if prompts.watched else ():
        prompts.watched.remove(sign)
        what = f'a message with the key "{sign}"' if sign in pictures.MESSAGE_KEYS else f"{sign} in its text"
        log(
            f"{where(prompts, index)} is the first with {what}, for which the model gets no image or video. "
            "Give images in data.image_column, or as parts of the content."
        )
    return content, sources


def _placed(prompts: Prompts, content: Content, cell: Any, index: int) -> tuple[Content, list[Any]]:
    parts = pictures.parts(content) if isinstance(content, list) else []
    if not content or not (parts or prompts.image_column):
        return content, []
    if not _sees(prompts):
        raise UserError(
            f"{where(prompts, index)} has content that is not text: {parts[0]!r:.80}, and "
            f"{pictures.blind(prompts.config)}. Remove that part, or choose another model."
        )
    column = pictures.listed(cell, where(prompts, index)) if prompts.image_column else None
    return pictures.place([{"role": "user", "content": content}] if isinstance(content, str) else content, column)


def reward_columns(prompts: Prompts) -> dict[str, str]:
    """The name under which reward functions get each column. The answer column is also passed as `answer`."""
    settings = prompts.config.data
    prompt = None if settings.prompt_template else _find(prompts, settings.prompt_column)
    answer = _find(prompts, settings.answer_column)
    if not answer and settings.answer_column != "answer":
        raise _no_column(prompts, settings.answer_column, "Set data.answer_column.")
    columns = {name: name for name in prompts.dataset.column_names if name not in (prompt, answer)}
    if answer:
        return columns | {settings.answer_column: answer, "answer": answer}
    return columns | ({"answer": VERL_ANSWER} if _find(prompts, VERL_ANSWER) else {})


def prompt_column(prompts: Prompts) -> dict[str, str]:
    """The same for the prompt's own column, if there is one. An environment's `reset` gets that too."""
    wanted = prompts.config.data.prompt_column
    return {wanted: name} if (name := _find(prompts, wanted)) else {}


def take(prompts: Prompts, indices: Sequence[int]) -> list[Prompt]:
    """Render and tokenise some rows. Those that cannot be sampled from are refused, or left out."""
    taken = _tokenise(prompts, indices)
    bad = {prompt.id: prompt for prompt in taken if _is_bad(prompts, prompt)}
    if bad and prompts.config.data.bad_prompts == "refuse":
        raise _refusal(prompts, [], list(bad.values()))
    return [prompt for prompt in taken if prompt.id not in bad]


def with_observation(prompts: Prompts, prompt: Prompt, text: str) -> Prompt:
    """The prompt with an environment's text at the end of its last message. If that cannot be, it has a `fault`."""
    assert isinstance(prompt.content, list)
    *earlier, last = prompt.content
    if not text:
        if _says_nothing(prompt.content):
            return replace(prompt, fault="is empty, and reset returned no text. Return some, or set data.prompt_column")
        return prompt
    added = text if isinstance(last["content"], str) else [{"type": "text", "text": text}]
    content = [*earlier, last | {"content": last["content"] + added}]
    whole = chat.render(content, prompts.tokenizer, chat.with_tools(prompts.config, prompt.tools), prompt.where)
    seen = replace(prompt, content=content, text=whole, columns=prompt.columns | {"rendered_prompt": whole})
    if prompt.images:
        seen.ids = pictures.encode(whole, prompt.images, prompts.config, prompt.where, exact=False)
    else:
        seen.ids = prompts.tokenizer(whole, add_special_tokens=False, verbose=False)["input_ids"]
    seen.fault = fault(prompts, ids=seen.ids)
    if _too_long(prompts, seen):
        seen.fault = (
            f"has {len(seen.ids)} tokens with the text of reset, and there is room for {_room(prompts)}. "
            "Shorten that, or lower infer.max_new_tokens"
        )
    return seen


def check_all(prompts: Prompts) -> None:
    """Find bad prompts now, not hours into the run. All are read, which is cheap, and the longest are tokenised."""
    sizes = np.zeros(len(prompts.dataset), np.int32)
    answer, unanswered = reward_columns(prompts).get("answer"), np.zeros(len(sizes), bool)
    pictured, seen, stride = np.zeros(len(sizes), bool), 0, FEW_ROWS if _sees(prompts) else 1000
    note_unseen_images(prompts)
    for first in range(0, len(sizes), stride):
        table, rows = prompts.dataset[first : first + stride], range(first, first + stride)
        contents = _contents(prompts, table, rows)
        sizes[first : first + stride] = list(map(_size, contents, tools_of(prompts, table, rows, contents)))
        unanswered[first : first + stride] = list(map(is_blank, _column(table, answer))) if answer else False
        for index, content, cell in zip(rows, contents, image_cells(prompts, table), strict=False):
            try:
                pixels = _pixels(prompts, content, cell, index, decode=seen < CHECK_PIXELS)
            except BadImage:
                sizes[index] = UNREADABLE
                continue
            if pixels and sizes[index] not in (0, UNREADABLE):
                pictured[index], seen = True, seen + pixels
                sizes[index] += pixels // PIXELS_PER_BYTE
    if _tools_column(prompts) and not _is_chat(prompts, contents[0]):
        log(f"{prompts.name}: text prompts are not given their tools. To have the template write them, set data.chat.")
    if unanswered.any():
        log(f"{prompts.name} has rows with no answer: {unanswered.sum():,}; first at row {unanswered.argmax() + 1}.")
    empty, bad = np.flatnonzero(sizes == 0).tolist(), []
    longest = np.argsort(-sizes, kind="stable")[: len(sizes) - len(empty)]
    longest = longest[~pictured[longest] | (np.cumsum(pictured[longest]) <= CHECK_PICTURED)][:CHECK_ROWS]
    counted = np.where(sizes[longest] == UNREADABLE, 0, sizes[longest])
    longest = longest[np.cumsum(counted) - counted < CHECK_BYTES].tolist()
    whole = len(longest) + len(empty) == len(sizes)
    for first in range(0, len(longest), 100):
        taken = _tokenise(prompts, longest[first : first + 100])
        bad += [prompt for prompt in taken if _is_bad(prompts, prompt)]
        if not (seen or taken[-1].fault) and len(taken[-1].text.encode()) < _room(prompts):
            whole = True  # a token is at least a byte, so the rest fit too
            break
    if not whole:
        log(f"{prompts.name}: only the {len(longest):,} longest prompts were checked for length. More may be too long.")
    if len(empty) + len(bad) == len(sizes):
        lower = ", or lower infer.max_new_tokens" if any(prompt.ids for prompt in bad) else ""
        raise UserError(f"{_tally(prompts, empty, bad)} No prompt is left. Fix them{lower}.")
    if (empty or bad) and prompts.config.data.bad_prompts == "refuse":
        raise _refusal(prompts, empty, bad)
    if empty or bad:
        log(f"{_tally(prompts, empty, bad)} They are skipped.")


def _pixels(prompts: Prompts, content: Content, cell: Any, index: int, decode: bool) -> int:
    files = (pictures.locate(source, prompts.name) for source in place_images(prompts, content, cell, index)[1])
    return sum(images.pixels(file, prompts.config.data.max_image_pixels, decode) for file in files)


def tools_of(
    prompts: Prompts, table: dict[str, list[Any]], indices: Sequence[int], contents: Sequence[Content]
) -> list[list[Schema]]:
    """The tools of each row. Where there is no chat, a column `tools` is just data."""
    cells = _column(table, name) if (name := _tools_column(prompts)) else [None] * len(contents)
    return [
        messages.schemas(cell, where(prompts, index)) if cell and _is_chat(prompts, content) else []
        for index, content, cell in zip(indices, contents, cells, strict=False)
    ]


def _tools_column(prompts: Prompts) -> str | None:
    """Unless data.prompt_template writes it into the prompt."""
    wanted = prompts.config.data.tools_column
    name = _find(prompts, wanted) if wanted else None
    if name is None and wanted not in ("", "tools"):
        raise _no_column(prompts, wanted, "Set data.tools_column.")
    return None if wanted in _fields(prompts.config) else name


def _is_chat(prompts: Prompts, content: Content) -> bool:
    config = prompts.config
    asked = config.data.chat or config.data.system_prompt or config.chat.tools or config.chat.environment
    return isinstance(content, list) or bool(asked or config.environment.name or prompts.image_column)


def fault(prompts: Prompts, text: str = "", ids: Sequence[int] = ()) -> str:
    """Why the tokenizer cannot read this text or the model these tokens, or nothing."""
    if half := HALF_A_CHARACTER.search(text):
        return f"holds half of a character ({half[0]!a}), as when an emoji is cut in two"
    if prompts.vocab_size and (token := max(ids, default=0)) >= prompts.vocab_size:
        return f"holds the token {prompts.tokenizer.convert_ids_to_tokens(token)}, for which the model has no embedding"
    return ""


def with_system_prompt(prompts: Prompts, conversation: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if (text := prompts.config.data.system_prompt) and conversation and conversation[0]["role"] != "system":
        system = messages.checked([{"role": "system", "content": text}], prompts.tokenizer, "data.system_prompt", "{}")
        return system + conversation
    return conversation


def draw(prompts: Prompts, places: Sequence[int]) -> list[Prompt]:
    """One prompt for each place in the run's endless order. It depends on the seed and the place alone."""
    rows = [order(len(prompts.dataset), prompts.config.seed, place, 1)[0] for place in places]
    usable = {prompt.id: prompt for prompt in take(prompts, rows)}
    return [usable.get(row) or _stand_in(prompts, place) for row, place in zip(rows, places, strict=True)]


def order(count: int, seed: int, step: int, per_step: int) -> list[int]:
    """The rows of a step. Each epoch is a fresh shuffle, so they follow from the seed and the step alone."""
    places = range(step * per_step, (step + 1) * per_step)
    return [int(_shuffle(count, seed, place // count)[place % count]) for place in places]


def where(prompts: Prompts, index: int) -> str:
    is_seeds = prompts.name == prompts.config.environment.name
    return f"{prompts.name}, seed {index}" if is_seeds else f"{prompts.name}, row {index + 1}"


@lru_cache(maxsize=1)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _start_tokens(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts before any text, such as BOS. What it puts after has no place in a prompt."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    return probe["input_ids"][: probe["special_tokens_mask"].index(0)]


def _stand_in(prompts: Prompts, place: int) -> Prompt:
    """A random usable prompt, for a place whose own is skipped."""
    count = len(prompts.dataset)
    rows = np.random.default_rng([prompts.config.seed, place, 1]).choice(count, min(count, STAND_INS), replace=False)
    for row in rows.tolist():
        if usable := take(prompts, [row]):
            return usable[0]
    raise UserError(f"{prompts.name}: all {len(rows):,} prompts tried are empty or too long. Check the data.")


def _room(prompts: Prompts) -> float:
    return prompts.context - prompts.config.infer.max_new_tokens if prompts.context else np.inf


def _too_long(prompts: Prompts, prompt: Prompt) -> bool:
    return len(prompt.ids) > max(0, _room(prompts))


def _is_bad(prompts: Prompts, prompt: Prompt) -> bool:
    return not prompt.ids or _too_long(prompts, prompt)


def _tally(prompts: Prompts, empty: list[int], bad: list[Prompt]) -> str:
    """`empty` are rows that have no Prompt among the `bad` ones."""
    long, faulty = [prompt for prompt in bad if prompt.ids], [prompt for prompt in bad if prompt.fault]
    counts = f"{len(empty) + len(bad) - len(long) - len(faulty):,} empty, {len(long):,} too long"
    counts += f", {len(faulty):,} unreadable" if faulty else ""
    tally = f"{prompts.name} has bad prompts: {counts}; first at row {min(empty + [p.id for p in bad]) + 1}."
    if faulty:
        first = min(faulty, key=lambda prompt: prompt.id)
        tally += f" The prompt of row {first.id + 1} {first.fault}."
    if not long:
        return tally
    limit = "chat.max_tokens" if prompts.context == prompts.config.chat.max_tokens else "the model's context"
    worst = max(long, key=lambda prompt: len(prompt.ids))
    return (
        f"{tally} The longest is row {worst.id + 1}: a prompt of {len(worst.ids)} tokens and "
        f"{prompts.config.infer.max_new_tokens} new ones exceed {limit} of {prompts.context}."
    )


def _refusal(prompts: Prompts, empty: list[int], bad: list[Prompt]) -> UserError:
    lower = " lower infer.max_new_tokens," if any(prompt.ids for prompt in bad) else ""
    return UserError(f'{_tally(prompts, empty, bad)} Fix them,{lower} or set data.bad_prompts = "skip".')


def _fields(config: Config) -> list[str]:
    """The columns that a prompt is made of."""
    fields = [name for _, name in FIELD.findall(config.data.prompt_template) if name]
    if config.data.prompt_template and not fields:
        raise UserError("data.prompt_template names no column, so all prompts would be equal. Add one as {column}.")
    return fields or [config.data.prompt_column]


def _find(prompts: Prompts, wanted: str) -> str | None:
    """The dataset's name for a column, in any letter case. "a.b" may be a key of the dicts in column a."""
    names = prompts.dataset.column_names
    alike = [wanted] if wanted in names else [name for name in names if name.strip().lower() == wanted.lower()]
    if len(alike) == 1:
        return alike[0]
    column, _, key = wanted.partition(".")
    inner = prompts.dataset[0][column] if column in names else None
    return wanted if isinstance(inner, dict) and key in inner else None


def _no_column(prompts: Prompts, name: str, way_out: str) -> UserError:
    return tables.no_column(prompts.name, prompts.dataset, name, way_out)


def _column(table: dict[str, list[Any]], name: str) -> list[Any]:
    column, _, key = name.partition(".")
    return table[name] if name in table else [(inner or {}).get(key) for inner in table[column]]


def _contents(prompts: Prompts, table: dict[str, list[Any]], indices: Sequence[int]) -> list[Content]:
    """Each row's text or messages, through data.prompt_template. "" if it is empty."""
    settings, unsaid = prompts.config.data, [{"role": "user", "content": ""}]
    if _left_to_reset(prompts):
        return [unsaid] * len(next(iter(table.values())))
    columns = {name: _column(table, _find(prompts, name) or name) for name in _fields(prompts.config)}
    contents: list[Content] = []
    for index, *values in zip(indices, *columns.values(), strict=False):
        row = dict(zip(columns, values, strict=True))
        cell = row.get(settings.prompt_column)
        is_text = not messages.is_spelled_out(cell) if isinstance(cell, str) else is_blank(cell)
        if isinstance(cell, list) or not (is_text or (settings.prompt_template and not isinstance(cell, str))):
            cell = messages.checked(cell, prompts.tokenizer, where(prompts, index), NOT_A_PROMPT, images=True)
            row[settings.prompt_column] = cell
        empty = _says_nothing(cell) if settings.prompt_column in row else all(map(is_blank, values))
        if not empty:
            contents.append(_fill(settings.prompt_template, row, settings.prompt_column))
        elif prompts.config.environment.name:  # its `reset` may fill it
            contents.append(cell if isinstance(cell, list) and cell else unsaid)
        else:
            contents.append("")
    return contents


def _fill(template: str, row: dict[str, Any], prompt_column: str) -> Any:
    """Values go in in one pass, so their own braces stay text. Of messages, the user's last is rewritten."""
    cell = row.get(prompt_column)
    if not template:
        return cell
    if not isinstance(cell, list):
        return FIELD.sub(lambda field: field[1] or _cell_text(row[field[2]]), template)
    last = max((place for place, message in enumerate(cell) if message["role"] == "user"), default=0)
    text = _fill(template, row | {prompt_column: cell[last]["content"]}, prompt_column)
    return [*cell[:last], cell[last] | {"content": text}, *cell[last + 1 :]]


def _cell_text(cell: Any) -> str:
    return "" if is_blank(cell) and not isinstance(cell, str) else str(cell)


def _says_nothing(content: Any) -> bool:
    if not isinstance(content, list):
        return is_blank(content)
    asked = [message for message in content if message["role"] == "user"] or content
    return all(is_blank(message["content"]) for message in asked)


def _size(content: Content, tools: list[Schema]) -> int:
    """In bytes, which follow tokens more closely than characters do. A message's frame takes about 16."""
    text = content if isinstance(content, str) else "".join(" " * 16 + message["content"] for message in content)
    calls = [] if isinstance(content, str) else [m["tool_calls"] for m in content if "tool_calls" in m]
    try:
        return len(text.encode()) + (len(str([tools, calls])) if text and (tools or calls) else 0)
    except UnicodeEncodeError:
        return UNREADABLE


def _tokenise(prompts: Prompts, indices: Sequence[int]) -> list[Prompt]:
    """A prompt for each row. An empty or unreadable one has no ids."""
    if not indices:
        return []
    table, taken = prompts.dataset[list(indices)], []
    columns = {key: _column(table, name) for key, name in reward_columns(prompts).items()}
    cells = {key: _column(table, name) for key, name in prompt_column(prompts).items()}
    contents = _contents(prompts, table, indices)
    rows = zip(indices, contents, tools_of(prompts, table, indices, contents), image_cells(prompts, table), strict=True)
    for place, (index, content, tools, cell) in enumerate(rows):
        prompt = Prompt(index, content, "", [], {key: values[place] for key, values in columns.items()}, tools)
        prompt.source, prompt.where = prompts.label, where(prompts, index)
        prompt.cell = {name: values[place] for name, values in cells.items()}
        try:
            _write(prompts, prompt, cell)
        except BadImage as error:
            prompt.fault = str(error)
        taken.append(prompt)
    start, texts = _start_tokens(prompts.tokenizer), ["" if p.fault or p.images else p.text for p in taken]
    encoded = prompts.tokenizer(texts, add_special_tokens=False, verbose=False)
    for prompt, ids in zip(taken, encoded["input_ids"], strict=True):
        # A chat template writes its own start token, and so may the author of a text prompt.
        ids = start + ids if ids and isinstance(prompt.content, str) and ids[: len(start)] != start else ids
        prompt.fault = prompt.fault or fault(prompts, ids=prompt.ids or ids)
        prompt.ids = [] if prompt.fault else prompt.ids or ids
    return taken


def _write(prompts: Prompts, prompt: Prompt, cell: Any) -> None:
    """Fill in a prompt's text, and if it has images, those and its tokens."""
    content, sources = place_images(prompts, prompt.content, cell, prompt.id)
    prompt.content, prompt.text = _render(prompts, content, prompt.tools, prompt.id)
    prompt.columns["rendered_prompt"], prompt.fault = prompt.text, fault(prompts, prompt.text)
    if sources and not prompt.fault:
        prompt.images = pictures.read(sources, prompts.name, prompts.config)
        prompt.ids = pictures.encode(prompt.text, prompt.images, prompts.config, where(prompts, prompt.id))
    if (name := prompts.image_column) in prompt.columns and name:
        shown = [images.Unopened(file) for file in prompt.images]
        is_one = len(shown) < 2 and not isinstance(cell, list) and name.strip().lower() != "images"
        prompt.columns[name] = next(iter(shown), None) if is_one else shown


def _render(prompts: Prompts, content: Content, tools: list[Schema], index: int) -> tuple[Content, str]:
    """A row's prompt as reward functions get it, and as the model gets it."""
    config = chat.with_tools(prompts.config, tools)
    if isinstance(content, str):
        if not (content and _is_chat(prompts, content)):
            return content, content
        content = [{"role": "user", "content": content}]
    if not prompts.tokenizer.chat_template:
        raise UserError(
            f"{where(prompts, index)} is a chat prompt, but the tokenizer has no chat template. "
            "Use an instruct model, or text without data.chat, data.system_prompt and images."
        )
    content = with_system_prompt(prompts, content)
    text = chat.render(content, prompts.tokenizer, config, where(prompts, index))
    chat.check_described(tools, text, where(prompts, index))
    return content, text
