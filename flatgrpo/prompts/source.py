"""From the rows of a dataset to prompts.

A `Source` is one dataset: `data.path`, `eval.path`, or a table of `data.mix` or `eval.sets`. It finds its columns once,
and then turns any row into a `Prompt`. A row that cannot be sampled from raises `BadPrompt`, and `data.bad_prompts`
says whether that ends the run or the row is skipped. One `Encoder` serves all sources, and knows what the model
can read.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from datasets import Dataset

from flatgrpo.chat.template import ChatTemplate
from flatgrpo.config import Config, DataConfig, Source as SourceConfig
from flatgrpo.errors import UserError, log
from flatgrpo.prompts import images, messages, tables
from flatgrpo.prompts.messages import BadPrompt, Content, Schema, is_blank
from flatgrpo.prompts.tables import Row, get_cell

CHECK_ROWS, CHECK_BYTES = 10_000, 10_000_000  # the most that is tokenised before a run
CHECK_IMAGE_ROWS = 16  # the most rows with images among those
PIXELS_PER_BYTE = 200  # roughly, to rank prompts with and without images by length
MESSAGE_FRAME = " " * 16  # stands for the tokens that a chat template puts around a message
SEEDS = 100_000  # rows for an environment that has no dataset
LONGEST_ANSWER = 10_000  # characters. Every sample's row has it, and a coding task's tests may take megabytes.
NOT_A_PROMPT = "the prompt must be text or {}. Check data.prompt_column, and give each prompt its own row."
NOT_A_CONVERSATION = "a conversation must be {}. Check data.messages_column."
VERL_ANSWER = "reward_model.ground_truth"
FIELD = re.compile(r"\{(\{[^{}]*\})\}|(?<!\\boxed)\{([^\W\d][\w .-]*)\}")  # {{text}} or {column} in a prompt template


@dataclass
class Prompt:
    id: int  # its row in the source
    source: str  # the name of its table in data.mix or eval.sets, or ""
    where: str  # its file and row, for messages
    content: Content  # text or messages, as reward functions get it
    tools: list[Schema]  # those of data.tools_column
    text: str = ""  # as the model gets it
    ids: list[int] = field(default_factory=list)
    images: tuple[bytes, ...] = ()  # their files, in order
    columns: Row = field(default_factory=dict)  # the rest of its row, for reward functions
    cell: Row = field(default_factory=dict)  # its prompt column as the dataset has it, for an environment's `reset`

    @property
    def answer(self) -> str | None:
        """The gold answer as text to store. A long one loses its middle, since the result often comes last."""
        value, half = self.columns.get("answer"), LONGEST_ANSWER // 2
        if messages.is_missing(value):
            return None
        text = tables.as_text(value)
        return text if len(text) <= LONGEST_ANSWER else f"{text[:half]} … {text[-half:]}"


class Encoder:
    """Turns text and images into tokens, and raises `BadPrompt` for what the model cannot read."""

    def __init__(self, config: Config, template: ChatTemplate, max_tokens: int | None, vocab_size: int | None) -> None:
        self.template = template
        self.tokenizer = template.tokenizer
        self.model = config.model
        self.sees_images = images.sees_images(config.model.name)
        self.max_tokens = max_tokens  # of a prompt and all that follows it
        self.vocab_size = vocab_size  # the model's, which may be less than the tokenizer's
        self.max_new_tokens = config.infer.max_new_tokens
        self.room = max(0, max_tokens - self.max_new_tokens) if max_tokens else np.inf  # for a prompt
        self.limit_name = "chat.max_tokens" if max_tokens == config.chat.max_tokens else "the model's context"
        # Of the special tokens around a text, those before it (such as BOS) belong in a prompt, and those after do not.
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        self.start_ids = probe["input_ids"][: probe["special_tokens_mask"].index(0)]

    def render(self, prompt: Prompt) -> str:
        """The text that the model gets."""
        if isinstance(prompt.content, str):
            return prompt.content
        if not self.tokenizer.chat_template:
            raise UserError(
                f"{prompt.where} is a chat prompt, but the tokenizer has no chat template. "
                "Use an instruct model, or text without data.chat, data.system_prompt and images."
            )
        return self.template.render(prompt.content, prompt.where, prompt.tools)

    def encode(self, text: str, files: Sequence[bytes] = (), where: str = "", exact: bool = True) -> list[int]:
        """The tokens of a text in which the chat template has marked the images. See `images.encode` for `exact`."""
        if files:
            return images.encode(self.model, text, files, where, exact)
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def check_text(self, text: str) -> None:
        """JSON can spell half of a surrogate pair, which no tokenizer takes."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = text[error.start]
            raise BadPrompt(f"holds half of a character ({half!a}), as when an emoji is cut in two") from None

    def check_ids(self, ids: Sequence[int]) -> None:
        highest = max(ids, default=0)
        if self.vocab_size and highest >= self.vocab_size:
            token = self.tokenizer.convert_ids_to_tokens(highest)
            raise BadPrompt(f"holds the token {token}, for which the model has no embedding")

    def check_prompt(self, ids: list[int]) -> None:
        self.check_ids(ids)
        if not ids:
            raise BadPrompt("is empty", "empty")
        if len(ids) > self.room:
            message = (
                f"a prompt of {len(ids)} tokens and {self.max_new_tokens} new ones exceed {self.limit_name} "
                f"of {self.max_tokens}"
            )
            raise BadPrompt(message, "too long", len(ids))

    def with_observation(self, prompt: Prompt, text: str) -> Prompt:
        """The prompt with the text of an environment's `reset` at the end of its last message."""
        assert isinstance(prompt.content, list)
        if not text:
            if _says_nothing(prompt.content):
                raise BadPrompt("is empty, and reset returned no text. Return some, or set data.prompt_column")
            return prompt
        *earlier, last = prompt.content
        added = text if isinstance(last["content"], str) else [{"type": "text", "text": text}]
        prompt = replace(prompt, content=[*earlier, last | {"content": last["content"] + added}])
        prompt.text = self.render(prompt)
        prompt.ids = self.encode(prompt.text, prompt.images, prompt.where, exact=False)
        if len(prompt.ids) > self.room:
            raise BadPrompt(
                f"has {len(prompt.ids)} tokens with the text of reset, and there is room for {self.room}. "
                "Shorten that, or lower infer.max_new_tokens"
            )
        self.check_ids(prompt.ids)
        return prompt


class BadRows:
    """Counts the bad prompts of a source, and keeps one example of each kind."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.counts = Counter[str]()
        self.first_row = np.inf
        self.examples: dict[str, tuple[int, int, str]] = {}  # the longest, or else the first: -tokens, row, message

    def add(self, index: int, error: BadPrompt) -> None:
        self.counts[error.kind] += 1
        self.first_row = min(self.first_row, index + 1)
        example = -error.tokens, index + 1, str(error)
        self.examples[error.kind] = min(example, self.examples.get(error.kind, example))

    def __str__(self) -> str:
        counts, examples = f"{self.counts['empty']:,} empty, {self.counts['too long']:,} too long", ""
        if self.counts["unreadable"]:
            counts += f", {self.counts['unreadable']:,} unreadable"
            examples += " The prompt of row {1} {2}.".format(*self.examples["unreadable"])
        if self.counts["too long"]:
            examples += " The longest is row {1}: {2}.".format(*self.examples["too long"])
        return f"{self.path} has bad prompts: {counts}; first at row {self.first_row}.{examples}"

    def error(self, can_skip: bool = True) -> UserError:
        lower = ", or lower infer.max_new_tokens" if self.counts["too long"] else ""
        if can_skip:
            return UserError(f'{self} Fix them{lower}, or set data.bad_prompts = "skip".')
        return UserError(f"{self} No prompt is left. Fix them{lower}.")


def load_sources(config: Config, section: str, encoder: Encoder) -> list["Source"]:
    """The sources of the section "data" or "eval". One that is given by `path` is a mix of one, with no name."""
    if section == "eval" and not config.eval.on:
        return []
    named = config.data.mix if section == "data" else config.eval.sets
    if not named:
        return [Source(config, section, getattr(config, section), encoder)]
    sources = []
    for table in named:
        try:
            sources.append(Source(config, section, table, encoder))
        except UserError as error:
            raise UserError(f'{error} The source "{table.name}" can have such a key in its own table.') from None
    return sources


class Source:
    """A dataset, and all it takes to turn its rows into prompts."""

    def __init__(self, config: Config, section: str, table: SourceConfig, encoder: Encoder) -> None:
        """`table` is [data], [eval] or a named table. What it does not say of a row's meaning, [data] says."""
        own = table.model_dump(include=set(DataConfig.model_fields), exclude_none=True)
        self.settings = settings = config.data.model_copy(update=own)
        self.name: str = getattr(table, "name", "")
        self.weight: float = getattr(table, "weight", 1.0)
        self.path = settings.path or config.environment.name
        self.encoder = encoder
        self.has_environment = bool(config.environment.name)
        self.has_conversations = section == "data" and bool(settings.messages_column)

        # The names of the columns that a prompt is made of.
        self.fields = [name for _, name in FIELD.findall(settings.prompt_template) if name]
        if not settings.prompt_template:
            self.fields = [settings.prompt_column]
        elif not self.fields:
            raise UserError("data.prompt_template names no column, so all prompts would be equal. Add one as {column}.")

        if self.has_conversations:
            self.dataset = tables.load(settings, section, [settings.messages_column])
            if settings.messages_column not in self.dataset.column_names:
                raise self.no_column(settings.messages_column, "Set data.messages_column.")
        elif self.has_environment and not settings.path:
            self.dataset = Dataset.from_dict({"seed": range(SEEDS)})
        else:
            self.dataset = tables.load(settings, section, self.fields)
        self.images = images.SourceImages(self)
        if section == "eval" and 0 < config.eval.max_prompts < len(self):
            self.dataset = self.dataset.select(range(config.eval.max_prompts))

        # Each maps the name under which the user's template or functions get a column to the dataset's name for it.
        self.field_columns: dict[str, str] = {}
        self.reward_columns: dict[str, str] = {}
        self.prompt_cell: dict[str, str] = {}
        if not self.has_conversations:
            self._find_prompt_columns()
        self.tools_column = None
        if settings.tools_column and settings.tools_column not in self.fields:
            self.tools_column = self.find(settings.tools_column, "data.tools_column")
        needs_chat = config.chat.tools or config.chat.environment or self.has_environment or self.images.column
        self.is_chat = bool(settings.chat or settings.system_prompt or needs_chat)  # text becomes a user's message

    def _find_prompt_columns(self) -> None:
        settings = self.settings
        for name in self.fields:
            if column := self.find(name):
                self.field_columns[name] = column
            elif settings.prompt_template:
                raise self.no_column(name, f"Fix data.prompt_template, where {{{{{name}}}}} gives the text {{{name}}}.")
            elif not (self.has_environment and name == "prompt"):  # an environment's `reset` may write all of it
                raise self.no_column(name, "Set data.prompt_column.")
        prompt, answer = self.find(settings.prompt_column), self.find(settings.answer_column, "data.answer_column")
        if prompt:
            self.prompt_cell = {settings.prompt_column: prompt}
        taken = [answer] if settings.prompt_template else [answer, prompt]
        self.reward_columns = {name: name for name in self.dataset.column_names if name not in taken}
        if answer:
            self.reward_columns |= {settings.answer_column: answer, "answer": answer}
        elif self.find(VERL_ANSWER):
            self.reward_columns["answer"] = VERL_ANSWER

    def find(self, wanted: str, setting: str = "") -> str | None:
        """The dataset's name for a column, in any letter case. "a.b" may be a key of the dicts in column a.

        If a `setting` names the column, it must be there, unless the setting has its default.
        """
        names = self.dataset.column_names
        alike = [wanted] if wanted in names else [name for name in names if name.strip().lower() == wanted.lower()]
        if len(alike) == 1:
            return alike[0]
        outer, _, key = wanted.partition(".")
        inner = self.dataset[0][outer] if outer in names else None
        if isinstance(inner, dict) and key in inner:
            return wanted
        if setting and wanted != DataConfig.model_fields[setting.removeprefix("data.")].default:
            raise self.no_column(wanted, f"Set {setting}.")
        return None

    def no_column(self, name: str, way_out: str) -> UserError:
        names = self.dataset.column_names
        if set(names) <= {"image", "label"}:  # all that `datasets` makes of a folder of images
            for file in sorted(tables.expanded(self.path).glob("*")):
                if file.suffix.lower() in tables.FILE_TYPES and file.name not in ("state.json", "dataset_info.json"):
                    way_out = (
                        f"It was read as a folder of images. Name the file with the rows, such as {file}, as the path."
                    )
                    break
        return UserError(f'{self.path} has no column "{name}". Its columns: {", ".join(names)}. {way_out}')

    def __len__(self) -> int:
        return len(self.dataset)

    @cached_property
    def digest(self) -> str:
        """Tells whether the rows have changed."""
        return tables.digest(self.dataset)

    def where(self, index: int) -> str:
        return f"{self.path}, row {index + 1}" if self.settings.path else f"{self.path}, seed {index}"

    def rows(self, indices: Sequence[int]) -> Iterator[tuple[int, Row]]:
        """Each index with its row. Rows that may hold images are read a few at a time."""
        return tables.rows(self.dataset, indices, images.FEW_ROWS if self.images.model_sees else 1000)

    def take(self, indices: Sequence[int]) -> list[Prompt]:
        """The prompts of some rows. Bad ones are refused, or left out."""
        bad = BadRows(self.path)
        prompts = self._tokenized(indices, bad)
        if bad.counts and self.settings.bad_prompts == "refuse":
            raise bad.error()
        return prompts

    def log_unused_images(self) -> None:
        self.images.log_unused()

    def conversation(self, index: int) -> Prompt:
        """A row of data.messages_column: its messages, tools and images, with no text or tokens."""
        return self._prompt(*next(self.rows([index])))

    def has_images(self) -> bool:
        """Whether any row has some, in a column or in its messages."""
        if self.images.column or not self.images.model_sees:
            return bool(self.images.column)
        return any(images.parts(self._content(row, self.where(index))) for index, row in self.rows(range(len(self))))

    def check(self) -> None:
        """Find bad prompts now, not hours into the run. All are read, which is cheap, and the longest are tokenised."""
        self.images.log_unused()
        bad, answer, has_text = BadRows(self.path), self.reward_columns.get("answer"), False
        sizes = np.zeros(len(self), np.int32)  # [rows] in bytes, which follow tokens closely; 0 for a bad row
        has_images, unanswered = np.zeros((2, len(self)), bool)
        for index, row in self.rows(range(len(self))):
            unanswered[index] = bool(answer) and is_blank(get_cell(row, answer))
            try:
                where, content, tools = self._read(index, row)
                text = _all_text(content, tools)
                self.encoder.check_text(text)
                pixels = self.images.count_pixels(content, row, where)
            except BadPrompt as error:
                bad.add(index, error)
                continue
            sizes[index], has_images[index] = len(text.encode()) + pixels // PIXELS_PER_BYTE, pixels
            has_text |= isinstance(content, str)
        if self.tools_column and has_text and not self.is_chat:
            log(f"{self.path}: text prompts are not given their tools. To have the template write them, set data.chat.")
        if unanswered.any():
            log(f"{self.path} has rows with no answer: {unanswered.sum():,}; first at row {unanswered.argmax() + 1}.")
        self._check_longest(sizes, has_images, bad)
        none_left = bad.counts.total() == len(self)
        if none_left or (bad.counts and self.settings.bad_prompts == "refuse"):
            raise bad.error(can_skip=not none_left)
        if bad.counts:
            log(f"{bad} They are skipped.")

    def _check_longest(self, sizes: np.ndarray, has_images: np.ndarray, bad: BadRows) -> None:
        """Tokenise rows from the longest down, until the rest must fit or enough time has gone into it."""
        readable = np.count_nonzero(sizes)
        rows = np.argsort(-sizes, kind="stable")[:readable]
        rows = rows[~has_images[rows] | (np.cumsum(has_images[rows]) <= CHECK_IMAGE_ROWS)][:CHECK_ROWS]
        rows = rows[np.cumsum(sizes[rows]) - sizes[rows] < CHECK_BYTES].tolist()
        for first in range(0, len(rows), 100):
            prompts = self._tokenized(rows[first : first + 100], bad)
            if prompts and len(prompts[-1].text.encode()) < self.encoder.room and not has_images.any():
                return  # a token is at least a byte, so the shorter ones fit too
        if len(rows) < readable:
            log(f"{self.path}: only the {len(rows):,} longest prompts were checked for length. More may be too long.")

    def _tokenized(self, indices: Sequence[int], bad: BadRows) -> list[Prompt]:
        """The whole prompts of some rows. Those that raise `BadPrompt` go to `bad`."""
        encoder, rendered, usable = self.encoder, [], []
        for index, row in self.rows(indices):
            try:
                prompt = self._prompt(index, row)
                prompt.text = encoder.render(prompt)
                encoder.check_text(prompt.text)
                rendered.append(prompt)
            except BadPrompt as error:
                bad.add(index, error)
        if not rendered:
            return []
        # In one call, the tokenizer uses all cores.
        batch = encoder.tokenizer([prompt.text for prompt in rendered], add_special_tokens=False, verbose=False)
        for prompt, ids in zip(rendered, batch["input_ids"], strict=True):
            try:
                if prompt.images:
                    ids = encoder.encode(prompt.text, prompt.images, prompt.where)
                # A chat template writes its own start token, and so may the author of a text prompt.
                elif ids and isinstance(prompt.content, str) and ids[: len(encoder.start_ids)] != encoder.start_ids:
                    ids = encoder.start_ids + ids
                encoder.check_prompt(ids)
                usable.append(replace(prompt, ids=ids))
            except BadPrompt as error:
                bad.add(prompt.id, error)
        return usable

    def _prompt(self, index: int, row: Row) -> Prompt:
        """A row's prompt with its images, system prompt and columns. It has no text or tokens yet."""
        where, content, tools = self._read(index, row)
        if self.is_chat:
            content = messages.as_chat(content)
        content, files = self.images.read(content, row, where)
        if self.settings.system_prompt and isinstance(content, list) and content[0]["role"] != "system":
            system = [{"role": "system", "content": self.settings.system_prompt}]
            content = messages.parse(system, self.encoder.template, "data.system_prompt") + content
        columns = _cells(row, self.reward_columns)
        if self.images.column in columns:
            columns[self.images.column] = self.images.for_rewards(files, row)
        cell = _cells(row, self.prompt_cell)
        return Prompt(index, self.name, where, content, tools, images=files, columns=columns, cell=cell)

    def _read(self, index: int, row: Row) -> tuple[str, Content, list[Schema]]:
        """Where a row is, its text or messages, and its tools. This is the cheap part of making a prompt."""
        where = self.where(index)
        content = self._content(row, where)
        if not content:
            raise BadPrompt("is empty", "empty")
        tools = get_cell(row, self.tools_column)
        if tools and (self.is_chat or isinstance(content, list)):  # without a chat, the column is just data
            return where, content, messages.schemas(tools, where)
        return where, content, []

    def _content(self, row: Row, where: str) -> Content:
        """A row's text or messages, through data.prompt_template. "" if it is empty."""
        template, column = self.settings.prompt_template, self.settings.prompt_column
        if self.has_conversations:
            cell = row[self.settings.messages_column]
            return "" if is_blank(cell) else messages.parse(cell, self.encoder.template, where, NOT_A_CONVERSATION)

        values = _cells(row, self.field_columns)
        cell = values.get(column)
        if isinstance(cell, str):
            is_messages = messages.is_spelled_out(cell)
        else:  # a template can write a number or a date, and without one `parse` refuses it
            is_messages = isinstance(cell, list) or not (template or is_blank(cell))
        if is_messages:
            cell = messages.parse(cell, self.encoder.template, where, NOT_A_PROMPT)

        is_empty = _says_nothing(cell) if column in values else all(map(is_blank, values.values()))
        if is_empty and self.has_environment:  # its `reset` may fill it
            return cell if is_messages and cell else messages.as_chat("")
        if is_empty:
            return ""
        if not template:
            return cell
        if not is_messages:
            return _fill(template, values)
        last = max((place for place, message in enumerate(cell) if message["role"] == "user"), default=0)
        cell[last]["content"] = _fill(template, values | {column: cell[last]["content"]})
        return cell


def _cells(row: Row, columns: dict[str, str]) -> Row:
    return {name: get_cell(row, column) for name, column in columns.items()}


def _fill(template: str, values: Row) -> str:
    """The values go in in one pass, so their own braces stay text."""

    def value_of(match: re.Match[str]) -> str:
        value = match[1] or values[match[2]]
        return "" if messages.is_missing(value) else str(value)

    return FIELD.sub(value_of, template)


def _says_nothing(content: Any) -> bool:
    if not isinstance(content, list):
        return is_blank(content)
    asked = [message for message in content if message["role"] == "user"] or content
    return all(is_blank(message["content"]) for message in asked)


def _all_text(content: Content, tools: list[Schema]) -> str:
    """About as long as what the chat template would write, and much faster to make."""
    if isinstance(content, list):
        content = "".join([f"{MESSAGE_FRAME}{x['content']}{x.get('tool_calls', '')}" for x in content])
    return content + str(tools) if tools else content
