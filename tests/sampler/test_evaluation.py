import datetime
import json
import tempfile
from itertools import combinations
from pathlib import Path
from statistics import fmean
from unittest.mock import ANY

import numpy as np
import pyarrow.parquet as pq
import pytest
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flatgrpo import heldout, texts
from flatgrpo.errors import UserError
from flatgrpo.runs import best, evaluated, resume
from flatgrpo.runs.versions import Version
from flatgrpo.viewer import pairs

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
    printed = json.loads(tiny.script("eval.py", *flags, "--records", tmp_path / "kept.parquet", ranks=2).stdout)
    named = {"model": config.model.name, "model_revision": printed["model_revision"], "step": None, "weights_id": None}
    assert results[0] == results[1] == results[2] and printed == named | results[0] | {"records": ANY}
    kept = {(x["prompt_id"], x["sample"]): x for x in pq.read_table(tmp_path / "kept.parquet").to_pylist()}
    given = {(x["prompt_id"], i): own["reward"] for x in scores for i, own in enumerate(x["samples"])}
    assert {key: x["reward"] for key, x in kept.items()} == given
    assert all(json.loads(x["messages"]) and json.loads(x["logged"])["turns"] for x in kept.values())
    assert results[0]["reward_sums"] > 0 and results[0]["stderr_reward"] > 0


def with_sets(folder, *names):
    """The flags for held-out sets of different sizes and columns."""
    (folder / "small.jsonl").write_text('{"question": "a cat"}\n{"question": "b?"}\n{"question": "so. so"}\n')
    tables = {
        "small": {"path": str(folder / "small.jsonl"), "prompt_column": "question"},
        "large": {"path": str(folder / "prompts.jsonl")},
    }
    listed = json.dumps([{"name": name} | tables[name] for name in names])
    return ["--eval.sets", listed, "--eval.samples", 8, "--eval.temperature", 1]


def test_sets_count_equally_and_their_variances_add_up(model_folder, tmp_path):
    _, task, config = chatty.load(tiny.write_config(tmp_path, model_folder()), *with_sets(tmp_path, "small", "large"))

    def summary(**sets):
        return heldout.summarise(
            [
                {"set": name, "samples": [{"reward": x, "reward_count_a": x, "unknown": [{}]} | figures]}
                for (name, values), figures in zip(sets.items(), [{"turns": 1}, {"turns": 4}], strict=True)
                for x in values
            ],
            task,
            config,
        )

    result = summary(small=[0, 1], large=[0, 0, 0, 1])  # standard errors of 1/2 and 1/4
    assert (result["accuracy"], result["stderr_accuracy"]) == approx((0.375, 5**0.5 / 8))
    assert (result["prompts"], result["scored"], result["samples"], result["turns"]) == (6, 6, 8, 2.5)
    assert [*result] == [*result["sets"]["large"], "sets"] and "unknown" not in result
    graded = summary(small=[0, 1], large=[0.25, None])
    assert [graded[key] for key in ("accuracy", "stderr_accuracy", "pass@1")] == [None] * 3
    assert graded["sets"]["small"]["accuracy"] == 0.5
    unscored = summary(small=[1, 1], large=[None, None])
    assert (unscored["reward"], unscored["reward_count_a"]) == (None, 1) and not best.beats(unscored, result)
    assert best.beats(summary(small=[0, 1], large=[0.75]), graded)  # by the set that has no accuracy
    assert (graded["reward"], graded["stderr_reward"], graded["scored"]) == (0.375, None, 3)


def test_a_set_scores_as_it_does_alone_whatever_a_killed_sampler_left(model_folder, tmp_path, capsys):
    file, out = tiny.write_config(tmp_path, model_folder()), tmp_path / "out"
    alone = {}
    for name, flags in {"small": ["--data.prompt_column", "question"], "large": []}.items():
        path = tmp_path / ("small.jsonl" if flags else "prompts.jsonl")
        loaded = chatty.load(file, *with_sets(tmp_path)[2:], "--eval.path", path, "--data.path", path, *flags)
        alone[name] = heldout.summarise(heldout.score_part(*loaded, 0, 1), *loaded[1:])
    assert alone["small"]["reward"] != alone["large"]["reward"] and "sets" not in alone["small"]

    heldout.evaluate(*chatty.load(file, *with_sets(tmp_path, "large"), "--infer.workers", 2), Version(), 0)
    heldout.evaluate(*chatty.load(file, *with_sets(tmp_path, "large", "small"), "--infer.workers", 2), Version(), 1)
    result = json.loads((out / "evals" / "step_000000.json").read_text())
    assert result["sets"] == alone
    assert f"small: reward {alone['small']['reward']:.3f}  (3 of 3" in capsys.readouterr().out
    board = EventAccumulator(str(out / "tensorboard" / "eval")).Reload()
    assert board.Scalars("eval/small/reward")[0].value == approx(alone["small"]["reward"])
    printed = json.loads(tiny.script("eval.py", file, *with_sets(tmp_path, "small", "large"), ranks=2).stdout)
    records = Path(printed.pop("records"))
    assert printed | {"step": 0, "weights_id": "base"} == result and result["model"] == model_folder()

    rows = pq.read_table(evaluated.path(out, 0)).to_pylist()
    assert len({(x["set"], x["prompt_id"], x["sample"]) for x in rows}) == len(rows) == 7 * 8
    assert all(x["reward"] == x["reward_count_a"] == x["completion"].count("a") / 6 for x in rows)
    first = {(x["set"], x["prompt"], x["answer"]) for x in rows if x["prompt_id"] == 0}
    assert first == {("small", "a cat", None), ("large", "a cat", "a")}
    found = pairs.compare(evaluated.find(out), records)
    assert (found["rows"][0][1]["tied"], found["changed"]) == (7, [])


def test_a_prompt_keeps_its_key_in_another_row_or_template_but_not_with_another_answer(model_folder, tmp_path):
    def keys(rows, *flags):
        (path := tmp_path / f"{len(flags)}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        with tempfile.TemporaryFile() as file:
            heldout.score_part(*chatty.load(config, "--eval.path", path, *flags), 0, 1, file)
            return [x["prompt_key"] for x in pq.read_table(file).sort_by("prompt_id").to_pylist()]

    config, rows = tiny.write_config(tmp_path, model_folder()), [{"prompt": x, "answer": [1]} for x in "ab"]
    before, after = keys(rows), keys([{"prompt": "a", "answer": [2]}, *rows[::-1]], "--data.chat", "true")
    assert after[1:] == before[::-1] and len(set(after)) == 3


def test_no_result_is_without_its_records_after_a_failed_write_or_a_resume(model_folder, tmp_path):
    *loaded, config = chatty.load(tiny.write_config(tmp_path, model_folder()), *with_sets(tmp_path, "small"))
    resume.begin(config)
    (blocking := (out := config.output_dir) / "evaluated").touch()
    with pytest.raises(UserError, match="Cannot write"):
        heldout.evaluate(*loaded, config, Version(), 0)
    assert heldout.needs(config, Version(), 0)
    blocking.unlink()
    heldout.evaluate(*loaded, config, Version(), 0)
    resume.begin(config)
    assert evaluated.steps(out) == [0]
    config.infer.max_new_tokens += 1
    resume.begin(config)
    assert evaluated.steps(out / "abandoned") == [0] and not evaluated.path(out, 0).exists()


def test_an_answer_of_any_type_becomes_text():
    cells = ["4", 4, None, float("nan"), {"b": [1.5], "a": "é"}, np.arange(2), {(1, 2): 3}, "\ud83d", {2, 1}]
    expected = ["4", "4", None, None, '{"a": "é", "b": [1.5]}', "[0, 1]", "{(1, 2): 3}", "\\ud83d", '["1", "2"]']
    assert [*map(texts.answer, cells)] == expected and texts.answer(datetime.date(2020, 1, 2)) == '"2020-01-02"'
    assert len(long := texts.answer("x" * 10**6 + "#### 72")) < 10_010 and long.endswith("#### 72")
