"""Scores by turn or token, from the rule in loss.py to a run's update. And the other figures of an episode."""

import itertools
import json
import math
import random
import re
import statistics

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import loss
from flatgrpo import rollouts
from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.model import loading
from flatgrpo.trainer.policy import Policy

import chatty
import stepping
import textbook
import tiny

RULES = list(itertools.product(["mean", "leave_one_out"], ["group", "batch", "none"]))
LIMITS = rollouts.Limits(0, 0, 1000, None, 1.0)


def advantages(episodes, groups, *rule):
    tensors = [[torch.tensor(turn, dtype=torch.float64) for turn in turns] for turns in episodes]
    return [[turn.tolist() for turn in turns] for turns in loss.process_advantages(tensors, groups, *rule)]


def flat(turns):
    return [x for turn in turns for x in turn]


def shapes(rng, score):
    return [[[score() for _ in range(rng.randint(1, 4))] for _ in range(rng.randint(1, 3))] for _ in range(9)]


@pytest.mark.parametrize("rule", RULES)
def test_scores_on_last_tokens_give_exactly_the_ordinary_advantages(rule):
    episodes, groups = shapes(random.Random(0), float), [0, 1, 0, 1, 0, 2, 2, 2, 3]
    rewards = [0.3, -2, 0.7, 5, 0.1, 0.1, 0.1, 0.1, 9]
    for turns, reward in zip(episodes, rewards, strict=True):
        turns[-1][-1] = reward
    expected = loss.group_advantages(rewards, groups, None, *rule).tolist()
    assert [{*flat(turns)} for turns in advantages(episodes, groups, *rule)] == [{x} for x in expected]


@pytest.mark.parametrize("rule", RULES)
def test_a_score_changes_nothing_for_the_tokens_after_it(rule):
    rng = random.Random(1)
    episodes, groups = [[[0.1, 0.2, 0.3], [0.4, 0.5]], *shapes(rng, rng.random)], [0, 1] * 5
    before = flat(advantages(episodes, groups, *rule)[0])
    episodes[0][0][1] += 100
    after = flat(advantages(episodes, groups, *rule)[0])
    assert after[2:] == before[2:] and after[0] > before[0] and after[1] > before[1]


def test_equal_totals_that_came_at_different_turns_give_bounded_advantages_and_equal_scores_none():
    early, late = advantages([[[0, 1], [0]], [[0], [0, 1]]], [0, 0])
    assert early[0] + late[0] == [0, 0, 0] and early[1] + late[1] == approx([-(0.5**0.5), 0.5**0.5, 0.5**0.5], 1e-5)
    assert advantages([[[0, 0, 1], [2]], [[1], [0, 2]]], [0, 0]) == [[[0, 0, 0], [0]], [[0], [0, 0]]]


def test_the_expected_update_is_the_gradient_of_the_expected_total():
    """Of a policy of three coins, whose first decides on the length of a turn, and whose second on a further turn."""
    logits = torch.tensor([0.3, -0.5, 0.9], dtype=torch.float64, requires_grad=True)
    coin, sure = torch.stack([-logits, logits], 1).sigmoid().log(), torch.zeros((), dtype=torch.float64)
    paths = []  # the scores, and each token's log-probability
    for a, (b, c) in itertools.product((0, 1), [(0, None), (1, 0), (1, 1)]):
        scores = [[2.0 * a, *[-0.5] * a, 1.0 - 3 * b], *([[5.0 * c + a]] if b else [])]
        paths.append((scores, torch.stack([coin[0, a], *[sure] * a, coin[1, b], *([coin[2, c]] if b else [])])))
    total = sum(logprobs.sum().exp() * sum(map(sum, scores)) for scores, logprobs in paths)
    surrogate = 0
    for (mine, logprobs), (peers, other) in itertools.product(paths, paths):
        found = torch.tensor(flat(advantages([mine, peers], [0, 0], "leave_one_out", "none")[0]))
        surrogate += (logprobs.sum() + other.sum()).exp().item() * (found * logprobs).sum()
    found, expected = (torch.autograd.grad(x, logits, retain_graph=True)[0].tolist() for x in (surrogate, total))
    assert found == approx(expected, rel=1e-6)


def slow_advantages(records, penalty=lambda longest_turn: 0):
    """For each valid record, those of its masked-in tokens: one token at a time, as docs/loss.md words it."""
    episodes, places = {}, []
    for r in (records := [r for r in records if r["reward"] is not None]):
        turns, scores = episodes.setdefault((r["group_id"], r["episode_id"]), []), r.get("scores_by_token")
        places.append([])
        for i in itertools.compress(itertools.count(), r["loss_mask"]):
            turns += [] if r["loss_mask"][i - 1] else [[]]
            places[-1].append((len(turns) - 1, len(turns[-1])))
            turns[-1].append(scores[i] if scores else 0)
    for key, turns in episodes.items():
        r = next(r for r in records if (r["group_id"], r["episode_id"]) == key)
        turns[-1][-1] += (0 if r.get("scores_by_token") else r["reward"]) - penalty(max(map(len, turns)))

    def to_go(turns, turn, token):
        if turn >= len(turns):
            return turns[-1][-1]
        return math.fsum(turns[turn][min(token, len(turns[turn]) - 1) :] + flat(turns[turn + 1 :]))

    def advantage(r, place):
        peers = [to_go(turns, *place) for (group, _), turns in episodes.items() if group == r["group_id"]]
        own = to_go(episodes[r["group_id"], r["episode_id"]], *place)
        return (own - statistics.mean(peers)) / (statistics.stdev(peers) + 1e-6)

    return [(r, torch.tensor([advantage(r, place) for place in own])) for r, own in zip(records, places, strict=True)]


def read(tmp_path, records, **settings):
    path = stepping.write_records(tmp_path / "part.parquet", records)
    config = Config(model={"name": "x"}, infer={"max_new_tokens": 6}, **settings)
    return *stepping.read_batch([path], LIMITS, config, 0, 1, tiny.CPU), config


@pytest.mark.parametrize("ratio", ["token", "sequence"])
def test_the_gradient_is_the_textbooks_with_several_rows_plain_rewards_and_the_overlong_penalty(
    model_folder, tmp_path, ratio
):
    model, rng = textbook.load(model_folder()), random.Random(0)
    records = textbook.make_records(model, [(5, [9, 12, 7, 8, 6, 10]), (2, [7, 8])], holes=True)
    for group_id, names in enumerate([[0, 1, 0, 2, 3, 4], [0, 1]]):
        for record, name in zip([r for r in records if r["group_id"] == group_id], names, strict=True):
            record["episode_id"] = name
            if group_id == 0 and name < 3:
                record["scores_by_token"] = [rng.gauss(0, 1) * x for x in record["loss_mask"]]
    for r in records:
        own = [x["scores_by_token"] for x in records if "scores_by_token" in x and x["episode_id"] == r["episode_id"]]
        r["reward"] = sum(map(sum, own)) if "scores_by_token" in r else None if r["episode_id"] == 4 else r["reward"]

    settings = {"kl_coef": 0, "ratio": ratio, "overlong_buffer": 5, "overlong_penalty": 2}
    batch, _, config = read(tmp_path, records, loss=settings, train={"segment_len": 6})
    policy = Policy(loading.load_model(model_folder(), torch.float32, tiny.CPU), torch.float32)
    stepping.add_gradient(policy, batch, config)

    terms = []
    for r, advantage in slow_advantages(records, lambda longest: 2 * min(1, (longest - 1) / 5)):
        new = textbook.logprobs(model, r["input_ids"], r["temperature"])[r["loss_mask"]]
        gap = new - torch.tensor(r["logprobs"])[r["loss_mask"]]
        rho = gap.exp() if ratio == "token" else gap.mean().exp().detach() * (new - new.detach()).exp()
        terms.append(-torch.minimum(rho * advantage, rho.clamp(0.8, 1.2) * advantage))
    torch.cat(terms).mean().backward()
    found, expected = ({name: p.grad for name, p in x.named_parameters()} for x in (policy.model, model))
    assert textbook.relative_error(found, expected) < 1e-4


def row(scores, group=0, **more):
    mask = [False, True, False, True]
    return {"input_ids": [1] * 4, "loss_mask": mask, "group_id": group, "reward": 1.0, "scores_by_token": scores} | more


def test_a_group_has_signal_if_any_token_has_an_advantage(tmp_path):
    records = [row([0, 1, 0, 0]), row([0, 0, 0, 1]), row([0, 1, 0, 0], 1), row([0, 1, 0, 0], 1)]
    records.append(row(None, 2, loss_mask=[False] * 4))
    assert read(tmp_path, records)[1]["no_signal_frac"] == approx(2 / 3)


@pytest.mark.parametrize(
    ("scores", "cause"),
    [
        ([0, 1], "2 entries for 4 input_ids"),
        ([0, 0, 1, 0], "not 0 at a masked-out token"),
        ([0, None, 0, 1], "not finite"),
        ([0, 1, 0, 1], "reward is 1.0, but .* add up to 2.0"),
    ],
)
def test_scores_that_do_not_fit_their_row_are_refused(tmp_path, scores, cause):
    with pytest.raises(UserError, match=f"row 1: .*{cause}"):
        read(tmp_path, [row([0, 1, 0, 0]), row(scores)])


def test_only_a_file_with_scores_by_token_is_format_3_and_it_may_have_images(tmp_path):
    for scores, version in ((None, 2), ([0, 1, 0, 0], 3)):
        path = stepping.write_records(tmp_path / "x.parquet", [row(scores, image_files=[b"x"])] * 2)
        assert rollouts.metadata(path, "format_version") == version
        assert [sample.image_files for sample in rollouts.read(path)] == [(b"x",)] * 2
    with pytest.raises(UserError, match='Set "format_version" to 3'):
        rollouts.read(*tiny.write_rollouts(tmp_path, [row([0, 1, 0, 0])]))


@pytest.mark.parametrize("mask", ["completion", "own.py:mask"])
def test_in_format_1_a_column_of_that_name_is_the_users_own(tmp_path, monkeypatch, mask):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(
        "def mask(row, group):\n    return [False, row['scores_by_token'][0] > 0, False, True]"
    )
    table = pa.Table.from_pylist([row([7.0], reward=reward) for reward in (0.0, 1.0)])
    pq.write_table(table.replace_schema_metadata({"format_version": "1"}), path := tmp_path / "x.parquet")
    config = Config(model={"name": "x"}, loss={"primary": {"mask": mask}, "scale": "none"})
    batch, _ = stepping.read_batch([path], LIMITS, config, 0, 1, tiny.CPU)
    assert [sample.advantages for sample in batch.samples] == [-0.5, 0.5]
    assert [list(sample.extra["scores_by_token"]) for sample in rollouts.read(path, all_columns=True)] == [[7.0]] * 2


def test_figures_and_sources_count_an_episode_once(tmp_path):
    long = row(None, episode_id=0, source="a", turns=3, tool_errors=1, **{"extra/f/x": 1.0})
    records = [long] * 3 + [row(None, episode_id=1, source="a", reward=0.0, turns=1, **{"extra/f/x": 0.0})]
    records += [row(None, 1, source="b", reward=None, turns=0), row(None, 1, source="b", reward=4.0, turns=0)]
    metrics = read(tmp_path, records, data={"mix": [{"name": name, "path": "x"} for name in "abc"]})[1]
    expected = {"turns": 1, "tool_errors": 1, "extra/f/x": 0.5, "reward/a": 0.5, "reward/b": 4, "reward/c": None}
    assert metrics.items() >= (expected | {"share/a": 0.5, "share/b": 0.5, "share/c": 0}).items()
    assert not {"reward/a", "share/a", "tool_calls"} & read(tmp_path, records)[1].keys()


REWARD = """
def by_turn(completions, log_metric, log_extra):
    log_metric("loss", 1234)
    log_extra("messages", [len(messages) for messages in completions])
    log_extra("verdict", ["fine"] * len(completions))
    return [[m["content"].count("a") for m in messages if m["role"] == "assistant"] for messages in completions]
"""


def test_a_run_of_several_turns_trains_on_its_scores_and_records_its_figures(tmp_path):
    config, out = chatty.write_config(tmp_path), tmp_path / "out"
    (tmp_path / "mine.py").write_text(REWARD)
    named = f'[{{"name": "{tmp_path}/mine.py:by_turn"}}, {{"name": "length", "weight": 0.125}}]'
    tiny.run(config, "--rewards", named, "--steps", 1, "--eval.path", tmp_path / "prompts.jsonl")
    records = pq.read_table(out / "rollouts/step_000000").to_pylist()
    episodes = {r["episode_id"]: r for r in records}
    assert len(records) > len(episodes) and any(sum(map(bool, r["scores_by_token"])) > 1 for r in records)
    used = pq.read_table(out / "trained/step_000000")["advantages"].to_pylist()
    for (r, expected), found in zip(slow_advantages(records), used, strict=True):
        assert [*itertools.compress(found, r["loss_mask"])] == approx(expected.tolist(), abs=1e-5)

    (metrics,) = tiny.read_metrics(out)
    assert metrics["metric/by_turn/loss"] == 1234 and abs(metrics["loss"]) < 10
    lengths = [r["messages"].count('"role"') for r in episodes.values()]
    assert metrics["extra/by_turn/messages"] == approx(statistics.mean(lengths))
    assert EventAccumulator(str(out / "tensorboard")).Reload().Scalars("metric/by_turn/loss")[0].value == 1234
    tiny.script("report.py", out)
    groups = re.search(r'id="step-0"[^>]*>(.*?)</script>', (out / "report.html").read_text())[1]
    card = json.loads(groups)["groups"][0]["episodes"][0]
    assert card["texts"] == [["by_turn/verdict", [["fine", ""]]]] and not card["notes"]
    assert sum(score for score, _ in card["by_turn"]) == episodes[0]["reward"]
