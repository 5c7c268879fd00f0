"""Runs whose processes each see the run folder through an NFS client's cache: see tests/mounted.py."""

import json
import shutil

import torch

from flatgrpo.config import Config
from flatgrpo.files import numbered
from flatgrpo.prompts.curriculum import read_outcomes
from flatgrpo.runs.run_dir import RunDir

import forks
import tiny

MOUNTED = "tests/mounted.py"


def mounted(out, script, *arguments, late=0.15):
    return [MOUNTED, out, late, script, *arguments]


def evaluations(out):
    return {step: json.loads(path.read_text())["reward"] for step, path in numbered(out / "evals").items()}


def outcomes(out):
    return [read_outcomes(RunDir(Config(model={"name": "m"}, output_dir=out)), step) for step in range(4)]


def test_a_run_over_four_machines_resumes_and_ends_as_on_one(model_folder, tmp_path):
    config, out, local = tiny.write_config(tmp_path, model_folder()), tmp_path / "out", tmp_path / "local"
    flags = [config, "--infer.max_staleness=0", "--infer.workers=2", "--data.curriculum=learnable", "--steps=4"]
    flags += ["--eval.path", tmp_path / "prompts.jsonl", "--eval.every=2", "--eval.keep_best", "--checkpoint.every=2"]
    flags += ["--train.optimizer=sgd", "--train.shard", "--rollouts.keep_last=1"]
    tiny.run(*flags, "--output_dir", local, ranks=2, workers=2)
    out.mkdir()
    for steps in (2, 4):
        ranks = forks.start_ranks(2, *mounted(out, "train.py", *flags, f"--steps={steps}"))
        samplers = [forks.start(*mounted(out, "infer.py", *flags, f"--steps={steps}", f"--worker={n}")) for n in (0, 1)]
        said = forks.finish([*ranks, *samplers], seconds=50).stdout  # less than one stale listing lasts
    assert "resuming after step 2" in said and "warning" not in said.replace("warning: for", "")
    assert torch.equal(tiny.flat(out / "final"), tiny.flat(local / "final"))
    assert "after 4 steps |" in (out / "final" / "README.md").read_text()
    assert evaluations(out) == evaluations(local) and list(evaluations(out)) == [0, 2, 4]
    assert outcomes(out) == outcomes(local)


def test_a_rank_waits_until_the_name_leads_to_the_file_that_rank_zero_sees(model_folder, tmp_path):
    """Rank 1 has seen a file that is then abandoned, and its cache still leads there."""
    config, out = tiny.write_config(tmp_path, model_folder()), tmp_path / "out"
    rows = [{"input_ids": [1, 5, 6 + i], "prompt_len": 2, "group_id": i // 2, "reward": i % 2} for i in range(4)]
    (part,) = tiny.write_rollouts(out, [row | {"reward": 1 - row["reward"]} for row in rows])
    (new,) = tiny.write_rollouts(tmp_path / "new", rows)
    shutil.copytree(tmp_path / "new", local := tmp_path / "local")
    (out / "locks").mkdir()  # the folder is a run's already
    (script := tmp_path / "saw_it.py").write_text(
        f"""
import os, runpy, subprocess, time
if os.environ["RANK"] == "1":
    while not os.path.exists("{part}"):
        time.sleep(0.01)
    subprocess.run("mkdir -p abandoned/{part.parent.relative_to(out)} && mv {part} abandoned/{part.relative_to(out)}"
                   " && mv {new} {part}", shell=True, cwd="{out}", check=True)
runpy.run_path("train.py", run_name="__main__")
"""
    )
    tiny.script(*mounted(out, script, config, "--steps=1"), ranks=2)
    tiny.script("train.py", config, "--steps=1", "--output_dir", local, ranks=2)
    assert torch.equal(tiny.flat(out / "final"), tiny.flat(local / "final"))


def test_a_resume_goes_on_from_a_checkpoint_that_an_old_listing_lacks(model_folder, tmp_path):
    flags, out = [tiny.write_config(tmp_path, model_folder()), "--data.fake", "--checkpoint.every=1"], tmp_path / "out"
    tiny.script("train.py", *flags, "--steps=2")
    (out / "checkpoints" / "step_000002").rename(tmp_path / "newest")
    shutil.rmtree(out / "final")
    (script := tmp_path / "looked_before.py").write_text(
        f"""
import os, runpy, subprocess
assert not os.path.exists("{out}/checkpoints/step_000002")
subprocess.run(["mv", "{tmp_path}/newest", "{out}/checkpoints/step_000002"], check=True)
assert not os.path.exists("{out}/checkpoints/step_000002")
runpy.run_path("train.py", run_name="__main__")
"""
    )
    assert "resuming after step 2" in tiny.script(*mounted(out, script, *flags, "--steps=3")).stdout
