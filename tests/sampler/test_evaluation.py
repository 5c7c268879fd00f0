import json
from itertools import combinations
from statistics import fmean

import pytest
from pytest import approx

from sampler import heldout

import chatty
import tiny


@pytest.mark.parametrize("right", range(6))
def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_right_sample(right):
    for k in range(1, 6):
        assert heldout.pass_at(k, 5, right) == approx(fmean(map(any, combinations([i < right for i in range(5)], k))))


def test_means_and_standard_errors_are_over_prompts(model_folder, tmp_path):
    config = tiny.write_config(tmp_path, model_folder())
    _, task, config = chatty.load(config, "--eval.samples", 4, "--eval.temperature", 1, "--eval.pass_at", "[2, 4]")

    def summary(*prompts):
        scores = [{"samples": [{"reward": x, "reward_count_a": x} for x in values]} for values in prompts]
        return heldout.summarise(scores, task, config)

    result = summary([1, 0, 0, 0], [1, 1, 1, None], [None] * 4)
    assert (result["prompts"], result["scored"], result["samples"]) == (3, 2, 4)
    assert result["accuracy"] == result["reward"] == 0.625  # of 0.25 and 1
    assert result["stderr_accuracy"] == approx(0.375)
    assert (result["pass@2"], result["stderr_pass@2"]) == approx((0.75, 0.25))
    assert (result["pass@4"], result["stderr_pass@4"]) == (1, None)
    graded = summary([0.5, 1, 0, 0.5])
    assert (graded["reward"], graded["accuracy"], graded["pass@2"]) == (0.5, None, None)
    assert summary()["reward"] is None


def test_the_result_with_tools_does_not_depend_on_parts_or_ranks(tmp_path):
    flags = [chatty.write_config(tmp_path), "--eval.path", tmp_path / "prompts.jsonl"]
    flags += ["--eval.samples", 3, "--eval.temperature", 1, "--infer.batch_size", 7]
    model, task, config = chatty.load(*flags)
    results = []
    for parts in (1, 2, 7):
        shares = [heldout.score_part(model, task, config, part, parts) for part in range(parts)]
        scores = json.loads(json.dumps([prompt for share in shares for prompt in share]))
        assert sorted(prompt["prompt_id"] for prompt in scores) == [0, 1, 2, 3, 4]
        assert max(map(len, shares)) == -(-5 // parts)
        results.append(heldout.summarise(scores, task, config))
    assert results[0] == results[1] == results[2] == json.loads(tiny.script("eval.py", *flags, ranks=2).stdout)
    assert results[0]["reward_sums"] > 0 and results[0]["stderr_reward"] > 0
