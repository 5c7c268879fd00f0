"""Episodes with tools, in the syntaxes of Qwen3.5, GLM-4.5, Llama 3.1 and gpt-oss."""

import cProfile
import json
import pstats
import random
import re
import time
from functools import cache

import pytest

from flatgrpo.chat.template import ChatTemplate
from flatgrpo.errors import UserError

import chatty
import dialects
from dialects import GLM, HARMONY, LLAMA, QWEN, QWEN_APART


def qwen(name, **arguments):
    written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{written}</function>\n</tool_call>"


def glm(name, **arguments):
    written = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in arguments.items())
    return f"<tool_call>{name}\n{written}</tool_call>"


def hermes(arguments):
    return f'<tool_call>{{"name": "repeat", "arguments": {arguments}}}</tool_call>'


ARGUMENTS = '{"text": "12", "times": 2}'  # the tool works only if one stays text and the other becomes a number
CALL = {"type": "function", "function": {"name": "repeat", "arguments": json.loads(ARGUMENTS)}}
QWEN_CALL, GLM_CALL = qwen("repeat", text=12, times=2), glm("repeat", text=12, times=2)
LLAMA_CALL = f'{{"name": "repeat", "parameters": {ARGUMENTS}}}'
THOUGHT, HEADER = "<|channel|>analysis<|message|>why<|end|><|start|>assistant", " to=functions.repeat"
HARMONY_CALL = f"{HEADER}<|channel|>commentary json<|message|>{ARGUMENTS}"

# The template, a turn with a call, one with a broken call, and the answer.
QWEN_TURNS = [f"why\n</think>\n\n{x}<|im_end|>" for x in (QWEN_CALL, QWEN_CALL.replace("</parameter>", ""), "done")]
FAMILIES = {
    "qwen": (QWEN, *QWEN_TURNS),
    "qwen_apart": (QWEN_APART, *QWEN_TURNS),
    "glm": (
        GLM,
        f"\n<think>why</think>\n{GLM_CALL}<|observation|>",
        f"\n<think>why</think>\n{GLM_CALL.replace('</arg_key>', '')}<|observation|>",
        "\n<think>why</think>\ndone<|user|>",
    ),
    "llama": (LLAMA, f"{LLAMA_CALL}<|eot_id|>", f"{LLAMA_CALL[:-1]}<|eot_id|>", "done<|eot_id|>"),
    "harmony": (
        HARMONY,
        f"{THOUGHT}{HARMONY_CALL}<|call|>",
        f"{THOUGHT}{HARMONY_CALL[:-1]}<|call|>",
        f"{THOUGHT}<|channel|>final<|message|>done<|return|>",
    ),
}


def conversation(family):
    why = {} if family == "llama" else {"reasoning_content": "why"}
    steps = []
    for call_id in ("call00000", "call00001"):
        steps.append({"role": "assistant", "content": "", "tool_calls": [CALL | {"id": call_id}]} | why)
        steps.append({"role": "tool", "name": "repeat", "content": "1212", "tool_call_id": call_id})
    return [{"role": "user", "content": "q"}, *steps, {"role": "assistant", "content": "done"} | why]


@pytest.fixture(scope="module")
def task_with(tmp_path_factory):
    """template -> a task, which the tests share"""
    return cache(lambda template: dialects.load(tmp_path_factory.mktemp("task"), template))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_episode_is_one_row_and_the_same_as_its_conversation_rendered_or_given(tmp_path, family):
    (template, call, _, done), messages = FAMILIES[family], conversation(family)
    task = dialects.load(tmp_path, template)
    (row,), tokenizer = chatty.play(task, [call, call, done]), task.tokenizer
    assert json.loads(row["messages"]) == messages[1:] and row["finish_reason"] == "stop"
    assert [text for _, text in dialects.turns([row], tokenizer)] == [call, call, done]
    shown = [m | {"thinking": "why"} if "reasoning_content" in m else m for m in messages]
    options = dict(tools=task.template.tools, add_generation_prompt=True, tokenize=False)
    assert row["input_ids"] == tokenizer.encode(tokenizer.apply_chat_template(shown[:-1], **options) + done)

    flags = ["--data.messages_column", "talk", "--loss.primary.function", "sft"]
    (given,) = chatty.play(dialects.load(tmp_path, template, *flags, row={"talk": messages}), [])
    assert (given["input_ids"], given["loss_mask"]) == (row["input_ids"], row["loss_mask"])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_broken_call_gets_an_error_and_the_episode_goes_on_to_the_user(tmp_path, family):
    template, call, broken, done = FAMILIES[family]
    task = dialects.load(tmp_path, template, "--chat.environment", f"{tmp_path}/functions.py:again")
    rows = chatty.play(task, [broken, call, done, done])
    contexts, texts = zip(*dialects.turns(rows, task.tokenizer), strict=True)
    assert texts == (broken, call, done, done) and rows[0]["finish_reason"] == "stop"
    messages = json.loads(rows[0]["messages"])
    assert [m["role"] for m in messages[1::2]] == ["tool", "tool", "user"] and "tool_calls" not in messages[0]
    assert "Error: malformed" in contexts[1] and "1212" in contexts[2] and "again" in contexts[3]
    assert family == "harmony" or contexts[1].startswith(contexts[0] + broken)


@pytest.mark.parametrize("family", ["qwen", "qwen_apart", "glm"])
def test_preserved_reasoning_keeps_an_episode_in_one_row_past_the_users_turn(tmp_path, family):
    template, call, _, done = FAMILIES[family]
    flags = ["--chat.environment", f"{tmp_path}/functions.py:again"]
    for keep, count in (([], 2), (["--chat.preserve_all_thinking"], 1)):
        rows = chatty.play(dialects.load(tmp_path, template, *flags, *keep), [call, done, call, done])
        assert len(rows) == count


@pytest.mark.parametrize(
    ("family", "written", "shown"),
    [
        ("llama", f"<|python_tag|>{LLAMA_CALL}<|eom_id|>", f"{LLAMA_CALL}<|eot_id|>"),
        ("glm", f"\n<think></think>\n{GLM_CALL}<|user|>", f"\n<think></think>\n{GLM_CALL}<|observation|>"),
        (
            "harmony",
            f"{THOUGHT}<|channel|>commentary<|message|>so<|end|><|start|>assistant"
            f"<|channel|>commentary{HEADER} <|constrain|>json<|message|>{ARGUMENTS.replace(' ', '')}<|call|>",
            f"{THOUGHT.replace('why', 'why' + chr(10) + 'so')}{HARMONY_CALL}<|call|>",
        ),
    ],
    ids=["llama", "glm", "harmony"],
)
def test_a_call_that_the_template_would_write_otherwise_is_made_and_starts_a_row(tmp_path, family, written, shown):
    template, *_, done = FAMILIES[family]
    task = dialects.load(tmp_path, template)
    rows = chatty.play(task, [written, done])
    (start, text), (context, _) = dialects.turns(rows, task.tokenizer)
    assert len(rows) == 2 and text == written and context.startswith(start + shown) and "1212" in context


def test_channels_need_no_tools_and_may_be_begun_by_the_prompt(tmp_path):
    flags = ["--chat.tools", "[]", "--chat.environment", f"{tmp_path}/functions.py:again"]
    prompt = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "well "}]
    task = dialects.load(tmp_path, HARMONY, *flags, row={"prompt": prompt})
    rows = chatty.play(task, ["yes<|return|>", FAMILIES["harmony"][-1]])
    assert [m["content"] for m in json.loads(rows[0]["messages"])] == ["yes", "again", "done"]
    assert "final<|message|>well yes<|end|><|start|>user" in rows[1]["prompt"]


def test_flags_that_cannot_keep_a_channel_are_refused_at_the_start(tmp_path):
    with pytest.raises(UserError, match=r"Turn the chat\.preserve flags off"):
        dialects.load(tmp_path, HARMONY, "--chat.preserve_all_thinking")


@pytest.mark.parametrize(
    "template",
    [LLAMA.replace("{% if 'tool_calls' in m %}", "{% if 'tool_calls' in m %}[CALL]"), QWEN.replace("</function>", "")],
    ids=range(2),
)
def test_a_syntax_that_only_resembles_a_known_one_is_refused(tmp_path, template):
    with pytest.raises(UserError, match="would go unnoticed"):
        dialects.load(tmp_path, template)


def test_a_known_syntax_is_read_in_the_same_way_if_the_tokenizer_has_a_response_template(task_with):
    tokenizer = dialects.make_tokenizer(HARMONY)
    tokenizer.response_template = {"start_anchor": "<|start|>assistant", "fields": {"content": {}}}
    parser = ChatTemplate(tokenizer, task_with(HARMONY).template.tools).parser
    assert parser.parse(HARMONY_CALL, "<|call|>", "").calls == [CALL["function"]]
    assert parser.malformed_notice()["role"] == "tool"


VALUES = dict(code="  if a < b:\n    [1]\n", flag="true", items="[1, 2]", share="0.5", table='{"a": null}')
SHOWN, BAD = repr((VALUES["code"], True, [1, 2], 0.5, {"a": None})), "Error: malformed"
READINGS = [
    (QWEN, qwen("show", **VALUES), "", [SHOWN]),
    (QWEN, qwen("show", **VALUES | {"flag": True}), "", [SHOWN]),
    (QWEN, f"so {QWEN_CALL}<tool_call>oh</tool_call>\n{QWEN_CALL}", "", ["1212", BAD, "1212"]),
    (QWEN, QWEN_CALL.removesuffix("</tool_call>"), "", [BAD]),
    (QWEN, QWEN_CALL.replace("<parameter=times>", "times"), "", [BAD]),
    (QWEN, qwen("repeat", text="a", times="two"), "", ["Error: TypeError"]),
    (QWEN, qwen("show", items="[" * 5000), "", [BAD]),
    (QWEN, qwen("print"), "", ["Error: LookupError"]),
    (QWEN, f"{QWEN_CALL}</think>no", "", []),
    (QWEN, qwen("repeat", text="a </think> b </tool_call>", times=1), "", ["a </think> b </tool_call>"]),
    (QWEN, f"<think>a <tool_call> helps</think>{qwen('repeat', text='<think>', times=1)}", "", ["<think>"]),
    (QWEN, QWEN_CALL.replace("</parameter>", "", 1), "", [BAD]),
    (QWEN, QWEN_CALL.removeprefix("<tool_call>").removesuffix("</tool_call>"), "", [BAD]),
    (
        QWEN,
        "<tool_call><function=repeat><parameter=text>a</function></tool_call>b</parameter></function></tool_call>",
        "",
        [BAD] * 2,
    ),
    (LLAMA, f"Let me check.\n{LLAMA_CALL}", "", [BAD]),
    (chatty.TEMPLATE, f"The <thought> tag. {hermes(ARGUMENTS)}", "", ["1212"]),
    (GLM, glm("repeat", text="</tool_call></think>", times=1), "", ["</tool_call></think>"]),
    (GLM, GLM_CALL.replace("</arg_value>", "", 1), "", [BAD]),
    (GLM, GLM_CALL.removeprefix("<tool_call>"), "", [BAD]),
    (LLAMA, LLAMA_CALL.replace("12", "</think><|python_tag|>"), "", ["</think><|python_tag|>" * 2]),
    (chatty.TEMPLATE, hermes(ARGUMENTS.replace("12", "</think></tool_call>")), "", ["</think></tool_call>" * 2]),
    (chatty.TEMPLATE, hermes(ARGUMENTS).replace("arguments", "parameters"), "", [BAD]),
    (chatty.TEMPLATE, hermes(ARGUMENTS).removeprefix("<tool_call>").removesuffix("</tool_call>"), "", [BAD]),
    (GLM, glm("show", **VALUES), "", [SHOWN]),
    (GLM, GLM_CALL.replace("\n", "") + "<tool_call>repeat</tool_call>", "", ["1212", "Error: TypeError"]),
    (GLM, f"<tool_call>{LLAMA_CALL}</tool_call>", "", [BAD]),
    (GLM, f"\n<think>{GLM_CALL}", "", []),
    (LLAMA, f'{{"type": "function", {LLAMA_CALL[1:]}', "", ["1212"]),
    (LLAMA, f"{LLAMA_CALL}; {LLAMA_CALL}", "", [BAD]),
    (LLAMA, LLAMA_CALL.replace("parameters", "arguments"), "", [BAD]),
    (LLAMA, "<|python_tag|>print(1)", "", [BAD]),
    (LLAMA, "so", "<|eom_id|>", [BAD]),
    (LLAMA, '{"name": "Anna", "age": 3}', "", []),
    (LLAMA, f"I wrote {LLAMA_CALL} and got 1212.", "", []),
    (HARMONY, HARMONY_CALL, "<|return|>", [BAD]),
    (HARMONY, f"{HARMONY_CALL}<|end|><|start|>assistant{HARMONY_CALL}", "<|call|>", [BAD]),
    (HARMONY, f"<|channel|>commentary<|message|>{ARGUMENTS}", "<|call|>", [BAD]),
    (HARMONY, "<|channel|>analysis to=browser.open<|message|>{}", "<|call|>", ["Error: LookupError"]),
    (HARMONY, f"<|channel|>final<|message|>Write{HEADER}.", "<|return|>", []),
]


@pytest.mark.parametrize(("template", "text", "end", "answers"), READINGS, ids=range(len(READINGS)))
def test_each_call_gets_its_answer(task_with, template, text, end, answers):
    reply, results = chatty.answers(task_with(template), text, end)
    found = [message["content"] for message in results]
    assert BAD not in answers or reply.answer == ""
    assert len(found) == len(answers) and all(map(str.startswith, found, answers))


@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_the_model_writes_has_a_next_context_and_is_read_quickly(task_with, family):
    template, *turns = FAMILIES[family]
    task = task_with(template)
    asked, draw = conversation(family)[:1], random.Random(0)
    context, pieces = task.template.render(asked, ""), re.split(r"(<[^<>]*>)", "".join(turns))
    texts = [piece * 20_000 for piece in set(pieces) if "<" in piece]
    texts += ["".join(x if draw.random() < 0.8 else draw.choice(pieces) for x in pieces[:n]) for n in range(60)]
    started = time.process_time()
    for text in texts:
        reply, answers = chatty.answers(task, text, "", context)
        following = task.template.render([*asked, reply.for_template, *(answers[:3] or asked)], "")
        assert following.encode().endswith(context[-10:].encode())
    assert time.process_time() - started < 10


@pytest.mark.parametrize("family", ["llama", "harmony"])
def test_half_of_a_surrogate_pair_in_a_call_does_not_reach_the_tokenizer(task_with, family):
    template, call, _, done = FAMILIES[family]
    rows = chatty.play(task_with(template), [call.replace("12", "\\ud800"), done])
    assert json.loads(rows[-1]["messages"])[1]["content"].startswith("Error:") and rows[-1]["finish_reason"] == "stop"


# Templates for which what a turn adds depends on turns long ago.
NUMBERED = LLAMA.replace("<|end_header_id|>{% if", "<|end_header_id|>{{ loop.index }}{% if").replace(
    "assistant<|end_header_id|>'", "assistant<|end_header_id|>' ~ (messages | length + 1)"
)
FORGETFUL = LLAMA.replace("m.content | tojson if", "(m.content if loop.revindex < 25 else 'cut') | tojson if")


@pytest.mark.parametrize(
    ("family", "template", "flags"),
    [
        *((family, FAMILIES[family][0], []) for family in FAMILIES),
        ("qwen", QWEN, ["--chat.preserve_all_thinking"]),
        ("qwen", QWEN, ["--chat.preserve_thinking_between_tool_calls"]),
        ("llama", NUMBERED, []),
        ("llama", FORGETFUL, []),
    ],
    ids=range(9),
)
def test_each_turn_of_a_long_episode_has_the_context_of_the_whole_conversation(tmp_path, family, template, flags):
    _, call, _, done = FAMILIES[family]
    script = [call] * 11 + [done] * 10 + [call, call, done, done]
    more = ["--chat.environment", f"{tmp_path}/functions.py:more", "--chat.max_turns", len(script)]
    task = dialects.load(tmp_path, template, *more, *flags)
    rows = chatty.play(task, script)
    messages = conversation(family)[:1] + json.loads(rows[0]["messages"])
    expected = [task.template.render(messages[:end], "") for end in range(1, len(messages), 2)]
    assert dialects.turns(rows, task.tokenizer) == list(zip(expected, script, strict=True))


@pytest.mark.parametrize("turn", [1, 3], ids=["tools", "user"])
def test_a_late_turn_costs_no_more_calls_and_no_more_tokenising_than_an_early_one(tmp_path, turn):
    def work(turns):
        """How many functions an episode calls, in Python and in C, and how many characters it tokenises."""
        flags = ["--chat.environment", f"{tmp_path}/functions.py:more", "--chat.preserve_all_thinking"]
        task = dialects.load(tmp_path, QWEN, *flags, "--chat.max_turns", turns)
        script = [FAMILIES["qwen"][turn]] * turns
        chatty.play(task, script)  # the first episode also probes the template
        engine, encode, lengths = chatty.ScriptedEngine(task.tokenizer, script), task.tokenizer.encode, []
        task.tokenizer.encode = lambda text, **options: lengths.append(len(text)) or encode(text, **options)
        with cProfile.Profile() as profile:
            (row,) = chatty.sample(engine, task)
        assert row["turns"] == turns
        return pstats.Stats(profile).total_calls, sum(lengths)

    for short, medium, long in zip(work(15), work(30), work(90), strict=True):
        assert 0 < (long - medium) / 60 < 1.05 * (medium - short) / 15
