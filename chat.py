"""Messages to the text that the model gets. Sampling, training and SFT all go through here."""

from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase as Tokenizer

from config import Config
from utils import UserError, brief


def render(messages: list[dict[str, Any]], tokenizer: Tokenizer, config: Config, where: str) -> str:
    """The context of the assistant's next turn. A last message from the assistant is continued."""
    prefilled = messages[-1].get("role") == "assistant"
    options: dict[str, Any] = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
    try:
        return str(
            tokenizer.apply_chat_template(messages, tokenize=False, **options | config.data.chat_template_kwargs)
        )
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise UserError(f"{where}: the chat template refuses these messages ({brief(error)}).") from None
