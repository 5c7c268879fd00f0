"""An episode's turns as rows of tokens, in which every turn follows exactly the context that it was written in.

While each context extends the text so far, the episode is one row, and its tokens are never made again. Where the
template has rewritten the history, a new row starts.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer


@dataclass
class Transcript:
    """One row. `ids`, `mask`, `logprobs` and `kept` are equally long."""

    prompt: str  # the context of its first turn
    text: str  # all of it
    ids: list[int]
    mask: list[bool]
    logprobs: list[float]
    turns: list[str] = field(default_factory=list)  # what the assistant wrote, for people
    evictions: list[dict[str, int]] = field(default_factory=list)
    images: tuple[bytes, ...] = ()  # the files of those in `prompt`
    kept: list[int] = field(default_factory=list)  # how many tokens top-k and top-p left to draw from; else 0

    @property
    def prompt_len(self) -> int:
        """The tokens before the first that was sampled."""
        return self.mask.index(True) if True in self.mask else len(self.mask)


def start(context: str, ids: list[int], images: tuple[bytes, ...] = ()) -> Transcript:
    row = Transcript(context, "", [], [], [], images=images)
    append(row, context, ids, trained=False)
    return row


def move_on(
    rows: list[Transcript],
    context: str,
    tokenizer: Tokenizer,
    limit: int | None,
    images: tuple[bytes, ...] = (),
    with_images: Callable[[str], list[int]] | None = None,
) -> bool:
    """Make `context` the end of the last row. False, and no change, if a turn then has no room within `limit`.

    `with_images` gives the tokens of a context that has `images`. A further image starts a new row.
    """
    extends = bool(rows) and context.startswith(rows[-1].text) and images == rows[-1].images
    before, length = (rows[-1].text, len(rows[-1].ids)) if extends else ("", 0)
    if images and with_images and not extends:
        ids = with_images(context)
    else:
        ids = encode_after(before, context[len(before) :], tokenizer)
    if limit and length + len(ids) >= limit:
        return False
    if extends:
        append(rows[-1], context[len(before) :], ids, trained=False)
    else:
        rows.append(start(context, ids, images))
    return True


def append(
    row: Transcript,
    text: str,
    ids: list[int],
    trained: bool,
    logprobs: list[float] | None = None,
    kept: list[int] | None = None,
) -> None:
    row.text += text
    row.ids += ids
    row.mask += [trained] * len(ids)
    row.logprobs += logprobs or [0.0] * len(ids)
    row.kept += kept or [0] * len(ids)


def encode_after(before: str, text: str, tokenizer: Tokenizer) -> list[int]:
    """The tokens of `text` where it follows `before`. On its own, some tokenizers would put a space in front."""
    head, whole, alone = tokenizer([before, before + text, text], add_special_tokens=False, verbose=False)["input_ids"]
    return whole[len(head) :] if whole[: len(head)] == head else alone  # else one token spans the seam


def decode_after(before: list[int], ids: list[int], tokenizer: Tokenizer) -> str:
    """The text of `ids` where they follow `before`. On their own, some tokenizers would drop a leading space."""
    head, whole, alone = (
        str(tokenizer.decode(part, clean_up_tokenization_spaces=False))
        for part in (before[-8:], before[-8:] + ids, ids)
    )
    return whole[len(head) :] if whole.startswith(head) else alone


def unsaid_tokens(tokenizer: Tokenizer, end_tokens: set[int]) -> set[int]:
    """What a completion's text leaves out: ends and padding. One that is an ordinary piece of text stays."""
    return (end_tokens | {tokenizer.pad_token_id}) & tokenizer.added_tokens_decoder.keys()


def columns(row: Transcript) -> dict[str, Any]:
    """What sampled and given rows have in common in the rollout format."""
    return {
        "input_ids": row.ids,
        "prompt_len": row.prompt_len,
        "loss_mask": row.mask,
        "prompt": row.prompt,
        "completion": "\n".join(row.turns),
    } | ({"image_files": row.images} if row.images else {})
