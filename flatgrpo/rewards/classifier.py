"""Score texts or conversations with a Hugging Face sequence classifier, for the `reward_model` reward."""

from functools import cache
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification as AutoClassifier

from flatgrpo.errors import UserError
from flatgrpo.model.loading import SAFETENSORS, context_length, load_tokenizer
from flatgrpo.model.source import ModelSource

BATCH_TOKENS = 4096


@torch.no_grad()
def judge(name: str, samples: list[Any], label: str, truncate: bool) -> list[float]:
    model, tokenizer = _load(name)
    labels = [model.config.id2label[index] for index in range(model.config.num_labels)]
    if len(labels) > 1 and label not in labels:
        raise UserError(f'"{name}" has the labels {", ".join(labels)}. Name the good one as label in rewards.kwargs.')
    limit = min(tokenizer.model_max_length, context_length(model.config) or 10**9)
    rows = [_encode(sample, tokenizer, limit if truncate else None) for sample in samples]
    longest = max(map(len, rows), default=1)
    if longest > limit:
        raise UserError(
            f'A sample has {longest} tokens, and "{name}" reads {limit}. Lower infer.max_new_tokens, or set '
            "truncate = true in rewards.kwargs to drop the start of such samples."
        )
    # A decoder finds its last token by the pad id in its own config. Without one, it takes a row at a time.
    pad = model.config.get_text_config().pad_token_id
    size = 1 if pad is None or pad < 0 else max(1, BATCH_TOKENS // longest)
    scores = []
    for first in range(0, len(rows), size):
        batch = [torch.tensor(row, device=model.device) for row in rows[first : first + size]]
        ids = pad_sequence(batch, batch_first=True, padding_value=pad or 0)
        mask = pad_sequence([torch.ones_like(row) for row in batch], batch_first=True)
        logits = model(input_ids=ids, attention_mask=mask).logits.float()
        scores += (logits.softmax(-1)[:, labels.index(label)] if len(labels) > 1 else logits[:, 0]).tolist()
    return scores


def _encode(sample: Any, tokenizer: Any, limit: int | None) -> list[int]:
    """A text or a conversation, without its images."""
    templated = isinstance(sample, list) and bool(tokenizer.chat_template)
    if templated:
        sample = tokenizer.apply_chat_template([m | {"content": _text(m)} for m in sample], tokenize=False)
    elif isinstance(sample, list):
        sample = "\n".join(map(_text, sample))
    return tokenizer.encode(
        sample, add_special_tokens=not templated, truncation=bool(limit), max_length=limit, verbose=False
    )


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else content


@cache
def _load(name: str) -> tuple[Any, Any]:
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", "float32")
    way_out = "Set model in rewards.kwargs to a sequence classifier with safetensors weights."
    model, report = ModelSource(name, way_out=way_out).load(AutoClassifier, dtype=dtype, **SAFETENSORS)
    if report["missing_keys"]:  # they would be random
        raise UserError(f'The reward model "{name}" lacks weights ({min(report["missing_keys"])}). {way_out}')
    tokenizer = load_tokenizer(name)
    tokenizer.truncation_side = "left"
    return model.to(device).eval(), tokenizer
