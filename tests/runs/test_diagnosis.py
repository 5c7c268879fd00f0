import json
import math

import numpy as np
import pytest
import torch

from flatgrpo.config import Config
from flatgrpo.runs import history
from flatgrpo.runs.diagnosis import Diagnosis

import textbook
import tiny


def step(reward, /, **more):
    """Of a healthy run with rewards of 0 and 1."""
    spread = {"min_reward": float(reward == 1), "max_reward": float(reward > 0)}
    spread |= {"std_reward": math.sqrt(reward * (1 - reward)), "no_signal_frac": 0.3 if 0 < reward < 1 else 1.0}
    text = {"variety": 0.8, "entropy": 2.0, "truncated_frac": 0.0, "completion_len": 50.0}
    return {"reward": reward, "update_kl": 0.01, "mismatch_kl_no_lag": 1e-9} | spread | text | more


def diagnosed(metrics, held_out=(), dtype=torch.float32, **settings):
    config = Config(**{"model": {"name": "m"}, "steps": 40, "infer": {"prompts_per_step": 16}} | settings)
    results = {at: {"accuracy": x, "stderr_accuracy": 0.07, "headline": "accuracy"} for at, x in dict(held_out).items()}
    diagnosis = Diagnosis(config, dtype)
    diagnosis.replay(dict(enumerate(metrics)), results)
    return diagnosis


RISING = [step(0.1 + 0.04 * n) for n in range(20)]
CUT = {"truncated_frac": 0.6, "truncated_reward": 0.0}
CASES = {
    "noise": (RISING[:10] + [step(0, entropy=9)] * 3, {}, {"collapse": (10, "noise")}),
    "dead at the first update": ([step(0.01, update_kl=20)] + [step(0)] * 3, {}, {"collapse": (1, "KL of 20")}),
    "back to the start, as alike as at its best": (
        [step(0.1)] + [step(0.7, variety=0.2)] * 5 + [step(0.1, variety=0.2)] * 3,
        {},
        {"collapse": (6, "0.80 to 0.20")},
    ),
    "all fail": ([step(0)] * 5, {}, {"no_signal": (0, "all fail")}),
    "all pass at once": ([step(1)] * 5, {}, {"no_signal": (0, "without having learnt")}),
    "solved": (RISING + [step(1, variety=0)] * 5, {}, {"no_signal": (20, "solved")}),
    "only a format's share": ([step(0.1, max_reward=0.1, no_signal_frac=1)] * 5, {}, {"no_signal": (0, "all fail")}),
    "alike": (RISING[:5] + [step(0.3, variety=0.02)] * 5, {}, {"entropy": (5, "0.80 to 0.02")}),
    "alike and flat": (RISING[:5] + [step(0.5, variety=0.07)] * 12, {2: 0.5, 4: 0.5}, {"entropy": (5, "0.07")}),
    "cut off": ([step(0.2, **CUT)] * 10, {}, {"truncation": (0, "others earn 0.5")}),
    "held-out stays": (RISING, {0: 0.1, 20: 0.12}, {"hacking": (17, "0.1 to 0.12")}),
    "a reward stays": (
        [x | {"reward_a": x["reward"], "reward_b": 0.1} for x in RISING],
        {},
        {"hacking": (6, "reward_b")},
    ),
    "mismatch": ([step(0.1), step(0.1, mismatch_kl_no_lag=1e-3)], {}, {"mismatch": (1, "0.0005")}),
    "stalled": ([step(0.2, update_kl=1e-7)] * 10, {}, {"stalled": (0, "1e-07")}),
    "mismatch under lag": (
        [step(0.1, mismatch_kl_no_lag=None, mismatch_kl=2.0, policy_lag=1)],
        {},
        {"mismatch": (0, "lag")},
    ),
    "format but never right": (
        [step(0, reward=-0.5, min_reward=-1, no_signal_frac=0)] + [step(0)] * 5,
        {},
        {"no_signal": (1, "never")},
    ),
    "an outlier and unscored steps": (
        [step(0.6, min_reward=-10), step(0.6), step(0.6), *[{"reward": None}] * 3, *[step(0, entropy=8)] * 3],
        {},
        {"collapse": (6, "noise")},
    ),
    # What looks like a fault and is none:
    "learning": (RISING, {0: 0.1, 10: 0.5, 20: 0.8}, {}),
    "catching up with greedy": (RISING[:13], {0: 0.6, 13: 0.6}, {}),
    "a gain on few prompts": (RISING, {0: 0.26, 20: 0.44}, {}),
    "lag": ([step(0.1, mismatch_kl_no_lag=None, mismatch_kl=0.02, policy_lag=1)], {}, {}),
    "rare rewards": ([step(0.01), step(0), step(0), step(0)] * 5, {}, {}),
    "learning to stop": ([x | CUT | {"truncated_frac": 0.8**n} for n, x in enumerate(RISING)], {}, {}),
    "open-ended text": ([x | {"truncated_frac": 1, "truncated_reward": x["reward"]} for x in RISING], {}, {}),
    "a format known from the start": ([x | {"reward_a": x["reward"], "reward_b": 1.0} for x in RISING], {}, {}),
    "small updates that pay": ([x | {"update_kl": 1e-5} for x in RISING[::2]], {}, {}),
    "alike but gaining": (RISING[:5] + [step(0.5, variety=0.07)] * 12, {2: 0.3, 4: 0.5}, {}),
    "a dip, long after the samples grew alike": (
        [step(0.02)] + [step(x, variety=0.2) for x in [0.4] * 25 + [0.7] * 3 + [0.25] * 3],
        {},
        {},
    ),
    "alike but slowly gaining": (
        [step(0.2 + 0.006 * n, variety=0.8 if n < 50 else 0.07) for n in range(75)],
        {},
        {},
    ),
    "no step yet": ([], {0: 0.1}, {}),
    "an old run": ([{"reward": 0.5, "entropy": None}] * 12, {}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_is_named_with_its_step_and_figures_and_its_lookalikes_are_not(case):
    steps, held_out, expected = CASES[case]
    findings = diagnosed(steps, held_out).findings
    assert {kind: x.step for kind, x in findings.items()} == {kind: at for kind, (at, _) in expected.items()}
    for kind, (_, words) in expected.items():
        assert words in findings[kind].what and findings[kind].solved == (case == "solved")


@pytest.mark.parametrize("case", CASES)
def test_a_run_that_learns_from_no_reward_is_checked_only_for_mismatch(case):
    steps, held_out, expected = CASES[case]
    findings = diagnosed(steps, held_out, loss={"teacher": "t", "primary": {"function": "opd"}}).findings
    assert findings.keys() == expected.keys() & {"mismatch"}


def test_updates_that_rounding_hides_are_stalled_only_at_a_rate_that_cannot_move_the_weights():
    flat = [step(0.2, update_kl=5e-4, mismatch_kl_no_lag=4e-4)] * 40
    assert "stalled" in diagnosed(flat, dtype=torch.bfloat16, steps=300, train={"lr": 1e-7}).findings
    assert not diagnosed(flat, dtype=torch.bfloat16, steps=300, train={"lr": 2e-6}).findings


def test_the_rate_advised_after_a_collapse_follows_a_warm_up_but_no_decay():
    metrics = [x | {"lr": 1e-4} for x in CASES["noise"][0]]
    assert "lr to 1e-05" in diagnosed(metrics, train={"lr": 1e-3, "warmup_steps": 100}).findings["collapse"].advice
    assert "lr to 0.0001" in diagnosed(metrics, train={"lr": 1e-3, "schedule": "linear"}).findings["collapse"].advice


def test_noise_from_an_entropy_bonus_is_put_down_to_it_unless_an_update_jumped():
    noise, bonus = CASES["noise"][0], {"loss": {"entropy_coef": 0.04}}
    assert "entropy_coef to 0.004" in diagnosed(noise, **bonus).findings["collapse"].advice
    jumped = [*noise[:9], noise[9] | {"update_kl": 20}, *noise[10:]]
    assert "train.lr" in diagnosed(jumped, **bonus).findings["collapse"].advice


def test_few_groups_with_signal_are_no_fault_while_the_reward_rises():
    def run(rise, share):
        return diagnosed([step(0.3 + rise * n, no_signal_frac=0.5 if n < 8 else share) for n in range(14)]).findings

    assert not run(rise=0.025, share=0.96)
    assert "always or never" in run(rise=0, share=0.96)["no_signal"].what
    assert "always or never" in run(rise=0.025, share=1)["no_signal"].what


def test_a_resume_with_another_reward_is_no_collapse(tmp_path):
    metrics = RISING + [step(0.1, completion_len=10)] * 5
    assert "collapse" in diagnosed(metrics, output_dir=tmp_path).findings
    history.note(tmp_path, 20, files=["user/reward.py"])
    assert not diagnosed(metrics, output_dir=tmp_path).findings


def test_a_collapse_stops_the_run_only_while_it_is_dead():
    collapsed = RISING + [step(0, entropy=9)] * 19
    assert not diagnosed(collapsed).reason_to_stop()
    assert "last good step is 19" in diagnosed([*collapsed, step(0)]).reason_to_stop()
    assert not diagnosed(collapsed + [step(1)] * 20).reason_to_stop()  # it has recovered
    assert not diagnosed([step(0)] * 30).reason_to_stop()  # it never learnt


def write_collapse(out, steps):
    """Three steps that learn, and then one text with no reward."""
    random = np.random.default_rng(0)
    for number in range(steps):
        texts = random.integers(3, 20, (12, 4)).tolist() if number < 3 else [[5] * 4] * 12
        rows = [
            {
                "input_ids": [1, *text],
                "group_id": row // 4,
                "reward": float(number < 3 and row % 2),
                "completion": "<b>\x1b",
            }
            for row, text in enumerate(texts)
        ]
        tiny.write_rollouts(out, rows, number)


def test_a_collapsed_run_says_so_once_saves_and_stops_on_all_ranks(model_folder, tmp_path):
    flags, out = [tiny.write_config(tmp_path, model_folder()), "--steps=25", "--loss.kl_coef=0"], tmp_path / "out"
    write_collapse(out, 25)
    stopped = tiny.script("train.py", *flags, "--weights.keep_every=2", ranks=2, check=False)
    assert stopped.returncode and stopped.stdout.count("finding: collapse, from step 3") == 1
    assert "The last good step is 2. Start anew" in stopped.stdout and "--step 2 --export" in stopped.stdout
    assert "done" not in stopped.stdout and "\x1b" not in stopped.stdout
    assert (out / "checkpoints/step_000023").is_dir() and len(tiny.read_metrics(out)) == 23
    for dead in tiny.read_metrics(out)[3:]:
        assert dead["grad_norm"] == 0 and dead["entropy"] > 0 and dead["update_kl"] > 0  # by AdamW's momentum

    resumed = tiny.script("train.py", *flags, "--train.stop_on_collapse=false").stdout
    assert "finding:" not in resumed and "it has findings (collapse" in resumed
    printed = tiny.script("diagnose.py", out, "--json", tmp_path / "found.json").stdout
    assert f"finding: {printed.splitlines()[2]}\n" in stopped.stdout
    first = json.loads((tmp_path / "found.json").read_text())[0]
    assert (first["kind"], first["step"]) == ("collapse", 3)
    assert "is no list of findings" in tiny.script("diagnose.py", out, "--json", flags[0], check=False).stdout
    assert "has no metrics.jsonl" in tiny.script("diagnose.py", tmp_path, check=False).stdout


@pytest.mark.parametrize("rewards", [(0.0, 1.0), (0.0, 0.0)])
def test_entropy_and_update_kl_equal_those_of_a_plain_forward_with_or_without_signal(model_folder, tmp_path, rewards):
    ids = torch.randint(3, 20, (2, 22), generator=torch.Generator().manual_seed(0))
    rows = [
        {"input_ids": x.tolist(), "prompt_len": 2, "group_id": 0, "reward": r}
        for x, r in zip(ids, rewards, strict=True)
    ]
    tiny.write_rollouts(tmp_path / "out", rows)
    flags = ["--steps=1", "--loss.kl_coef=0", "--train.weight_decay=5", "--infer.max_new_tokens=20"]
    tiny.script("train.py", tiny.write_config(tmp_path, model_folder()), *flags)
    before, after = (
        textbook.load(str(x))(ids).logits[:, 1:-1].log_softmax(-1) for x in (model_folder(), tmp_path / "out/final")
    )
    log_ratio = (after - before).gather(-1, ids[:, 2:, None])[:, :16]
    (metrics,) = tiny.read_metrics(tmp_path / "out")
    assert metrics["entropy"] == pytest.approx(-(before.exp() * before).sum(-1).mean().item(), rel=1e-4)
    assert metrics["update_kl"] == pytest.approx((log_ratio.exp() - 1 - log_ratio).mean().item(), rel=1e-2)
    assert (metrics["grad_norm"] == 0) == (rewards[1] == 0)
