"""Messages to the text that the model gets. Sampling, training and SFT all go through here.

Templates such as Qwen3's strip the reasoning from earlier turns. To keep a turn whole, we show the template a mark in
place of its content, and put the content back afterwards.
"""

import re
import uuid
from collections.abc import Iterable
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase as Tokenizer

from flatgrpo.chat import syntaxes, templates
from flatgrpo.chat.parsing import Message
from flatgrpo.config import Config
from flatgrpo.envs import environment
from flatgrpo.errors import UserError, brief
from flatgrpo.prompts.messages import Schema, name_of

MARK = uuid.uuid4().hex  # no model or dataset writes this
EMPTY_REASONING = r"(?:<think>\s*)?(?:</think>\s*)?"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def with_tools(config: Config, schemas: list[Schema]) -> Config:
    """The settings for one row's conversation: the template gets its tools, and then those that every row has."""
    if not schemas:
        return config
    names = set(map(name_of, schemas))
    tools = schemas + [schema for schema in _options(config).get("tools") or () if name_of(schema) not in names]
    data = config.data.model_copy(update={"chat_template_kwargs": config.data.chat_template_kwargs | {"tools": tools}})
    return config.model_copy(update={"data": data})


def check_described(schemas: list[Schema], text: str, where: str) -> None:
    if unseen := [name for name in map(name_of, schemas) if name not in text]:
        raise UserError(
            f'{where}: the chat template does not tell the model about the tool "{unseen[0]}". '
            'Set chat.template to one that lists `tools`, or data.tools_column to "" to go without them.'
        )


def render(messages: list[Message], tokenizer: Tokenizer, config: Config, where: str) -> str:
    """The context of the assistant's next turn. A last message from the assistant is continued."""
    prefilled = messages[-1].get("role") == "assistant"
    kept = _preserved(messages[:-1] if prefilled else messages, config)
    options = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
    return _render(messages, kept, tokenizer, config, where, **options)


def render_turn(messages: list[Message], tokenizer: Tokenizer, config: Config, where: str) -> tuple[str, str]:
    """The context of the last message, and what a model would have to write there, its reasoning included."""
    context, last = render(messages[:-1], tokenizer, config, where), len(messages) - 1
    asking = [message for message in messages[:-1] if message["role"] not in ("assistant", "tool")]
    if templates.habits(tokenizer).syntax is syntaxes.CHANNELS and 0 < len(asking) < last:
        # An answer makes the template drop the reasoning of the calls before it, which the model saw as it wrote.
        return context, render_turn([*asking, messages[last]], tokenizer, config, where)[1]
    earlier = _preserved(messages[:-1], config)
    reasoning, _, answer = _whole_content(messages[last]).rpartition("</think>")
    stripped = None  # the text if the template drops the reasoning, white space aside
    if reasoning.replace("<think>", "").strip():
        bare = {key: value for key, value in messages[last].items() if key not in REASONING_KEYS} | {"content": answer}
        stripped = "".join(_render([*messages[:-1], bare], earlier, tokenizer, config, where).split())
    for kept in (earlier, [*earlier, last]):  # the template's own way first
        text = _render(messages, kept, tokenizer, config, where)
        if text.startswith(context) and "".join(text.split()) != stripped:
            return context, text[len(context) :] + templates.unwritten_end(messages[last], tokenizer)
    raise UserError(
        f"{where}: the chat template cannot write message {last + 1}, with any reasoning in it, after its generation "
        "prompt. Remove the reasoning, or check chat.template and data.chat_template_kwargs."
    )


def _preserved(messages: list[Message], config: Config) -> list[int]:
    """The indices of the turns whose reasoning the flags keep."""
    turns = [i for i, message in enumerate(messages) if message.get("role") == "assistant"]
    if config.chat.preserve_all_thinking:
        return turns
    last_user = max((i for i, message in enumerate(messages) if message.get("role") == "user"), default=-1)
    return [i for i in turns if i > last_user and config.chat.preserve_thinking_between_tool_calls]


def _whole_content(message: Message) -> str:
    """A message's text, with reasoning from a key of its own put in front. Empty if it is in parts."""
    content = message.get("content") or ""
    if not isinstance(content, str):
        return ""
    reasoning = next(filter(None, map(message.get, REASONING_KEYS)), None)
    return f"<think>\n{str(reasoning).strip()}\n</think>\n\n{content}" if reasoning else content


def _render(
    messages: list[Message], kept: Iterable[int], tokenizer: Tokenizer, config: Config, where: str, **options: bool
) -> str:
    """Apply the template, and leave the reasoning of the `kept` messages in."""
    shown, contents, opening = list(messages), {}, None
    for index in kept:
        message, content, template = messages[index], _whole_content(messages[index]), str(tokenizer.chat_template)
        read = templates.adapted(message, tokenizer)
        if "</think>" not in template and any(read.get(key) and key in template for key in REASONING_KEYS):
            raise UserError(
                f"{where}: reasoning can be preserved only between <think> tags, and the chat template marks it in "
                "another way. Turn the chat.preserve flags off, and set chat.template to one that keeps it."
            )
        if opening is None:  # a generation prompt may open the reasoning for the model, or even close it
            prompt = _apply(messages[:index] or messages, tokenizer, config, where, add_generation_prompt=True)
            opening = re.findall(EMPTY_REASONING + r"\Z", prompt[-100:])[0]
        if content and "</think>" in opening + content:
            contents[index] = content if content.lstrip().startswith("<think>") else opening + content
            shown[index] = {key: value for key, value in message.items() if key not in REASONING_KEYS}
            shown[index]["content"] = f"{MARK}{index}{MARK}"

    def restore(match: re.Match[str]) -> str:
        index, gap = int(match[1]), match[2]
        # The template took the mark for an answer, and set the calls off from it.
        needless = messages[index].get("tool_calls") and not contents[index].rpartition("</think>")[2].strip()
        return contents[index] + ("" if needless else gap)

    text = _apply(shown, tokenizer, config, where, **options)
    return re.sub(rf"{EMPTY_REASONING}{MARK}(\d+){MARK}(\s*)", restore, text) if contents else text


def _options(config: Config) -> dict[str, Any]:
    tools = [tool.schema for tool in environment.all_tools(config).values()]
    return ({"tools": tools} if tools else {}) | config.data.chat_template_kwargs


def _apply(messages: list[Message], tokenizer: Tokenizer, config: Config, where: str, **options: Any) -> str:
    shown = [templates.adapted(message, tokenizer) for message in messages]
    try:
        return str(tokenizer.apply_chat_template(shown, tokenize=False, **options | _options(config)))
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise UserError(f"{where}: the chat template refuses these messages ({brief(error)}).") from None
