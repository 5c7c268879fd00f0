"""What a reward function gets and reports beside plain scores: logged values, lists of scores, and instances."""

import json
import math
import os
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from scored import BATCH, from_file, score

from flatgrpo import rollouts
from flatgrpo.errors import UserError
from flatgrpo.rewards.reward import Reward
from flatgrpo.rollouts import Sample

import tiny


@pytest.mark.parametrize("is_async", [False, True])
def test_only_the_attempts_that_succeeded_leave_logged_values(is_async):
    def plain(completions, log_metric, log_extra):
        log_metric("size", len(completions))
        for text in completions:
            log_extra("text", [text])
            log_metric("value", int(text))
        return [1] * len(completions)

    async def waits(completions, log_metric, log_extra):
        return plain(completions, log_metric, log_extra)

    found = score([Reward("f", waits if is_async else plain)], retries=1, invalid=True)
    # The batch fails twice, and then the first group is scored.
    assert [[s.get(name) for name in ("metric/f/size", "metric/f/value", "text/f/text")] for s in found] == [
        [2, 1.5, "1"],
        [2, 1.5, "2"],
        [None, None, None],
        [None, None, None],
    ]


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_verl_result_keeps_its_other_keys_and_replaces_none_of_ours(tmp_path, concurrency):
    source = """import threading
def f(solution_str, extra_info):
    return {"score": 1, "reward": 7, "advantages": True, "lock": threading.Lock(), **extra_info}"""
    roles = ["assistant", "tool", "tool", "assistant", "user", "assistant"]
    batch = {"completions": ["a", [{"role": role} for role in roles]], "extra_info": [{"split": "x"}, None]}
    first, second = score(from_file(tmp_path, source, "f"), batch, concurrency=concurrency)
    assert "lock" in first.pop("text/f/lock") and batch["extra_info"] == [{"split": "x"}, None]
    ours, own = {"reward": 1, "reward_f": 1}, {"extra/f/reward": 7, "extra/f/advantages": 1, "text/f/split": "x"}
    assert first == ours | own | {"extra/f/num_turns": 2}
    assert second["extra/f/num_turns"] == 3 + 2 + 1  # verl's assistant_turns + user_turns + 1


def test_no_value_is_too_odd_for_parquet_or_json(tmp_path, capsys):
    class Hostile:
        def __str__(self):
            raise ValueError

    loop = []
    loop.append(loop)
    numbers = [(np.float32(0.5), 0.5), (torch.tensor(2), 2), (np.bool_(True), 1), (None, None), (math.nan, None)]
    texts = [(math.inf, "inf"), (2**64 + 1, "18446744073709551617"), (1e308, "1e+308"), ("\ud83d", "\\ud83d")]
    texts += [("007", "007"), ({"a": (1,)}, '{"a": [1]}'), (np.arange(2), "[0, 1]"), (loop, "[[...]]")]
    texts += [(Hostile(), "<Hostile>"), (b"\xff", "b'\\xff'"), ("x" * 10**6, "x" * 9_999 + "…")]

    def logs(completions, log_extra, log_metric):
        log_extra("x\ud83d", [value for value, _ in numbers + texts])
        log_extra("short", [1, 2])
        log_extra("single", 3)
        log_metric(5, "words")
        return [0] * len(completions)

    found = json.loads(
        json.dumps(score([Reward("f", logs)], {"completions": [""] * len(numbers + texts)}), allow_nan=False)
    )
    rollouts.write(
        tmp_path / "x.parquet", [Sample.from_columns(s | {"input_ids": [1, 2], "group_id": 0}) for s in found]
    )
    stored = pq.read_table(tmp_path / "x.parquet").to_pydict()
    assert stored.pop("extra/f/x\\ud83d") == [x for _, x in numbers] + [None] * len(texts)
    assert stored.pop("text/f/x\\ud83d") == [None] * len(numbers) + [x for _, x in texts]
    assert set(stored) == {"reward", "reward_f", "input_ids", "loss_mask", "group_id", "text/f/5"}
    assert '2 values of "short" for 16 samples' in capsys.readouterr().out


def test_scores_by_turn_by_token_and_of_the_episode_add_up_by_weight():
    loaded = [
        Reward("turns", lambda **_: [(1, 2), [None, 4], [None, math.nan]], 10),
        Reward("tokens", lambda **_: [torch.tensor([1.0, 2, 3]), None, None], -1),
        Reward("whole", lambda solution_str: 0.5),
        Reward("watched", lambda solution_str, completion_ids: {"score": np.array(completion_ids)}, 0),
    ]
    found = score(loaded, {"completions": [""] * 3, "completion_ids": [[7, 8, 9]] * 3}, turns=[[2, 1]] * 3)
    assert [s.get("scores_by_token") for s in found] == [[-1, 8, 17.5], [0, 0, 40.5], None]
    assert [(s["reward"], s["reward_turns"], s["reward_watched"]) for s in found] == [
        (24.5, 3, 24),
        (40.5, 4, 24),
        (0.5, None, 24),
    ]


@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        ([1, 2, 3], r"a list of 3 scores.*turns \(2\).*completion_ids \(5\)"),
        ([], "a list of 0 scores"),
        ([1, math.inf], "gave inf"),
        ([[1], [2]], "not a list of floats"),
        ({0: 1, 1: 1}, "not a list of floats"),
    ],
)
def test_a_list_that_fits_neither_turns_nor_tokens_stops_the_run(returned, cause):
    with pytest.raises(UserError, match=f"'a' of the prompt '', the reward f .*{cause}"):
        score([Reward("f", lambda **_: [returned])], {"completions": ["a"]}, turns=[[2, 3]], invalid=True)


def test_functions_get_the_very_instances_in_this_process_and_workers_get_none(tmp_path):
    instances, seen = [threading.Lock() for _ in range(4)], []  # which can be neither copied nor pickled
    loaded = [
        Reward("trl", lambda **given: seen.extend(given["environments"]) or [0] * 4),
        Reward("one", lambda solution_str, environment: seen.append(environment)),
        Reward("many", lambda solution_str, environments: seen.append(environments)),
        *from_file(tmp_path, "import os\ndef pid(solution_str, **_): return os.getpid()", "pid"),
    ]
    for reward in loaded:
        reward.check_columns([], "p.csv", has_environment=True)
    found = score(loaded, BATCH | {"environment": list("abcd")}, environments=instances, concurrency=2)
    assert seen == instances * 3 and found[0]["reward_pid"] != os.getpid()
    with pytest.raises(UserError, match=r'one takes "environment".*Set environment\.name'):
        loaded[1].check_columns(["answer"], "p.csv", has_environment=False)
    with pytest.raises(UserError, match=r'prompt: none.*name the argument "environments"'):
        Reward("f", lambda environment: []).check_columns([], "p.csv", has_environment=True)


def test_a_datasets_own_columns_are_not_replaced_or_taken_for_instances(tmp_path):
    source = """import os
def f(solution_str, ground_truth, extra_info, environment, environments):
    return {"score": ground_truth, "turns": extra_info["num_turns"], "place": environment, "pid": os.getpid()}"""
    batch = {"completions": ["a", "b"], "environment": ["x", "y"], "environments": [[1], [2]]}
    batch |= {"answer": [3, None], "ground_truth": [None, 4], "extra_info": [{"num_turns": 7}, None]}  # as in a mix
    found = score(from_file(tmp_path, source, "f"), batch, concurrency=2)
    assert [(s["reward"], s["extra/f/turns"], s["text/f/place"]) for s in found] == [(3, 7, "x"), (4, 2, "y")]
    assert found[0]["extra/f/pid"] != os.getpid()
    score([Reward("f", lambda environments: [own.pop() for own in environments])], batch)
    assert batch["environments"] == [[1], [2]]


STUCK = f"""
import sys, threading
from pathlib import Path
sys.path.append({os.path.dirname(__file__)!r})
from flatgrpo import watchdog
from flatgrpo.rewards.reward import Reward
from flatgrpo.rollouts import Sample
from scored import score
watchdog.GRACE_SECONDS = 0
def judge(completions, environments):
    return [sum(range(10**12)) if text == "bad" else 1 for text in completions]
settings = dict(environments=[threading.Lock()] * 4, notes=Path(sys.argv[1]), timeout=0.3, invalid=True)
print([s["reward"] for s in score([Reward("f", judge)], **settings)])
"""


def test_a_function_with_instances_that_is_stuck_in_c_costs_one_life_for_the_batch_and_one_for_the_group(tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK)
    lives = [tiny.script(tmp_path / "stuck.py", tmp_path / "notes", check=False) for _ in range(3)]
    assert [life.returncode == 0 for life in lives] == [False, False, True]
    assert lives[-1].stdout.endswith("[1.0, 1.0, None, None]\n")
