"""From the rows of a dataset to prompts.

A `Source` is one dataset: `data.path`, `eval.path`, or a table of `data.mix` or `eval.sets`. It finds its columns once,
and then turns any row into a `Prompt`. A row that cannot be sampled from raises `BadPrompt`, and `data.bad_prompts`
says whether that ends the run or the row is skipped. One `Encoder` serves all sources, and knows what the model
can read.
"""

import json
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
from flatgrpo.model import loading, vision
from flatgrpo.prompts import images, messages, splits, tables
from flatgrpo.prompts.messages import BadPrompt, Content, Message, Schema, as_chat, is_blank
from flatgrpo.prompts.tables import Row, get_cell
from flatgrpo.rewards.reward import Reward, is_missing, why_unscored
from flatgrpo.runs import migrate

CHECK_ROWS, CHECK_BYTES = 10_000, 10_000_000  # the most that is tokenised before a run
CHECK_IMAGE_ROWS = 16  # the most rows with images among those
CHECK_PIXELS = 300_000_000  # the most that is decoded before a run
PIXELS_PER_BYTE = 200  # roughly, to rank prompts with and without images by length
SEEDS = 100_000  # rows for an environment that has no dataset
LONGEST_ANSWER = 10_000  # characters. Every sample's row has it, and a coding task's tests may take megabytes.
VERL_ANSWER = "reward_model.ground_truth"
FIELD = re.compile(r"\{(\{[^{}]*\})\}|(?<!\\boxed)\{([^\W\d][\w .-]*)\}")  # {{text}} or {column} in a prompt template
BadRows = dict[int, tuple[str, str]]  # by row: the kind and the message of its `BadPrompt`


@dataclass
class Prompt:
    id: int  # its index among the source's rows that are in use
    row: int  # and among all of them, from 0
    source: str  # the name of its table in data.mix or eval.sets, or ""
    where: str  # its file and row, for messages
    content: Content  # text or messages, as reward functions get it
    tools: list[Schema]  # those of data.tools_column
    images: tuple[bytes, ...]  # their files, in order
    columns: Row  # the rest of its row, for reward functions
    cell: Row  # its prompt column as the dataset has it, for an environment's `reset`
    text: str = ""  # as the model gets it
    ids: list[int] = field(default_factory=list)

    @property
    def answer(self) -> str | None:
        """The gold answer as text to store. A long one loses its middle, since the result often comes last."""
        value = self.columns.get("answer")
        if is_missing(value):
            return None
        text, half = tables.as_text(value), LONGEST_ANSWER // 2
        return text if len(text) <= LONGEST_ANSWER else f"{text[:half]} … {text[-half:]}"


class Encoder:
    """Turns text and images into tokens, and raises `BadPrompt` for what the model cannot read."""

    def __init__(self, config: Config, template: ChatTemplate, max_tokens: int | None, vocab_size: int | None) -> None:
        self.template = template
        self.tokenizer = template.tokenizer
        self.model = config.model
        name = config.model.name
        has_tower = vision.takes_images(loading.load_model_config(name))
        self.sees_images = has_tower and bool(vision.processor_files(name, {}))
        self.max_image_pixels = config.data.max_image_pixels
        self.max_tokens = max_tokens  # of a prompt and all that follows it
        self.vocab_size = vocab_size  # the model's, which may be less than the tokenizer's
        self.max_new_tokens = config.infer.max_new_tokens
        self.room = (max_tokens or np.inf) - self.max_new_tokens  # for a prompt
        self.limit_name = "chat.max_tokens" if max_tokens == config.chat.max_tokens else "the model's context"
        # Of the special tokens around a text, those before it (such as BOS) belong in a prompt, and those after do not.
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        self.start_ids = probe.input_ids[: probe.special_tokens_mask.index(0)]

    @classmethod
    def load(cls, config: Config, tools: Sequence[Schema] = ()) -> "Encoder":
        """For a run's model and chat template. Every conversation has the `tools`."""
        model_config, tokenizer = loading.load_model_config(config.model.name), loading.load_chat_tokenizer(config)
        template = ChatTemplate(tokenizer, tools, config.data.chat_template_kwargs, config.chat)
        if tools:
            template.check_tools(f"{config.data.system_prompt} {config.data.prompt_template}")
        max_tokens = min(filter(None, (loading.context_length(model_config), config.chat.max_tokens)), default=None)
        return cls(config, template, max_tokens, model_config.get_text_config().vocab_size)

    def processor(self) -> vision.Processor:
        return vision.load_processor(self.model.name, self.model.processor_kwargs)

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

    def encode(self, text: str, files: Sequence[bytes], where: str, exact: bool = True) -> list[int]:
        """The tokens of a text in which the chat template has marked the images. See `images.encode` for `exact`."""
        if files:
            return images.encode(self.processor(), text, files, where, exact)
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def take_images(self, conversation: list[Message]) -> tuple[bytes, ...]:
        """See `images.take`."""
        if images.parts(conversation) and not self.sees_images:
            raise BadPrompt(f'has an image, but "{self.model.name}" takes none, or lacks its processor\'s files')
        return images.take(conversation, self.max_image_pixels)

    def without_markers(self, conversation: list[Message]) -> list[Message]:
        """A copy in whose text nothing passes for the place of an image."""
        return json.loads(re.sub(images.reserved(self.processor()), "", json.dumps(conversation, default=str)))

    def check_text(self, text: str) -> None:
        """JSON can spell half of a surrogate pair, which no tokenizer takes."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadPrompt(f"holds half of a character ({text[error.start]!a}), as of an emoji cut in two") from None

    def check_ids(self, ids: Sequence[int]) -> None:
        if self.vocab_size and max(ids) >= self.vocab_size:
            token = self.tokenizer.convert_ids_to_tokens(max(ids))
            raise BadPrompt(f"holds the token {token}, for which the model has no embedding")

    def check_prompt(self, ids: list[int]) -> None:
        if not ids:
            raise BadPrompt("is empty", "empty")
        self.check_ids(ids)
        if len(ids) > self.room:
            raise BadPrompt(
                f"is too long: {len(ids)} tokens and {self.max_new_tokens} new ones exceed {self.limit_name} of "
                f"{self.max_tokens}. Shorten it, or lower infer.max_new_tokens",
                "too long",
            )

    def with_observation(self, prompt: Prompt, text: str) -> Prompt:
        """The prompt with the text of an environment's `reset` at the end of its last message."""
        if not text:
            if _says_nothing(prompt.content):
                raise BadPrompt("is empty, and reset returned no text. Return some, or set data.prompt_column")
            return prompt
        *earlier, last = as_chat(prompt.content)
        added = text if isinstance(last["content"], str) else [{"type": "text", "text": text}]
        prompt = replace(prompt, content=[*earlier, last | {"content": last["content"] + added}])
        prompt.text = self.render(prompt)
        prompt.ids = self.encode(prompt.text, prompt.images, prompt.where, exact=False)
        try:
            self.check_prompt(prompt.ids)
        except BadPrompt as error:
            raise BadPrompt(f"with the text of reset {error}") from None
        return prompt


def load_sources(config: Config, section: str, encoder: Encoder) -> list["Source"]:
    """The sources of the section "data" or "eval". One that is given by `path` is a mix of one, with no name."""
    if section == "eval" and not config.eval.on:
        return []
    named = config.data.mix if section == "data" else config.eval.sets
    return [Source(config, section, table, encoder) for table in named or [getattr(config, section)]]


class Source:
    """A dataset, and all it takes to turn its rows into prompts."""

    def __init__(self, config: Config, section: str, table: SourceConfig, encoder: Encoder) -> None:
        """`table` is [data], [eval] or a named table. What it does not say of a row's meaning, [data] says."""
        own = table.model_dump(include=set(DataConfig.model_fields), exclude_none=True)
        self.settings = settings = config.data.model_copy(update=own)
        self.name: str = getattr(table, "name", "")
        self.weight: float = getattr(table, "weight", 1.0)
        self.path = settings.path or config.environment.name or config.agent.label
        self.encoder = encoder
        self.has_environment = bool(config.environment.name or config.agent.on)  # either may write all of the prompt
        self.old_digests = migrate.old_digests(config.output_dir)
        self.keeps_all_rows = self.old_digests is not None and section == "data"  # so that a stored run keeps its order
        self.task_columns: dict[str, str] = {}  # those of `reward_columns` that an environment makes its task from
        self.rewards: list[Reward] = []  # a row that they cannot score is bad
        self.has_conversations = section == "data" and bool(settings.messages_column)

        # The names of the columns that a prompt is made of.
        self.column = settings.messages_column if self.has_conversations else settings.prompt_column
        self.template = "" if self.has_conversations else settings.prompt_template
        self.fields = [name for _, name in FIELD.findall(self.template) if name] if self.template else [self.column]
        if not self.fields:
            raise UserError("data.prompt_template names no column, so all prompts would be equal. Add one as {column}.")

        try:
            if self.has_environment and not settings.path:
                found = Dataset.from_dict({"seed": range(SEEDS)})
            else:
                found = tables.load(settings, section, self.fields)
            if self.old_digests is None:
                self.dataset, rows = splits.choose(found, settings, section)
            else:
                self.dataset, rows = migrate.choose_rows(found, settings, section, splits.choose)
            self.row_numbers: Sequence[int] = range(len(self.dataset))  # in the file, of the rows that are in use
            self.keep(rows)
            self.images = images.SourceImages(self)
            self._find_columns()
        except UserError as error:
            hint = f' The source "{self.name}" can have such a key in its own table.' if self.name else ""
            raise UserError(f"{error}{hint}") from None
        needs_chat = config.chat.tools or config.chat.environment or config.environment.name or self.images.column
        self.is_chat = settings.chat or settings.system_prompt or needs_chat  # text becomes a user's message

    def keep(self, indices: Sequence[int]) -> None:
        """Go on with only these rows."""
        if len(indices) < len(self):
            self.dataset = self.dataset.select(indices, keep_in_memory=True)
            self.row_numbers = [self.row_numbers[index] for index in indices]

    def _find_columns(self) -> None:
        """Each dict maps the name under which the template or a user's function gets a column to the dataset's name."""
        self.field_columns: dict[str, str] = {}
        self.reward_columns = self.prompt_cell = dict[str, str]()
        for name in self.fields:
            if column := self.find(name):
                self.field_columns[name] = column
            elif self.template:
                raise self.no_column(name, f"Fix data.prompt_template, where {{{{{name}}}}} gives the text {{{name}}}.")
            elif not (self.has_environment and name == "prompt"):
                setting = "messages_column" if self.has_conversations else "prompt_column"
                raise self.no_column(name, f"Set data.{setting}.")
        self.tools_column = "" if self.settings.tools_column in self.fields else self.column_of("tools_column")
        if self.has_conversations:
            return

        prompt, answer = self.find(self.column), self.column_of("answer_column")
        self.prompt_cell = {self.column: prompt} if prompt else {}
        taken = [answer] if self.template else [answer, prompt]
        self.reward_columns = {name: name for name in self.dataset.column_names if name not in taken}
        if answer:
            self.reward_columns |= {self.settings.answer_column: answer, "answer": answer}
        elif self.find(VERL_ANSWER):
            self.reward_columns["answer"] = VERL_ANSWER

    def find(self, wanted: str) -> str:
        """The dataset's name for a column, in any letter case, or "". "a.b" may be a key of the dicts in column a."""
        names = self.dataset.column_names
        alike = [wanted] if wanted in names else [name for name in names if name.strip().lower() == wanted.lower()]
        if len(alike) == 1:
            return alike[0]
        outer, _, key = wanted.partition(".")
        inner = self.dataset[0][outer] if outer in names else None
        return wanted if isinstance(inner, dict) and key in inner else ""

    def column_of(self, setting: str) -> str:
        """The column that a setting of [data] names. It must be there, unless the setting is empty or the default."""
        wanted = getattr(self.settings, setting)
        if wanted not in ("", DataConfig.model_fields[setting].default) and not self.find(wanted):
            raise self.no_column(wanted, f"Set data.{setting}.")
        return self.find(wanted)

    def no_column(self, name: str, way_out: str) -> UserError:
        names = self.dataset.column_names
        if set(names) <= {"image", "label"}:  # all that `datasets` makes of a folder of images
            way_out += " A folder of images gives no other columns. Name the file with the rows as the path."
        return UserError(f'{self.path} has no column "{name}". Its columns: {", ".join(names)}. {way_out}')

    def __len__(self) -> int:
        return len(self.dataset)

    @cached_property
    def rows_digest(self) -> str:
        return tables.digest(images.undecoded(self.dataset, self.dataset.column_names))

    @cached_property
    def digest(self) -> str:
        """Tells whether the rows have changed. A stored run goes on with the digest that it has for the same rows."""
        if self.old_digests == {}:
            return migrate.old_digest(self.dataset)
        return (self.old_digests or {}).get(self.rows_digest, self.rows_digest)

    def where(self, index: int) -> str:
        return self.where_in_file(self.row_numbers[index])

    def where_in_file(self, row: int) -> str:
        return f"{self.path}, row {row + 1}" if self.settings.path else f"{self.path}, seed {row}"

    @staticmethod
    def cells(row: Row, columns: dict[str, str]) -> Row:
        return {name: get_cell(row, column) for name, column in columns.items()}

    def reward_rows(self) -> Iterator[Row]:
        """The columns that rewards get, of each row that they can score."""
        for _, row in self.rows(range(len(self))):
            if not self._why_unscored(row):
                yield self.cells(row, self.reward_columns)

    def _why_unscored(self, row: Row) -> str:
        try:
            why = why_unscored(self.rewards, self.cells(row, self.reward_columns))
        except UserError as error:  # a built-in grader cannot read its answer
            return f"cannot be graded. {str(error).rstrip('.')}"
        if why and not self.settings.allow_unanswered:
            return f"{why}. If the other rewards are enough for such rows, set data.allow_unanswered"
        return ""

    def rows(self, indices: Sequence[int]) -> Iterator[tuple[int, Row]]:
        """Each index with its row."""
        return tables.rows(self.dataset, indices, tables.FEW_ROWS if self.encoder.sees_images else 1000)

    def take(self, indices: Sequence[int]) -> list[Prompt]:
        """The prompts of some rows. Bad ones are refused, or left out."""
        bad: BadRows = {}
        prompts = self._tokenized(indices, bad)
        self._refuse(bad)
        return prompts

    def conversation(self, index: int) -> Prompt:
        """A row of data.messages_column: its messages, tools and images, with no text or tokens."""
        return self._prompt(index, self.dataset[index])

    def has_images(self) -> bool:
        """Whether any row has some, in a column or in its messages."""
        if self.images.column or not self.encoder.sees_images:
            return bool(self.images.column)
        return any(images.parts(self._content(row, self.where(index))) for index, row in self.rows(range(len(self))))

    def check(self) -> None:
        """Find bad prompts now, not hours into the run. All are read, which is cheap, and the longest are tokenised."""
        self.images.log_unused()
        bad: BadRows = {}
        has_text, pixels_seen = False, 0
        sizes = np.zeros(len(self), np.int32)  # [rows] in bytes, which follow tokens closely; 0 for a bad row
        has_images = np.zeros(len(self), bool)
        for index, row in self.rows(range(len(self))):
            try:
                content, tools, files = self.read(index, row)
                text = _all_text(content, tools)
                self.encoder.check_text(text)
                pixels = self.images.count_pixels(files, decode=pixels_seen < CHECK_PIXELS)
            except BadPrompt as error:
                bad[index] = error.kind, str(error)
                continue
            sizes[index], has_images[index] = len(text.encode()) + pixels // PIXELS_PER_BYTE, pixels
            pixels_seen += pixels
            has_text |= isinstance(content, str)
        if self.tools_column and has_text and not self.is_chat:
            log(f"{self.path}: text prompts are not given their tools. To have the template write them, set data.chat.")
        self._check_longest(sizes, has_images, bad)
        if len(bad) == len(self):
            raise UserError(f"{self._describe(bad)} No prompt is left. Fix them.")
        self._refuse(bad)
        if bad:
            log(f"{self._describe(bad)} They are skipped.")

    def _check_longest(self, sizes: np.ndarray, has_images: np.ndarray, bad: BadRows) -> None:
        """Tokenise rows from the longest down, until the rest must fit or enough time has gone into it."""
        readable = len(self) - len(bad)
        rows = np.argsort(-sizes, kind="stable")[:readable]
        rows = rows[~has_images[rows] | (has_images[rows].cumsum() <= CHECK_IMAGE_ROWS)][:CHECK_ROWS]
        rows = rows[sizes[rows].cumsum() - sizes[rows] < CHECK_BYTES].tolist()
        for first in range(0, len(rows), 100):
            prompts = self._tokenized(rows[first : first + 100], bad)
            if prompts and len(prompts[-1].text.encode()) < self.encoder.room and not has_images.any():
                return  # a token is at least a byte, so the shorter ones fit too
        if len(rows) < readable:
            log(f"{self.path}: only the {len(rows):,} longest prompts were checked for length. More may be too long.")

    def _refuse(self, bad: BadRows) -> None:
        if bad and self.settings.bad_prompts == "refuse":
            raise UserError(f'{self._describe(bad)} Fix them, or set data.bad_prompts = "skip".')

    def _describe(self, bad: BadRows) -> str:
        """How many there are of each kind, and the first of each that was found."""
        counts = Counter(kind for kind, _ in bad.values())
        by_row = {self.row_numbers[index] + 1: fault for index, fault in bad.items()}
        examples = {kind: f"The prompt of row {row} {why}." for row, (kind, why) in reversed(by_row.items())}
        counted = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
        return f"{self.path} has bad prompts: {counted}; first at row {min(by_row)}. {' '.join(examples.values())}"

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
                bad[index] = error.kind, str(error)
        if not rendered:
            return []
        # In one call, the tokenizer uses all cores.
        batch = encoder.tokenizer([prompt.text for prompt in rendered], add_special_tokens=False, verbose=False)
        for prompt, ids in zip(rendered, batch.input_ids, strict=True):
            try:
                if prompt.images:
                    ids = encoder.encode(prompt.text, prompt.images, prompt.where)
                # A chat template writes its own start token, and so may the author of a text prompt.
                elif ids and isinstance(prompt.content, str) and ids[: len(encoder.start_ids)] != encoder.start_ids:
                    ids = encoder.start_ids + ids
                encoder.check_prompt(ids)
                usable.append(replace(prompt, ids=ids))
            except BadPrompt as error:
                bad[prompt.id] = error.kind, str(error)
        return usable

    def _prompt(self, index: int, row: Row) -> Prompt:
        """A row's prompt with its images, system prompt and columns. It has no text or tokens yet."""
        content, tools, found = self.read(index, row)
        self.images.count_pixels(found, decode=True)
        files = tuple(file if isinstance(file, bytes) else file.read_bytes() for file in found)
        if self.is_chat:
            content = as_chat(content)
            if self.settings.system_prompt and content[0]["role"] != "system":
                system = [{"role": "system", "content": self.settings.system_prompt}]
                content = messages.parse(system, self.encoder.template, "data.system_prompt") + content
        columns = self.cells(row, self.reward_columns)
        if self.images.column and self.images.column in columns:
            columns[self.images.column] = self.images.for_rewards(files, row)
        cell = self.cells(row, self.prompt_cell)
        return Prompt(
            index, self.row_numbers[index], self.name, self.where(index), content, tools, files, columns, cell
        )

    def read(self, index: int, row: Row) -> tuple[Content, list[Schema], list[images.File]]:
        """A row's text or messages, its tools, and where its images are. This is the cheap part of making a prompt."""
        where = self.where(index)
        content = self._content(row, where)
        if not content:
            raise BadPrompt("is empty", "empty")
        if why := self._why_unscored(row):
            raise BadPrompt(why, "unanswered")
        content, files = self.images.locate(content, row, where)
        if self.tools_column and (self.is_chat or isinstance(content, list)):  # without a chat, it is just data
            return content, messages.schemas(get_cell(row, self.tools_column), where), files
        return content, [], files

    def _content(self, row: Row, where: str) -> Content:
        """A row's text or messages, through data.prompt_template. "" if it is empty."""
        values = self.cells(row, self.field_columns)
        cell: Any = values.get(self.column)
        if self.has_conversations:
            return "" if is_blank(cell) else messages.parse(cell, self.encoder.template, where)
        if isinstance(cell, str):
            is_messages = messages.is_spelled_out(cell)
        else:  # a template can write a number or a date, and without one `parse` refuses it
            is_messages = isinstance(cell, list) or not (self.template or is_blank(cell))
        if is_messages:
            cell = messages.parse(cell, self.encoder.template, where)

        is_empty = _says_nothing(cell) if self.column in values else all(map(is_blank, values.values()))
        if is_empty and self.has_environment:  # its `reset` may fill it
            return cell if is_messages and cell else as_chat("")
        if is_empty:
            return ""
        if not self.template:
            return cell
        for name, value in values.items():
            if is_missing(value):
                raise BadPrompt(f'has no "{name}", which data.prompt_template needs. Write "" where it is to be empty')
        if not is_messages:
            return _fill(self.template, values)
        last = next((message for message in reversed(cell) if message["role"] == "user"), cell[0])
        last["content"] = _fill(self.template, values | {self.column: last["content"]})
        return cell


def _fill(template: str, values: Row) -> str:
    """The values go in in one pass, so their own braces stay text."""
    return FIELD.sub(lambda match: str(match[1] or values[match[2]]), template)


def _says_nothing(content: Any) -> bool:
    if not isinstance(content, list):
        return is_blank(content)
    asked = [message for message in content if message["role"] == "user"] or content
    return all(is_blank(message["content"]) for message in asked)


def _all_text(content: Content, tools: list[Schema]) -> str:
    """About as long as what the chat template would write, and much faster to make."""
    if isinstance(content, list):  # a template puts some 16 characters around a message
        content = "".join([f"{x['role']:16}{x['content']}{x.get('tool_calls', '')}" for x in content])
    return content + str(tools) if tools else content
