import json
from itertools import groupby, pairwise

import pytest
from pytest import approx
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from flatgrpo.chat.template import ChatTemplate, decode_after, encode_after
from flatgrpo.config import ChatConfig
from flatgrpo.errors import UserError

import chatty
import textbook
import tiny
from chatty import CALL, FAILING, MALFORMED

FLAGS = {
    "none": [],
    "since_user": ["--chat.preserve_thinking_between_tool_calls"],
    "all": ["--chat.preserve_all_thinking"],
}


@pytest.fixture
def config(tmp_path):
    return chatty.write_config(tmp_path)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return chatty.load_task(chatty.write_config(tmp_path_factory.mktemp("task")))


def by_episode(records):
    return [list(rows) for _, rows in groupby(records, key=lambda record: record["episode_id"])]


@pytest.mark.parametrize("keep", FLAGS)
def test_every_turn_is_trained_in_the_context_that_the_flags_ask_for(config, tmp_path, task, keep):
    played = by_episode(chatty.roll_out(config, *FLAGS[keep]))
    tokenizer, model = chatty.make_tokenizer(), textbook.load(tmp_path / "model")
    for rows in played:
        turns, messages = iter(turn for row in rows for turn in chatty.turns(row)), json.loads(rows[0]["messages"])
        history = [{"role": "user", "content": chatty.PROMPTS[rows[0]["prompt_id"]]}]
        for message in messages:
            if message["role"] == "assistant":
                context, text = next(turns)
                options = dict(tools=task.template.tools, keep=keep, add_generation_prompt=True, tokenize=False)
                assert context == tokenizer.apply_chat_template(history, **options)
                is_rewritten = keep == "none" and chatty.THOUGHT in text  # then the template gets its calls apart
                if not (is_rewritten and "tool_calls" in message and MALFORMED not in text):
                    message = {"role": "assistant", "content": text.removesuffix("</s>")}
            history.append(message)
        assert next(turns, None) is None and messages[-1]["role"] == "assistant"
        for row in rows:
            expected = textbook.logprobs(model, row["input_ids"], 0.9).tolist()
            expected = [value * sampled for value, sampled in zip(expected, row["loss_mask"], strict=True)]
            assert row["logprobs"] == approx(expected, abs=1e-4)
            assert row["reward_sums"] == [m["content"] for m in messages].count("3")
            assert row["reward_length"] == sum(sum(other["loss_mask"]) for other in rows)
        for before, after in pairwise(rows):  # a new row only where the history was rewritten
            assert not after["prompt"].startswith(tokenizer.decode(before["input_ids"]))
        if rows[0]["finish_reason"] == "turns":
            assert [m["role"] for m in messages].count("assistant") == 4
        if rows[0]["finish_reason"] == "stop":
            assert [m["content"] for m in messages if m["role"] == "user"] == ["more " + history[0]["content"][0]] * 2
    assert len(played) == 24 and any(len(rows) > 1 for rows in played) == (keep != "all")
    assert {rows[0]["finish_reason"] for rows in played} == {"stop", "length", "turns"}
    assert any(rows[0]["reward_sums"] for rows in played)


@pytest.mark.parametrize("keep", ["since_user", "all"])  # episodes of several rows, and of one
def test_the_trainer_agrees_with_the_sampler_over_several_turns(config, tmp_path, keep):
    tiny.run(config, *FLAGS[keep], "--infer.prompts_per_step", 2, "--steps", 1)
    (step,) = tiny.read_metrics(tmp_path / "out")
    assert step["mismatch_kl"] < 1e-9 and step["grad_norm"] > 0


def test_episodes_depend_on_seed_and_step_but_not_on_workers_or_batches(config):
    def ids(*flags, **options):
        return [row["input_ids"] for row in chatty.roll_out(config, "--infer.group_size", 2, *flags, **options)]

    expected = ids()
    assert ids(workers=5) == expected == ids("--infer.batch_size", 2)
    assert ids("--seed", 1) != expected != ids(step=1)


def test_the_token_limit_cuts_an_episode_and_changes_nothing_before_it(config):
    whole = chatty.roll_out(config, *FLAGS["all"])
    cut = chatty.roll_out(config, *FLAGS["all"], "--chat.max_tokens", 60)
    for long, short in zip(whole, cut, strict=True):
        last_sampled = max(i for i, sampled in enumerate(long["loss_mask"][:60]) if sampled)
        assert short["input_ids"] == long["input_ids"][: last_sampled + 1]
        assert short["finish_reason"] == ("length" if len(long["input_ids"]) > 60 else long["finish_reason"])
        assert json.loads(short["messages"])[-1]["role"] == "assistant"
    assert any(len(row["input_ids"]) == 60 for row in cut)


def test_a_turn_that_the_prompt_began_or_a_stop_string_ended_stays_in_one_row(config, tmp_path):
    prompt = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "so"}]
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": prompt, "answer": "a"}))
    rows = chatty.roll_out(config, *FLAGS["all"], "--infer.stop", '["</tool_call>"]')
    assert len(rows) == 24
    assert all(chatty.turns(row)[0][0].endswith("assistant:so") for row in rows)
    assert any(CALL + "</s>\ntool:3</s>\nassistant:" in chatty.turns(row)[-1][0] for row in rows)


@pytest.mark.parametrize(
    ("text", "context", "answers"),
    [
        (f"so {CALL}\n{CALL}", "", ["3", "3"]),
        (FAILING + CALL, "", ["Error: TypeError: add() missing", "3"]),
        (MALFORMED, "", ["Error: malformed"]),
        (CALL.removesuffix("</tool_call>"), "", ["Error: malformed"]),
        ('<tool_call>{"name": "add", "arguments": [1, 2]}</tool_call>', "", ["Error: malformed"]),
        ("<tool_call>" + "[" * 5000 + "</tool_call>", "", ["Error: malformed"]),
        (
            '<tool_call>{"name": "print"}</tool_call>',
            "",
            ["Error: LookupError: there is no such tool. The tools: add."],
        ),
        (
            '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2, "\\ud800": 3}}</tool_call>',
            "",
            ["Error: TypeError: add() got an unexpected keyword argument '?'"],
        ),
        (f"<think>{CALL}</think>no", "", []),
        (f"<think>{CALL}", "", []),
        (CALL, "assistant:<think>\n", []),
    ],
    ids=range(11),
)
def test_each_call_gets_an_answer_in_text(task, text, context, answers):
    reply, results = chatty.answers(task, text, context=context)
    found = [message["content"] for message in results]
    assert len(found) == len(answers) and all(map(str.startswith, found, answers))
    assert reply.for_template == {"role": "assistant", "content": text}


def test_rewards_get_calls_apart_from_content(task):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
    reply = task.template.parser.parse(f"so\n{CALL}", "</s>", "")
    assert reply.message == {"role": "assistant", "content": "so", "tool_calls": [call]}


def test_a_tokenizer_with_a_response_template_parses_its_own_syntax(config, tmp_path):
    tokenizer = chatty.make_tokenizer()
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": r"@(?P<name>\w+)", "close": ";", "content": "json", "repeats": True, "transform": call}
    fields = {"tool_calls": field, "content": {"close": "</s>"}}
    tokenizer.response_template = {"start_anchor": "assistant:", "fields": fields}
    tokenizer.save_pretrained(tmp_path / "model")
    task = chatty.load_task(config)
    reply, results = chatty.answers(task, 'so @add{"a": 4, "b": 5};', context="assistant:")
    assert [message["content"] for message in results] == ["9"]
    assert reply.for_template["content"] == "so" and len(reply.for_template["tool_calls"]) == 1
    assert task.template.parser.parse("@add{oh;", "</s>", "assistant:").calls == [None]
    assert task.template.parser.parse("done", "</s>", "assistant:").calls == []


# Like some real ones, this opens the reasoning for the model, and writes a block of its own into every finished turn.
OPENING = (
    "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}<think>\n</think>\n{% endif %}"
    "{{ m.content.split('</think>')[-1] }}</s>{% endfor %}assistant:<think>\n{{ '</think>\n' if quick }}"
)


@pytest.mark.parametrize(
    ("message", "quick", "expected"),
    [
        ({"content": "why</think>so"}, False, "<think>\nwhy</think>so"),
        ({"content": "<think>why</think>so"}, False, "<think>why</think>so"),
        ({"content": "so", "reasoning_content": "why"}, False, "<think>\nwhy\n</think>\n\nso"),
        ({"content": "so"}, False, "<think>\n</think>\nso"),
        ({"content": "so"}, True, "<think>\n</think>\nso"),
    ],
)
def test_preserved_reasoning_has_one_pair_of_tags(message, quick, expected):
    settings = ChatConfig(preserve_all_thinking=True)
    template = ChatTemplate(chatty.make_tokenizer(OPENING), kwargs={"quick": quick}, settings=settings)
    messages = [{"role": "user", "content": "q"}, {"role": "assistant"} | message, {"role": "user", "content": "r"}]
    text = template.render(messages, "here")
    assert text.startswith(f"user:q</s>assistant:{expected}</s>user:r</s>")


def test_a_tokenizer_that_marks_the_start_of_text_neither_gains_nor_loses_a_space():
    backend = Tokenizer(BPE({"▁": 0, "a": 1, "b": 2, "▁b": 3}, [("▁", "b")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    assert encode_after("a", "b", tokenizer) == [2]
    assert decode_after([0, 1], [3], tokenizer) == " b"


@pytest.mark.parametrize(
    ("flags", "template", "message"),
    [
        (["--chat.tools", '["FILE:undescribed"]'], None, "Cannot describe .*undescribed.*type hints"),
        (["--chat.tools", '["FILE:add", "FILE:add"]'], None, 'two functions called "add"'),
        (["--chat.environment", "FILE:wants_more"], None, "chat.environment cannot be called.*level.*: answer"),
        (["--chat.environment", "FILE:returns_a_number"], None, "chat.environment returned 3. Return text"),
        (["--chat.template", "nowhere.jinja"], None, "Cannot read chat.template.*nowhere.jinja"),
        (["--chat.max_tokens", "8"], None, "chat.max_tokens is 8"),
        (["--chat.max_tokens", "12"], None, "row 1.* 12"),
        ([], tiny.TEMPLATE, 'does not tell the model about the tool "add"'),
        ([], "add {{ messages[0].content }}", 'leaves out messages of the role "tool"'),
        ([], chatty.TEMPLATE.replace("<tool_call>", "[CALL]"), "does not write calls as JSON in <tool_call> tags"),
        ([], "{% if %}", "chat template refuses"),
        (["--chat.tools", "[]", "--chat.environment", "", *FLAGS["all"]], "", "all_thinking needs a chat template"),
        (["--chat.tools", "[]", "--chat.environment", "", *FLAGS["since_user"]], "", "calls needs a chat template"),
    ],
    ids=range(13),
)
def test_bad_chat_settings_are_explained(config, tmp_path, flags, template, message):
    if template is not None:
        (tmp_path / "other.jinja").write_text(template)
        flags = [*flags, "--chat.template", str(tmp_path / "other.jinja")]
    with pytest.raises(UserError, match=message):
        chatty.roll_out(config, *(flag.replace("FILE", str(tmp_path / "functions.py")) for flag in flags))
