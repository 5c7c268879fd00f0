"""Rewards that fail, in this process. Those that cost a process its life are in test_failures.py."""

import asyncio
import re
import time
from collections import Counter

import pytest
from scored import from_file, score

from flatgrpo.errors import UserError
from flatgrpo.rewards.reward import Reward

# Each kind of function that a user may write around a judge of one text. The judge fails on "bad" so many times, in
# whichever process: the size of the file `tries` counts.
SHAPES = """
import pathlib, re, time

def refuse():
    raise ConnectionError("the judge is down")

def backtrack():
    re.match(r"(a+)+$", "a" * 40 + "b")

def judge(text):
    if text == "bad":
        with pathlib.Path(__file__).with_name("tries").open("a") as file:
            tried = file.tell()
            file.write(".")
        if tried < TIMES:
            FAULT()
    return len(text)

def listed(completions):
    return [judge(text) for text in completions]

def generator(completions):
    return (judge(text) for text in completions)

def mapped(completions):
    return map(judge, completions)

async def waits(completions):
    return listed(completions)

async def streams(completions):
    for text in completions:
        yield judge(text)

def in_workers(solution_str):
    return judge(solution_str)

one_by_one = in_workers
"""
NAMES = ["listed", "generator", "mapped", "waits", "streams", "in_workers", "one_by_one"]


@pytest.fixture
def failing(tmp_path):
    def run(shape, times, fault="refuse", others=(), **settings):
        loaded = from_file(tmp_path, f"{SHAPES}\nmine, TIMES, FAULT = {shape}, {times}, {fault}", "mine")
        return score([*loaded, *others], concurrency=1 if shape == "one_by_one" else 2, **settings)

    return run


@pytest.mark.parametrize("shape", NAMES)
def test_a_passing_failure_is_tried_again_and_leaves_no_trace(failing, capsys, shape):
    assert failing(shape, 2, retries=2) == [{"reward": x, "reward_mine": x} for x in (1, 1, 3, 1)]
    assert "mine raised ConnectionError: the judge is down; retry 2 of 2 in 0.02 s." in capsys.readouterr().out


@pytest.mark.parametrize("shape", NAMES)
def test_after_the_last_retry_the_run_stops_with_the_cause(failing, capsys, shape):
    with pytest.raises((UserError, RuntimeError), match="'bad' of the prompt 'q', the reward mine raised Connection"):
        failing(shape, 99, retries=1)
    assert "infer.on_reward_error" in capsys.readouterr().out


@pytest.mark.parametrize("shape", ["listed", "generator", "waits", "in_workers", "one_by_one"])
def test_a_regular_expression_that_backtracks_is_ended_and_not_tried_sample_by_sample(failing, tmp_path, shape):
    with pytest.raises(UserError, match=r"mine did not return in 0.3 s.*infer\.reward_timeout"):
        failing(shape, 99, "backtrack", timeout=0.3, retries=1)
    assert (tmp_path / "tries").read_text() == ".."


@pytest.mark.parametrize(
    ("shape", "fault"), [*((shape, "refuse") for shape in NAMES), ("listed", "backtrack"), ("in_workers", "backtrack")]
)
def test_only_the_failing_call_turns_invalid_though_another_reward_scores_it(failing, capsys, shape, fault):
    other = Reward("other", lambda completions: [10] * len(completions))
    found = failing(shape, 99, fault, [other], timeout=30 if fault == "refuse" else 0.3, invalid=True)
    is_batched = shape not in ("in_workers", "one_by_one")  # then the whole group fails
    assert [s["reward"] for s in found] == [11, 11, None, None if is_batched else 11] and found[2]["reward_other"] == 10
    cause = "the judge is down" if fault == "refuse" else "did not return"
    assert [cause in s.get("scoring_error", "") for s in found] == [False, False, True, is_batched]
    assert re.search(f"{1 + is_batched} of 4 samples could not be scored.*'bad'.*{cause}", capsys.readouterr().out)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_reward_per_group_is_called_retried_and_failed_by_group(is_async):
    calls = []

    def rank(completions, group_ids):
        calls.append(group_ids)
        return [sorted(map(int, completions)).index(int(text)) for text in completions]

    async def later(completions, group_ids):
        return rank(completions, group_ids)

    batch = {"prompts": ["p"] * 4, "completions": ["2", "1", "bad", "4"], "group_ids": [0, 0, 1, 1]}
    found = score([Reward("rank", later if is_async else rank, per_group=True)], batch, retries=1, invalid=True)
    assert [s["reward"] for s in found] == [1, 0, None, None] and sorted(calls) == [[0, 0], [1, 1], [1, 1]]
    assert ["scoring_error" in s for s in found] == [False, False, True, True]


def test_a_reward_that_compares_a_groups_samples_still_gets_the_sound_groups_whole():
    def rank(prompts, completions):
        sizes = Counter(prompts)
        return [int(text) / sizes[prompt] for prompt, text in zip(prompts, completions, strict=True)]

    found = score([Reward("rank", rank)], invalid=True)
    assert [s["reward"] for s in found] == [0.5, 1, None, None]


def test_only_what_failed_is_called_again():
    seen = Counter()

    def steady(completions):
        seen["steady"] += 1
        return [0] * 4

    async def shaky(completions):
        seen["shaky"] += 1
        if seen["shaky"] == 1:
            await asyncio.sleep(100)
        return [1 / (seen["shaky"] - 2)] * 4

    loaded = [Reward("shaky", shaky), Reward("steady", steady)]
    assert score(loaded, timeout=0.3, retries=2)[0]["reward"] == 1
    assert seen == {"steady": 1, "shaky": 3}


def test_after_the_last_retry_workers_take_no_further_samples(tmp_path):
    loaded = from_file(tmp_path, f"{SHAPES}\nTIMES, FAULT = 99, refuse", "in_workers")
    with pytest.raises(UserError, match="the judge is down"):
        score(loaded, {"completions": ["bad"] * 20}, concurrency=2, retries=1)
    assert len((tmp_path / "tries").read_text()) in (21, 22)


def test_a_slow_generator_is_inside_the_time_limit():
    with pytest.raises(UserError, match=r"mine did not return in 0\.3 s"):
        score([Reward("mine", lambda completions: (time.sleep(0.2) or 1 for _ in completions))], timeout=0.3)


def test_a_result_of_the_wrong_shape_stops_the_run_whatever_the_setting():
    with pytest.raises(UserError, match="1 values for 4"):
        score([Reward("short", lambda **_: [1])], retries=2, invalid=True)
    with pytest.raises(UserError, match=r"returned .*'acc': 1"):
        score([Reward("verl", lambda solution_str: {"acc": 1})], invalid=True)


def test_a_judge_that_never_answers_is_not_asked_about_every_group():
    asked = []
    hangs = Reward("hangs", lambda completions: asked.append(len(completions)) or time.sleep(100))
    batch = {"prompts": [str(row // 2) for row in range(40)], "completions": ["a"] * 40}
    found = score([hangs], batch, timeout=0.02, invalid=True)
    assert asked == [40, *[2] * 16] and all("did not return" in s["scoring_error"] for s in found)


def test_a_reward_of_weight_zero_makes_no_sample_valid_and_none_invalid():
    first = Reward("first", lambda completions: [1, None, 2, None])
    watched = Reward("watched", lambda completions: [int(text) for text in completions], 0)
    found = score([first, watched], invalid=True)
    assert [(s["reward"], s["reward_watched"]) for s in found] == [(1, 1), (None, 2), (2, None), (None, None)]
    # Beside a loss that needs no reward, every sample trains, as it does with none.
    assert [s["reward"] for s in score([watched], invalid=True)] == [0] * 4
