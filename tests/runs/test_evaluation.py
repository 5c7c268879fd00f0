import json
import os
import shutil
import signal
from itertools import combinations
from pathlib import Path
from statistics import fmean
from unittest.mock import ANY

import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.evaluator import Evaluator
from flatgrpo.files import numbered
from flatgrpo.runs import evaluation, loggers
from flatgrpo.runs.evaluation import Summariser
from flatgrpo.runs.loggers import Candidate, Logger, best_of
from flatgrpo.runs.resume import Resume
from flatgrpo.runs.run_dir import RunDir, Version
from flatgrpo.viewer.compare import compare
from infer import run_episode

import chatty
import forks
import saved
import textbook
import tiny

SCORES = ["reward", "reward_count_a"]


def sample(name, prompt_id, score, **figures):
    return {"set": name, "prompt_id": prompt_id, "logged": json.dumps(figures)} | dict.fromkeys(SCORES, score)


def beats(result, earlier):
    return best_of([Candidate(0, "", earlier), Candidate(1, "", result)]).step == 1


def play(loaded, path, part=0, parts=1):
    engine, task, config = loaded
    Evaluator(task, config).play(path, engine, run_episode, part=part, parts=parts)
    return path


def figures(result):
    return {
        key: value
        for key, value in result.items()
        if not key.startswith(("model", "step", "weights_", "eval_", "headline", "on_training"))
    }


def next_job(loaded, worker=0):
    _, task, config = loaded
    return next(RunDir(config).sampler_jobs(worker, Evaluator(task, config).hash))


def do_eval_job(loaded, worker=0):
    engine, task, config = loaded
    job = next_job(loaded, worker)
    assert job.is_eval
    Evaluator(task, config).write_part(job, engine, run_episode)


def log_a_step(config, version):
    """As the trainer does after the step that made `version`."""
    metrics = {"time_step": 1.0, "mismatch_kl_no_lag": None, "no_signal_frac": 0.0}
    files = tiny.write_rollouts(config.output_dir.parent / "fed", [{"input_ids": [1, 2], "advantages": 1.0}])
    Logger(config, torch.float32, version, str).log(version, metrics, files)


@pytest.mark.parametrize("right", range(6))
def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_right_sample(right):
    for k in range(1, 6):
        subsets = combinations([i < right for i in range(5)], k)
        assert evaluation.pass_at(k, 5, right) == approx(fmean(map(any, subsets)))


def test_means_and_standard_errors_are_over_prompts():
    def summary(*prompts):
        records = [sample("", prompt_id, x) for prompt_id, values in enumerate(prompts) for x in values]
        return Summariser(SCORES, sets=[], samples=4, pass_at=[2, 4]).summarise(records)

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
    loaded, results = chatty.load(*flags), []
    for parts in (1, 2, 7):
        paths = [play(loaded, tmp_path / f"{part}-of-{parts}.parquet", part, parts) for part in range(parts)]
        shares = [pq.read_table(path).to_pylist() for path in paths]
        given = {(x["prompt_id"], x["sample"]): x["reward"] for share in shares for x in share}
        assert sorted(x["prompt_id"] for share in shares for x in share) == sorted([0, 1, 2, 3, 4] * 3)
        assert max(map(len, shares)) == 3 * -(-5 // parts)
        results.append(evaluation.result_of(paths))
    printed = json.loads(tiny.script("eval.py", *flags, "--records", tmp_path / "kept.parquet", ranks=2).stdout)
    assert results[0] == results[1] == results[2] and printed == results[0] | {"records": ANY}
    assert (printed["model"], printed["step"], printed["weights_id"]) == (loaded[2].model.name, None, None)
    kept = {(x["prompt_id"], x["sample"]): x for x in pq.read_table(tmp_path / "kept.parquet").to_pylist()}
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


def test_sets_count_equally_and_their_variances_add_up():
    def summary(small, large):
        records = [sample("small", i, x, turns=1, unknown=[{}]) for i, x in enumerate(small)]
        records += [sample("large", i, x, turns=4) for i, x in enumerate(large)]
        return Summariser(SCORES, sets=["small", "large"], samples=8, pass_at=[]).summarise(records)

    result = summary(small=[0, 1], large=[0, 0, 0, 1])  # standard errors of 1/2 and 1/4
    assert (result["accuracy"], result["stderr_accuracy"]) == approx((0.375, 5**0.5 / 8))
    assert (result["prompts"], result["scored"], result["samples"], result["turns"]) == (6, 6, 8, 2.5)
    assert [*result] == [*result["sets"]["large"], "sets", "headline"] and "unknown" not in result
    graded = summary(small=[0, 1], large=[0.25, None])
    assert [graded[key] for key in ("accuracy", "stderr_accuracy", "pass@1")] == [None] * 3
    assert graded["sets"]["small"]["accuracy"] == 0.5
    unscored = summary(small=[1, 1], large=[None, None])
    assert (unscored["reward"], unscored["reward_count_a"]) == (None, 1) and not beats(unscored, result)
    assert beats(summary(small=[0, 1], large=[0.75]), graded)  # by the set that has no accuracy
    assert (graded["reward"], graded["stderr_reward"], graded["scored"]) == (0.375, None, 3)


def test_a_set_scores_as_it_does_alone_whatever_a_killed_sampler_left(model_folder, tmp_path, capsys):
    file, out = tiny.write_config(tmp_path, model_folder()), tmp_path / "out"
    alone = {}
    for name, flags in {"small": ["--data.prompt_column", "question"], "large": []}.items():
        path = tmp_path / ("small.jsonl" if flags else "prompts.jsonl")
        loaded = chatty.load(file, *with_sets(tmp_path)[2:], "--eval.path", path, "--data.path", path, *flags)
        alone[name] = figures(evaluation.result_of([play(loaded, tmp_path / f"{name}.parquet")]))
    assert alone["small"]["reward"] != alone["large"]["reward"] and "sets" not in alone["small"]

    do_eval_job(chatty.load(file, *with_sets(tmp_path, "large"), "--infer.workers", 2), worker=0)
    loaded = chatty.load(file, *with_sets(tmp_path, "large", "small"), "--infer.workers", 2)
    do_eval_job(loaded, worker=1)
    log_a_step(loaded[2], Version().next())
    assert not (out / "evals").exists()
    do_eval_job(loaded, worker=0)
    log_a_step(loaded[2], Version().next())
    assert not os.listdir(out / "eval_parts") and not next_job(loaded).is_eval
    result = json.loads((out / "evals" / "step_000000.json").read_text())
    assert {name: figures(own) for name, own in result["sets"].items()} == alone
    assert result["on_training_prompts"] and result["sets"]["large"]["on_training_prompts"]
    assert f"small: reward {alone['small']['reward']:.3f}  (3 of 3" in capsys.readouterr().out
    board = EventAccumulator(str(out / "tensorboard" / "eval")).Reload()
    assert board.Scalars("eval/small/reward")[0].value == approx(alone["small"]["reward"])
    printed = json.loads(tiny.script("eval.py", file, *with_sets(tmp_path, "small", "large"), ranks=2).stdout)
    records = Path(printed.pop("records"))
    assert printed | {"step": 0, "weights_id": "base"} == result and result["model"] == model_folder()

    rows = pq.read_table(evaluation.records_path(out, 0)).to_pylist()
    assert len({(x["set"], x["prompt_id"], x["sample"]) for x in rows}) == len(rows) == 7 * 8
    assert all(x["reward"] == x["reward_count_a"] == x["completion"].count("a") / 6 for x in rows)
    first = {(x["set"], x["prompt"], x["answer"]) for x in rows if x["prompt_id"] == 0}
    assert first == {("small", "a cat", None), ("large", "a cat", "a")}
    found = compare(evaluation.find_records(out), records)
    assert (found["rows"][0][1]["tied"], found["changed"]) == (7, [])


def test_a_prompt_keeps_its_key_in_another_row_or_template_but_not_with_another_answer(model_folder, tmp_path):
    def keys(rows, *flags):
        (path := tmp_path / f"{len(flags)}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        file = play(chatty.load(config, "--eval.path", path, *flags), path.with_suffix(".parquet"))
        return [x["prompt_key"] for x in pq.read_table(file).sort_by("prompt_id").to_pylist()]

    config, rows = tiny.write_config(tmp_path, model_folder()), [{"prompt": x, "answer": [1]} for x in "ab"]
    before, after = keys(rows), keys([{"prompt": "a", "answer": [2]}, *rows[::-1]], "--data.chat", "true")
    assert after[1:] == before[::-1] and len(set(after)) == 3


def test_the_hash_follows_rows_and_scoring_and_nothing_else(model_folder, tmp_path):
    file, rows = tiny.write_config(tmp_path, model_folder()), tmp_path / "held.jsonl"
    shutil.copy(tmp_path / "prompts.jsonl", rows)

    def eval_hash(*flags):
        return Evaluator(*chatty.load(file, "--eval.path", rows, *flags)[1:]).hash

    first = eval_hash()
    assert first == eval_hash("--eval.path", tmp_path / "prompts.jsonl", "--eval.every", 3, "--chat.concurrency", 2)
    others = [eval_hash("--infer.max_new_tokens", 5)]
    rows.write_text(rows.read_text().replace("cat", "rat"))
    others.append(eval_hash())
    (tmp_path / "rewards.py").write_text((tmp_path / "rewards.py").read_text().replace("/ 6", "/ 60"))
    assert len({first, *others, eval_hash()}) == 4


def test_the_hash_is_the_one_that_a_stored_run_holds(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny.ROOT / "tests" / "stored", tmp_path / "stored", symlinks=True))
    stored = json.loads(Path("lora/out/best/best.json").read_text())["measure"]
    assert Evaluator(*chatty.load("lora/run.toml")[1:]).hash == stored


def test_tensorboard_gets_the_first_completions_as_plain_text(tmp_path):
    rows = [{"input_ids": [1, 2], "group_id": 0, "reward": n, "completion": f"# <b>\n{n}"} for n in range(6)]
    logger = Logger(Config(model={"name": "m"}, output_dir=tmp_path), torch.float32, Version(), str)
    metrics = {"time_step": 1.0, "mismatch_kl_no_lag": None, "no_signal_frac": 0.0, "loss": float("nan")}
    logger.log(Version().next(), metrics, tiny.write_rollouts(tmp_path, rows))
    (event,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("samples/text_summary")
    expected = "".join(f"    reward {n}\n    # <b>\n    {n}\n    \n" for n in range(4))
    assert event.tensor_proto.string_val[0].decode() == expected and tiny.read_metrics(tmp_path)[0]["loss"] is None


def test_no_result_is_without_its_records_after_a_failed_write_or_a_resume(model_folder, tmp_path):
    loaded = chatty.load(tiny.write_config(tmp_path, model_folder()), *with_sets(tmp_path, "small"))
    config, out = loaded[2], tmp_path / "out"
    Resume(RunDir(config)).begin()
    do_eval_job(loaded)
    (out / "evaluated").touch()
    with pytest.raises(UserError, match="Cannot write"):
        log_a_step(config, Version().next())
    assert not RunDir(config).result(Version())
    (out / "evaluated").unlink()
    Resume(RunDir(config)).begin()
    log_a_step(config, Version().next())
    Resume(RunDir(config)).begin()
    assert evaluation.recorded_steps(out) == [0]
    config.infer.max_new_tokens += 1
    Resume(RunDir(config)).begin()
    assert evaluation.recorded_steps(out / "abandoned") == [0] and not evaluation.records_path(out, 0).exists()


def test_weights_are_not_pruned_while_they_are_evaluated(model_folder, tmp_path):
    flags = ["--eval.path", tmp_path / "prompts.jsonl", "--eval.keep_best", "true", "--weights.keep_last", 1]
    loaded = chatty.load(tiny.write_config(tmp_path, model_folder()), *flags, "--eval.every", 1, "--steps", 9)
    config, first = loaded[2], Version().next()
    saved.publish(textbook.load(model_folder()), first, config)
    do_eval_job(loaded)
    saved.publish(textbook.nudged(model_folder()), first.next(), config)
    log_a_step(config, first.next())
    saved.publish(textbook.nudged(model_folder()), first.next().next(), config)
    assert [*numbered(config.output_dir / "weights")] == [3]
    assert torch.equal(tiny.flat(config.output_dir / "best"), tiny.flat(model_folder()))


def test_a_signal_ends_the_wait_for_the_last_result_and_the_same_command_records_it(model_folder, tmp_path):
    config, out, gate = tiny.write_config(tmp_path, model_folder(), reward="waits"), tmp_path / "out", tmp_path / "gate"
    with (tmp_path / "rewards.py").open("a") as file:
        file.write(
            "import os, time\ndef waits(completions, **_):\n"
            f"    while os.path.exists('{out}/weights/latest') and os.path.exists('{gate}'): time.sleep(0.01)\n"
            "    return count_a(completions)\n"
        )
    gate.touch()
    flags = [config, "--steps", 1, "--eval.path", tmp_path / "prompts.jsonl", "--eval.keep_best"]
    with forks.running("infer.py", *flags) as sampler, forks.running("train.py", *flags) as trainer:
        tiny.until((out / "final").exists)
        os.kill(trainer.pid, signal.SIGTERM)
        assert forks.finish([trainer], check=False).returncode == 143
        assert "not been evaluated yet" in (out / "final" / "README.md").read_text()
        gate.unlink()
        forks.finish([sampler])
    assert [*numbered(out / "evals")] == [0]

    assert "on training prompts after 1 steps" in tiny.script("train.py", *flags).stdout
    assert all("| before |" in (out / name / "README.md").read_text() for name in ("final", "best"))


@pytest.mark.parametrize("has_had_sampler", [False, True])
def test_the_trainer_does_not_wait_for_a_result_that_no_sampler_will_give(
    tmp_path, monkeypatch, capsys, has_had_sampler
):
    config = Config(model={"name": "m"}, output_dir=tmp_path, steps=1, eval={"path": "held.jsonl"})
    if has_had_sampler:
        (tmp_path / "sampler.json").touch()
        monkeypatch.setattr(loggers, "SAMPLER_GRACE_SECONDS", 0.2)
    assert Logger(config, torch.float32, Version(), str).finish(Version().next(), stop=lambda: False)
    assert ("no held-out result" in capsys.readouterr().out) == has_had_sampler
