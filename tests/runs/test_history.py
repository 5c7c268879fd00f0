"""What a resume accepts and records, and run folders as people name, copy and damage them."""

import errno
import json
import math
import os
import re
import shutil
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx

from flatgrpo.config import load_config
from flatgrpo.errors import UserError
from flatgrpo.files import writing
from flatgrpo.runs import history
from flatgrpo.runs.resume import Resume
from flatgrpo.runs.run_dir import RunDir
from flatgrpo.viewer.runs import Run

import forks
import stepping
import tiny

ON_POLICY = ["--infer.max_staleness", 0]


def rows(out, step):
    return pq.read_table(out / "rollouts" / f"step_{step:06d}").to_pylist()


def part(out, step):
    return out / "rollouts" / f"step_{step:06d}" / "part-000-of-001.parquet"


def first_step_in_the_report(out):
    tiny.script("report.py", out)
    return json.loads(re.search(r'id="step-0">(.*?)</script>', (out / "report.html").read_text())[1])


def settings(*flags):
    return load_config(list(map(str, flags)))


@pytest.fixture(scope="module")
def finished(model_folder, tmp_path_factory):
    """The config of a run of 3 steps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_CACHE", str(folder := tmp_path_factory.mktemp("finished")))
        tiny.run(config := tiny.write_config(folder, model_folder()), *ON_POLICY)
    return config


@pytest.fixture
def copy(finished, tmp_path):
    """The flags of a copy of that run, in tmp_path/out."""
    shutil.copytree(settings(finished).output_dir, tmp_path / "out", symlinks=True)
    return [finished, *ON_POLICY, "--output_dir", tmp_path / "out"]


def test_a_resume_takes_the_advised_fixes_and_says_and_records_what_changed(model_folder, tmp_path):
    config, out = tiny.write_config(tmp_path, model_folder()), tmp_path / "out"
    tiny.run(config, "--steps", 2)
    stepping.write_records(part(out, 2), rows(out, 1), {"weights_id": "base"})  # sampled ahead
    tiny.write_config(tmp_path, model_folder(), prompts=["new rows", "", "more"])
    rewards = [{"name": f"{tmp_path}/rewards.py:{name}"} for name in ("count_a", "by_step")]
    flags = ["--data.bad_prompts", "skip", "--infer.reward_timeout", 5, "--rewards", json.dumps(rewards)]
    with forks.running("train.py", config, "--steps", 3, *flags) as trainer:
        tiny.until(lambda: "trainer: " in trainer.output() or not trainer.is_alive())
        printed = forks.finish([trainer, forks.start("infer.py", config, "--steps", 3, *flags)]).stdout
    assert 'data.bad_prompts changes from "refuse" to "skip"' in printed and "training data have changed" in printed
    assert "resuming after step 2" in printed and tiny.read_metrics(out)[2]["reward_by_step"] == 1
    assert {row["prompt"] for row in rows(out, 2)} <= {"new rows", "more"}
    of_settings, _by_the_sampler, of_rows = history.notes(out)
    assert of_settings["settings"].keys() == {"steps", "data.bad_prompts", "infer.reward_timeout", "rewards"}
    assert (of_settings["step"], of_settings["settings"]["infer.reward_timeout"]) == (2, [600, 5])
    assert of_rows["step"] == 2 and Run(out).notes[-1] == "Changed after 2 steps: the rows of the training data."


@pytest.mark.parametrize(
    "flags", ["--lora.rank 2", "--train.optimizer sgd", "--model.name other", "--seed 1", "--data.prompt_column answer"]
)
def test_a_resume_still_refuses_another_model_or_experiment(copy, flags):
    with pytest.raises(UserError, match=f"holds another run: {flags.split()[0][2:]} was"):
        Resume(RunDir(settings(*copy, "--steps", 9, *flags.split()))).begin()


def test_a_sweep_in_one_folder_is_refused_and_other_hardware_is_not(copy, tmp_path):
    before = (tmp_path / "out" / "config.json").read_text()
    result = tiny.script("run.py", *copy, "--train.lr", 0.5, check=False)
    assert result.returncode == 1 and "train.lr was 0.01 and is now 0.5. Set another output_dir" in result.stdout
    with pytest.raises(UserError, match=r"finished run with other settings: the rows of .* have changed"):
        Resume(RunDir(settings(*copy))).begin({"data_digest": "of other rows"})
    assert Resume(RunDir(settings(*copy, "--train.ranks", 4, "--checkpoint.every", 7))).begin() is None
    assert (tmp_path / "out" / "config.json").read_text() == before


def test_more_steps_stretch_a_schedule_from_the_start_of_the_run(model_folder, tmp_path):
    flags = [tiny.write_config(tmp_path, model_folder()), "--data.fake", "--train.schedule", "cosine"]
    tiny.script("train.py", *flags, "--steps", 10)
    assert "cosine schedule now spans 20 steps" in tiny.script("train.py", *flags, "--steps", 20).stdout
    expected = [0.005 * (1 + math.cos(math.pi * step / (10 if step < 10 else 20))) for step in range(20)]
    assert [m["lr"] for m in tiny.read_metrics(tmp_path / "out")] == approx(expected)


def test_a_run_keeps_its_code_and_shows_what_it_trained_on_after_an_edit(model_folder, tmp_path):
    checkout, out = tiny.copy_checkout(tmp_path / "checkout"), tmp_path / "out"
    for command in ("init", "add .", "-c user.name=a -c user.email=a@example.com commit -m start"):
        subprocess.run(["git", *command.split()], cwd=checkout, check=True, capture_output=True)
    code = (checkout / "data.py").read_text()
    (checkout / "data.py").write_text(code.replace("= by_episode[index].item()", "= 7.0"))
    config = tiny.write_config(tmp_path, model_folder())
    (tmp_path / "judges").mkdir()
    (tmp_path / "judges" / "scale.py").write_text("BY = 1")
    (tmp_path / "unrelated.py").touch()
    (tmp_path / "rewards.py").write_text(
        "from judges.scale import BY\ndef count_a(completions):\n    return [BY] * len(completions)"
    )
    overlay = json.dumps([{"function": "sft", "weight": 0.25}])
    flags = [config, "--steps", 1, "--loss.overlays", overlay]
    tiny.script("infer.py", *flags)
    tiny.script(checkout / "train.py", *flags, cwd=checkout)

    kept = out / "code" / "1"  # the sampler ran from the other checkout
    assert {path.name for path in (kept / "user").rglob("*.py")} == {"rewards.py", "scale.py"}
    assert "+            advantages: float | np.ndarray = 7.0" in (kept / "scripts.diff").read_text()
    assert (kept / "scripts" / "data.py").read_text() == (checkout / "data.py").read_text()
    step = first_step_in_the_report(out)  # with this checkout's data.py, which would give 0
    episodes = [episode for group in step["groups"] for episode in group["episodes"]]
    assert step["recorded"] and {episode["advantage"] for episode in episodes} == {7}
    for e in episodes:
        assert e["notes"] == [f"rl: weight 7 on {e['tokens']} tokens", f"sft: weight 0.25 on {e['tokens']} tokens"]
    shutil.rmtree(out / "trained")
    assert not first_step_in_the_report(out)["recorded"]

    (tmp_path / "judges" / "scale.py").write_text("BY = 22")
    stepping.write_records(part(out, 1), rows(out, 0), {"weights_id": "base"})  # with the old reward
    printed = tiny.run(*flags, "--steps", 2).stdout
    assert f"The code has changed since this run last started: scripts/data.py, user{tmp_path}/judges/scale" in printed
    assert next((out / "code" / "2").rglob("scale.py")).read_text() == "BY = 22"
    assert [m["reward"] for m in tiny.read_metrics(out)] == [1, 22]


@pytest.mark.parametrize("name", ["step_000003", "latest"])
def test_a_branch_resumes_after_its_parent_has_moved_on(copy, model_folder, tmp_path, name):
    start = tmp_path / "out" / "weights" / name
    branch = [tiny.write_config(tmp_path, start), *ON_POLICY, "--loss.teacher", start]
    branch += ["--loss.overlays", '[{"function": "opd"}]']
    tiny.run(*branch, "--output_dir", tmp_path / "branch", "--steps", 1)
    tiny.run(*branch, "--output_dir", tmp_path / "whole", "--steps", 2)
    tiny.run(*copy, "--steps", 6)
    assert not (tmp_path / "out" / "weights" / "step_000003").exists()
    printed = tiny.run(*branch, "--output_dir", tmp_path / "branch", "--steps", 2).stdout
    assert ("holds other weights now" in printed) == (name == "latest")
    assert torch.equal(tiny.flat(tmp_path / "branch" / "final"), tiny.flat(tmp_path / "whole" / "final"))


def test_a_run_that_was_copied_with_its_links_followed_and_has_a_torn_rollout_file_resumes(copy, tmp_path):
    subprocess.run(["cp", "-rL", tmp_path / "out", other := tmp_path / "other"], check=True)
    whole = part(other, 2).read_bytes()
    for step, damaged in ((3, whole[: len(whole) // 2]), (4, whole[:4] + bytes(200) + whole[204:])):
        part(other, step).parent.mkdir()
        part(other, step).write_bytes(damaged)
    assert tiny.run(*copy, "--steps", 5, "--output_dir", other).stdout.count("is sampled again") == 2
    tiny.run(*copy, "--steps", 5)
    assert torch.equal(tiny.flat(other / "final"), tiny.flat(tmp_path / "out" / "final"))


@pytest.mark.parametrize("name", ["run-07:15", "s3:/a::b [v2]*?#%20"])
def test_an_output_dir_is_only_a_path(model_folder, tmp_path, name):
    flags = [tiny.write_config(tmp_path, model_folder()), "--output_dir", name, "--train.export_tokens"]
    flags += ["--eval.path", "prompts.jsonl"]
    for steps in (1, 2):
        forks.finish([forks.start(s, *flags, "--steps", steps, cwd=tmp_path) for s in ("train.py", "infer.py")])
    assert len(tiny.read_metrics(tmp_path / name)) == 2 and list((tmp_path / name / "tensorboard").glob("events*"))
    assert "groups of 2 of 2 steps" in tiny.script("report.py", name, cwd=tmp_path).stdout
    assert (tmp_path / name / "report.html").read_text().count('"recorded":true') == 2


def test_the_writer_keeps_every_column_of_uneven_records(tmp_path):
    records = [{"input_ids": [1], "reward": True}, {"input_ids": [2], "reward": np.float32(0.5), "note": "x"}]
    records[1] |= {"reward_parts": [0.5, 1.0], "reward_model": {"style": "rule"}, "reward_reason": "good"}
    stepping.write_records(tmp_path / "a.parquet", records)
    stored = pq.read_table(tmp_path / "a.parquet", columns=list(records[1]))
    assert stored.to_pylist() == [dict.fromkeys(records[1]) | records[0], records[1]]
    with pytest.raises(UserError, match='cannot store the column "note"'):
        stepping.write_records(tmp_path / "a.parquet", [{"note": 1}, {"note": "x"}])


@pytest.mark.parametrize(
    ("error", "full"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), True),
        (RuntimeError(f"I/O error: {os.strerror(errno.EDQUOT)} (os error 122)"), True),
        (OSError(errno.EACCES, os.strerror(errno.EACCES)), False),
        (KeyError("x"), False),
    ],
)
def test_advice_about_a_full_disk_is_for_a_full_disk(tmp_path, error, full):
    with pytest.raises(UserError, match=type(error).__name__) as caught, writing(tmp_path / "file"):
        raise error
    assert ("Make room" in str(caught.value)) == full
