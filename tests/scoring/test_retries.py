"""Rewards that fail, in this process. Those that cost a process its life are in tests/test_failures.py."""

import asyncio
import re
import time
from collections import Counter

import pytest

from flatgrpo.errors import UserError
from flatgrpo.rewards import scoring as rewards
from flatgrpo.rewards.retries import OnError
from flatgrpo.rewards.scoring import Reward

BATCH = {"prompts": ["p", "p", "q", "q"], "completions": ["1", "2", "bad", "4"]}


def shapes(judge):
    """Each kind of function that a user may write around a judge of one text, with a concurrency."""

    async def waits(completions):
        return [judge(text) for text in completions]

    async def streams(completions):
        for text in completions:
            yield judge(text)

    return {
        "list": (lambda completions: [judge(text) for text in completions], 2),
        "generator": (lambda completions: (judge(text) for text in completions), 2),
        "map": (lambda completions: map(judge, completions), 2),
        "async": (waits, 2),
        "async generator": (streams, 2),
        "helpers": (lambda solution_str: judge(solution_str), 2),
        "one by one": (lambda solution_str: judge(solution_str), 1),
    }


def score(judge, shape, timeout=30, others=(), **rule):
    function, concurrency = shapes(judge)[shape]
    loaded = [Reward("mine", function, 1, {}), *others]
    return rewards.score(loaded, BATCH, timeout, concurrency, OnError(pause=0.01, **rule))


def failing(tmp_path, times, fault):
    """A judge that fails on "bad" so many times, in whichever process. The size of the file `tries` counts."""

    def judge(text):
        if text == "bad":
            with (tmp_path / "tries").open("a") as file:
                tried = file.tell()
                file.write(".")
            if tried < times:
                fault()
        return len(text)

    return judge


def refuse():
    raise ConnectionError("the judge is down")


def backtrack():
    re.match(r"(a+)+$", "a" * 40 + "b")


@pytest.mark.parametrize("shape", shapes(None))
def test_a_passing_failure_is_tried_again_and_leaves_no_trace(tmp_path, capsys, shape):
    found = score(failing(tmp_path, 2, refuse), shape, retries=2)
    assert found == [{"reward": x, "reward_mine": x} for x in (1, 1, 3, 1)]
    assert "mine raised ConnectionError: the judge is down; retry 2 of 2 in 0.02 s." in capsys.readouterr().out


@pytest.mark.parametrize("shape", shapes(None))
def test_after_the_last_retry_the_run_stops_with_the_cause(tmp_path, capsys, shape):
    with pytest.raises((UserError, RuntimeError), match="'bad' of the prompt 'q', the reward mine raised Connection"):
        score(failing(tmp_path, 99, refuse), shape, retries=1)
    assert "infer.on_reward_error" in capsys.readouterr().out


@pytest.mark.parametrize("shape", ["list", "generator", "async", "helpers", "one by one"])
def test_a_regular_expression_that_backtracks_is_ended_and_not_tried_sample_by_sample(tmp_path, shape):
    with pytest.raises(UserError, match=r"mine did not return in 0.3 s.*infer\.reward_timeout"):
        score(failing(tmp_path, 99, backtrack), shape, timeout=0.3, retries=1)
    assert (tmp_path / "tries").read_text() == ".."


@pytest.mark.parametrize(
    ("shape", "fault"), [*((shape, refuse) for shape in shapes(None)), ("list", backtrack), ("helpers", backtrack)]
)
def test_only_the_failing_sample_turns_invalid_though_another_reward_scores_it(tmp_path, capsys, shape, fault):
    other = Reward("other", lambda completions: [10] * len(completions), 1, {})
    found = score(failing(tmp_path, 99, fault), shape, 30 if fault is refuse else 0.5, [other], invalid=True)
    assert [s["reward"] for s in found] == [11, 11, None, 11] and found[2]["reward_other"] == 10
    cause = "the judge is down" if fault is refuse else "did not return"
    assert [cause in s.get("scoring_error", "") for s in found] == [False, False, True, False]
    assert re.search(f"1 of 4 samples could not be scored.*'bad'.*{cause}", capsys.readouterr().out)


def test_a_reward_that_compares_a_groups_samples_still_gets_the_sound_groups_whole():
    def rank(prompts, completions):
        sizes = Counter(prompts)
        return [int(text) / sizes[prompt] for prompt, text in zip(prompts, completions, strict=True)]

    found = rewards.score([Reward("rank", rank, 1, {})], BATCH, on_error=OnError(invalid=True))
    assert [s["reward"] for s in found[:3]] == [0.5, 1, None]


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

    loaded = [Reward("shaky", shaky, 1, {}), Reward("steady", steady, 1, {})]
    assert rewards.score(loaded, BATCH, 0.5, on_error=OnError(2, 0))[0]["reward"] == 1
    assert seen == {"steady": 1, "shaky": 3}


def test_a_slow_generator_is_inside_the_time_limit():
    with pytest.raises(UserError, match=r"mine did not return in 0\.3 s"):
        score(lambda text: time.sleep(0.2) or 1, "generator", timeout=0.3)


def test_a_result_of_the_wrong_shape_stops_the_run_whatever_the_setting():
    with pytest.raises(UserError, match="1 values for 4"):
        rewards.score([Reward("short", lambda **_: [1], 1, {})], BATCH, on_error=OnError(2, 0, invalid=True))
    with pytest.raises(UserError, match=r"returned .*'acc': 1"):
        rewards.score([Reward("verl", lambda solution_str: {"acc": 1}, 1, {})], BATCH, on_error=OnError(invalid=True))


def test_a_judge_that_never_answers_is_not_asked_about_every_sample():
    asked = []
    hangs = Reward("hangs", lambda completions: asked.append(len(completions)) or time.sleep(100), 1, {})
    batch = {"prompts": ["p"] * 20 + ["q"] * 20, "completions": ["a"] * 40}
    found = rewards.score([hangs], batch, 0.05, on_error=OnError(invalid=True))
    assert asked == [40, 20, 20, *[1] * 16] and all("did not return" in s["scoring_error"] for s in found)


def test_a_reward_of_weight_zero_makes_no_sample_valid_and_none_invalid():
    first = Reward("first", lambda completions: [1, None, 2, None], 1, {})
    watched = Reward("watched", lambda completions: [int(text) for text in completions], 0, {})
    found = rewards.score([first, watched], BATCH, on_error=OnError(invalid=True))
    assert [(s["reward"], s["reward_watched"]) for s in found] == [(1, 1), (None, 2), (2, None), (None, 4)]
    # Beside a loss that needs no reward, every sample trains, as it does with none.
    assert [s["reward"] for s in rewards.score([watched], BATCH, on_error=OnError(invalid=True))] == [0] * 4
