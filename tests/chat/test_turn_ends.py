"""Where a turn stops, and what a reward sees of it."""

import json
from itertools import pairwise

import pytest
import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from flatgrpo.chat.template import ChatTemplate

import chatty
import tiny

SPECIAL = ["<think>", "</think>", "<|end|>", "<|user|>", "<|return|>"]
WORDS = ["<unk>", "<s>", "</s>", "<pad>", *SPECIAL, "▁", "▁sky", "▁blue", "a", "4", ":", "\n"]
CHAT = "{% for m in messages %}<|user|>{{ m.content }}<|end|>\n{% endfor %}{{ ':' if add_generation_prompt }}"


def make_tokenizer(template=CHAT):
    backend = Tokenizer(BPE({word: i for i, word in enumerate(WORDS)}, [], unk_token="<unk>", ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    special = dict(bos_token="<s>", eos_token="</s>", unk_token="<unk>", pad_token="<pad>")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    return tokenizer


def recite(tmp_path, prompt, words, *flags):
    """A row from a model that follows each of the words with the next, and what a reward got as its completion."""
    shape = tiny.COMMON | tiny.SHAPE | dict(vocab_size=len(WORDS), tie_word_embeddings=False)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **shape)).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name)
    model.model.embed_tokens.weight.copy_(torch.eye(len(WORDS), 32))
    for word, following in pairwise(words):
        model.lm_head.weight[WORDS.index(following), WORDS.index(word)] = 20
    model.save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    config = tiny.write_config(tmp_path, tmp_path / "model", prompts=[prompt])
    (tmp_path / "mine.py").write_text(
        "import json, pathlib\n"
        "def look(completions):\n"
        "    pathlib.Path(__file__).with_name('seen').write_text(json.dumps(completions[0]))\n"
        "    return [0] * len(completions)\n"
        "async def done(messages):\n    return None\n"
    )
    rewards = json.dumps([{"name": "regex_format"}, {"name": f"{tmp_path}/mine.py:look"}])
    row = chatty.roll_out(config, "--rewards", rewards, "--infer.max_new_tokens", 12, *flags)[0]
    return row, json.loads((tmp_path / "seen").read_text())


@pytest.mark.parametrize("several_turns", [False, True])
def test_tags_stay_padding_goes_and_the_turn_stops_where_the_template_ends_it(tmp_path, several_turns):
    words = [":", "<think>", "a", "<pad>", "</think>", "4", "<|end|>", "▁sky"]
    flags = ["--chat.environment", f"{tmp_path}/mine.py:done"] * several_turns
    row, seen = recite(tmp_path, "sky", words, "--data.chat", *flags)
    assert [WORDS[token] for token in row["input_ids"][row["prompt_len"] :]] == words[1:-1]
    assert seen == [{"role": "assistant", "content": "<think>a</think>4"}]
    assert (row["finish_reason"], row["reward_regex_format"]) == ("stop", 1)


def test_prompt_and_completion_together_are_the_text(tmp_path):
    row, seen = recite(tmp_path, "sky", ["▁sky", "▁blue", "</s>"])
    assert seen == row["completion"] == " blue"


@pytest.mark.parametrize(
    ("turn", "after_all", "expected"),
    [
        ("<|user|>X<|end|>\n", "", ["<|end|>"]),
        ("<|user|>X \n<|end|>", "</s>", ["<|end|>"]),  # and an end token after the last turn only
        ("<|user|>X{{ '<|return|>' if loop.last else '<|end|>' }}", "", ["<|return|>"]),
        ("<|user|>X", "", ["<|user|>"]),  # a turn lasts until the next begins
        ("<|user|>X<|end|>", "<|user|>", ["<|end|>"]),  # a generation prompt whether it is asked for or not
        ("<|user|>X</think></s>", "", []),  # a known end token follows
        ("a:X\n", "", []),
        ("a:X?", "", []),  # which this tokenizer reads as <unk>
        ("{{ raise_exception('no') }}", "", []),
    ],
)
def test_the_end_of_a_turn_is_read_off_the_template(turn, after_all, expected):
    template = "{% for m in messages %}" + turn.replace("X", "{{ m.content }}") + "{% endfor %}" + after_all
    found = ChatTemplate(make_tokenizer(template)).stop_token_ids({tiny.EOS})
    assert {WORDS[token] for token in found} == {"</s>", *expected}
