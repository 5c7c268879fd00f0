"""Supervised rows, sampling without rewards, and dynamic sampling."""

import json
from itertools import groupby
from statistics import fmean

import pytest
from pytest import approx

from flatgrpo.errors import UserError

import chatty
import textbook
import tiny

ADD = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
CONVERSATION = [
    {"role": "user", "content": "q"},
    {"role": "assistant", "content": "<think>x</think>", "tool_calls": [ADD]},
    {"role": "tool", "content": "3"},
    {"role": "assistant", "content": "<think>y</think>three"},
    {"role": "user", "content": "r"},
    {"role": "assistant", "content": "bye"},
    {"role": "user", "content": "unanswered"},
]
SHORT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


def warm_up(tmp_path, conversations):
    config = chatty.write_config(tmp_path)
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"talk": c}) + "\n" for c in conversations))
    flags = ["--data.messages_column", "talk", "--loss.primary.function", "sft", "--rewards", "[]"]
    return [config, *flags, "--infer.prompts_per_step", len(conversations)]


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("flags", "rows", "in_second", "in_third"),
    [
        ([], 3, ["", ""], ["", ""]),
        (["--chat.preserve_thinking_between_tool_calls"], 2, ["<think>x</think>"], ["", ""]),
        (["--chat.preserve_all_thinking"], 1, ["<think>x</think>"], ["<think>x</think>", "<think>y</think>"]),
    ],
)
def test_given_turns_are_trained_whole_in_the_context_of_sampling(tmp_path, as_text, flags, rows, in_second, in_third):
    records = chatty.roll_out(*warm_up(tmp_path, [json.dumps(CONVERSATION) if as_text else CONVERSATION]), *flags)
    call, start = f"<tool_call>{json.dumps(ADD['function'])}</tool_call></s>", "<s>[add]user:q</s>\nassistant:"
    result = "\ntool:3</s>\nassistant:"
    assert [turn for record in records for turn in chatty.turns(record)] == [
        (start, "<think>x</think>" + call),
        (start + in_second[0] + call + result, "<think>y</think>three</s>"),
        (start + in_third[0] + call + result + in_third[1] + "three</s>\nuser:r</s>\nassistant:", "bye</s>"),
    ]
    assert len(records) == rows and len({(r["group_id"], r["episode_id"]) for r in records}) == 1
    assert all(r["advantages"] == 0 and not r.keys() & {"reward", "logprobs"} for r in records)


def test_the_warm_up_loss_is_the_likelihood_of_the_assistants_tokens(tmp_path):
    flags = [*warm_up(tmp_path, [CONVERSATION, SHORT]), "--loss.kl_coef", 0]
    model = textbook.load(tmp_path / "model")
    scored = [
        x for r in chatty.roll_out(*flags) for x in textbook.logprobs(model, r["input_ids"])[r["loss_mask"]].tolist()
    ]
    tiny.run(*flags)
    first, second = tiny.read_metrics(tmp_path / "out")
    assert first["loss"] == approx(-fmean(scored), rel=1e-5) and second["loss"] < first["loss"]


@pytest.mark.parametrize("message", [{"content": "<think>\na\n</think>\n\na"}, {"content": "a", "reasoning": "a"}])
def test_reasoning_is_trained_even_if_the_answer_repeats_it(tmp_path, message):
    (record,) = chatty.roll_out(*warm_up(tmp_path, [[SHORT[0], SHORT[1] | message]]))
    assert chatty.turns(record)[0][1] == "<think>\na\n</think>\n\na</s>"


def test_a_template_with_no_end_of_turn_still_teaches_the_model_to_stop(tmp_path):
    (tmp_path / "plain.jinja").write_text(tiny.TEMPLATE)
    flags = ["--chat.template", tmp_path / "plain.jinja", "--chat.tools", "[]"]
    assert chatty.turns(*chatty.roll_out(*warm_up(tmp_path, [SHORT]), *flags)) == [
        ("<s>user: q\nassistant:", " a\n</s>")
    ]
    with pytest.raises(UserError, match="row 1: the chat template leaves out tool_calls"):
        chatty.load_task(*warm_up(tmp_path, [CONVERSATION]), *flags)


@pytest.mark.parametrize(
    ("second", "flags", "message"),
    [
        (SHORT, ["--loss.primary.function", "rl"], 'Set loss.primary.function to "sft"'),
        (SHORT, ["--data.messages_column", "chat"], 'no column "chat". Its columns: talk'),
        (SHORT, ["--infer.resample_rounds", "1"], "infer.resample_rounds"),
        (SHORT, ["--eval.path", "x.jsonl"], "no reward"),
        (SHORT[:1], [], "row 2: .* the assistant never replies"),
        ([*SHORT, SHORT[1]], [], "row 2: messages 2 and 3 are both the assistant's"),
        ([{"role": "human", "content": "q"}, SHORT[1]], [], 'row 2 has the role "human"'),
        ([{"content": "q"}], [], "row 2: a conversation must be a list"),
        (CONVERSATION, ["--chat.max_tokens", "40"], r"row 2: .* \d+ tokens exceed the limit of 40"),
    ],
    ids=range(9),
)
def test_bad_conversations_are_explained_before_the_run(tmp_path, second, flags, message):
    with pytest.raises(UserError, match=message):
        chatty.load_task(*warm_up(tmp_path, [SHORT, second]), *flags)


def test_a_role_in_capitals_is_read_as_in_a_prompt(tmp_path):
    (record,) = chatty.roll_out(
        *warm_up(tmp_path, [[message | {"role": message["role"].title()} for message in SHORT]])
    )
    assert chatty.turns(record) == [("<s>[add]user:q</s>\nassistant:", "a</s>")]


def test_bad_conversations_can_be_skipped(tmp_path, capsys):
    flags = [
        *warm_up(tmp_path, [CONVERSATION, SHORT, SHORT[:1]]),
        "--chat.max_tokens",
        40,
        "--data.bad_prompts",
        "skip",
    ]
    assert [record["prompt_id"] for record in chatty.roll_out(*flags, workers=2)] == [1]
    assert "skipping 2" in capsys.readouterr().out


def test_only_a_loss_that_needs_no_reward_samples_without_one(model_folder, tmp_path):
    flags = [tiny.write_config(tmp_path, model_folder()), "--rewards", "[]"]
    records = chatty.roll_out(*flags, "--loss.primary.function", "sft")
    assert len(records) == 12 and all(r["advantages"] == 0 and "reward" not in r and r["logprobs"] for r in records)
    with pytest.raises(UserError, match="no reward"):
        chatty.load_task(*flags)


def test_groups_of_equal_rewards_are_replaced_from_fresh_prompts(model_folder, tmp_path):
    config = tiny.write_config(tmp_path, model_folder(), prompts=["ab"[i % 2] + "c" * i for i in range(36)])
    (tmp_path / "picky.py").write_text(
        "def picky(prompts, completion_ids, **_):\n"
        "    return [sum(ids) if p[0] == 'a' else -1 for p, ids in zip(prompts, completion_ids)]\n"
    )
    flags = [config, "--rewards", json.dumps([{"name": f"{tmp_path}/picky.py:picky"}])]

    def groups(records):
        return [list(rows) for _, rows in groupby(records, key=lambda record: record["group_id"])]

    # The slow twin samples all three attempts at each of the 12 groups, and takes the first with a signal.
    attempts = groups(chatty.roll_out(*flags, "--infer.prompts_per_step", 36, step=1))
    expected = [next((g for g in attempts[i::12] if g[0]["reward"] != -1), attempts[i + 24]) for i in range(12)]
    assert {attempts.index(group) // 12 for group in expected} == {0, 1, 2}
    flags += ["--infer.prompts_per_step", 12, "--infer.resample_rounds", 2]
    for workers in (1, 5):
        records = chatty.roll_out(*flags, step=1, workers=workers)
        assert [r["input_ids"] for r in records] == [r["input_ids"] for group in expected for r in group]
        first = fmean(r["reward"] for group in attempts[:12] for r in group)
        assert fmean(r["reward_before_resampling"] for r in records) == approx(first)
    chatty.sample(*chatty.load(*flags), step=1, timings=(timings := {}))
    assert timings["resample_rounds"] == 2
