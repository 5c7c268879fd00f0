"""Stopping, killing and resuming, with the trainer and the samplers as real processes."""

import json
import os
import runpy
import shutil
import signal

import pytest
import torch
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flatgrpo import rollouts
from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.files import numbered
from flatgrpo.model.source import untie
from flatgrpo.runs.migrate import as_begun
from flatgrpo.runs.resume import Resume, register_sampler
from flatgrpo.runs.run_dir import Progress, RunDir, Version

import forks
import saved
import textbook
import tiny

ON_POLICY = ["--infer.max_staleness", 0, "--checkpoint.every", 4]


def untimed(out):
    return [{k: v for k, v in metrics.items() if not k.startswith("time_")} for metrics in tiny.read_metrics(out)]


def steps_in(folder):
    return list(numbered(folder))


def gated(tmp_path, model, after):
    """A config whose sampler stands still after so many steps, for as long as the file `gate` is there."""
    config = tiny.write_config(tmp_path, model, reward="waits")
    with (tmp_path / "rewards.py").open("a") as file:
        file.write(
            "import itertools, pathlib, time\ncalls = itertools.count()\n"
            "def waits(completions, **_):\n"
            f"    while next(calls) >= {after} and pathlib.Path(r'{tmp_path / 'gate'}').exists(): time.sleep(0.01)\n"
            "    return count_a(completions)\n"
        )
    (tmp_path / "gate").touch()
    return config


def trained(out, steps):
    tiny.until(lambda: (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").read_text().count("\n") >= steps)


def kill(processes):
    for process in processes:
        process.kill()
        process.join()


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        (1, "--train.schedule cosine --infer.cache_gb 7e-5"),
        (1, "--model.dtype bfloat16"),
        (2, "--train.shard"),
        (2, "--lora.rank 2"),
    ],
)
def test_a_killed_and_resumed_run_equals_an_unbroken_one_bit_for_bit(model_folder, tmp_path, ranks, more):
    out, whole = tmp_path / "out", tmp_path / "whole"
    flags = [gated(tmp_path, model_folder("qwen3"), after=6), *ON_POLICY, "--steps", 9, *more.split()]
    processes = [*forks.start_ranks(ranks, "train.py", *flags), forks.start("infer.py", *flags)]
    trained(out, 6)
    kill(processes)
    (tmp_path / "gate").unlink()
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "rew')

    assert "resuming after step 4" in tiny.run(*flags, ranks=ranks).stdout
    tiny.run(*flags, "--output_dir", whole, ranks=ranks)
    assert torch.equal(tiny.flat(out / "final"), tiny.flat(whole / "final"))
    assert untimed(out) == untimed(whole) and len(untimed(out)) == 9
    assert [e.step for e in EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")] == list(range(9))
    assert steps_in(out / "checkpoints") == [8, 9] and not (out / "abandoned").exists()


def test_a_run_goes_on_with_other_ranks_and_samplers_and_a_finished_one_says_so(model_folder, tmp_path):
    out, flags = tmp_path / "out", [tiny.write_config(tmp_path, model_folder()), *ON_POLICY]
    tiny.run(*flags, "--steps", 2, "--train.shard", ranks=3)
    tiny.run(*flags, "--steps", 4, workers=2)
    tiny.run(*flags, "--steps", 6, "--train.shard", ranks=2)
    tiny.run(*flags, "--steps", 6, "--output_dir", tmp_path / "whole")
    assert tiny.flat(out / "final").tolist() == approx(tiny.flat(tmp_path / "whole" / "final").tolist(), abs=1e-3)
    assert [m["reward"] for m in untimed(out)] == approx([m["reward"] for m in untimed(tmp_path / "whole")])

    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    for script in ("run.py", "train.py"):
        assert "is finished after 6 steps" in tiny.script(script, *flags, "--steps", 6).stdout
    assert all(path.stat().st_mtime_ns == time for path, time in before.items() if path.name != "locks")


@pytest.mark.parametrize("every", [4, 0])
def test_a_sampler_that_outlives_the_trainer_follows_it_back(model_folder, tmp_path, every):
    """The new trainer has another rate, so rollouts from the abandoned weights would show as a mismatch."""
    out = tmp_path / "out"
    flags = [gated(tmp_path, model_folder(), after=6), *ON_POLICY, "--steps", 8, "--checkpoint.every", every]
    sampler, trainer = forks.start("infer.py", *flags), forks.start("train.py", *flags)
    trained(out, 6)
    kill([trainer])
    trainer = forks.start("train.py", *flags, "--train.lr", 0.05)
    tiny.until(lambda: "trainer: " in trainer.output())
    assert steps_in(out / "abandoned" / "weights") == [5, 6]
    (tmp_path / "gate").unlink()  # now it finishes step 6 on the abandoned weights
    assert "train.lr changes from 0.01 to 0.05" in forks.finish([trainer, sampler]).stdout
    assert [(m["step"], m["lr"]) for m in untimed(out)] == [(n, 0.01 if n < every else 0.05) for n in range(8)]
    assert max(m["mismatch_kl"] for m in untimed(out)) < 1e-9


def test_a_sampler_that_outlives_its_settings_exits_and_writes_nothing(model_folder, tmp_path):
    flags = [gated(tmp_path, model_folder(), after=2), *ON_POLICY, "--steps", 8]
    sampler, trainer = forks.start("infer.py", *flags), forks.start("train.py", *flags)
    trained(tmp_path / "out", 2)
    kill([trainer])
    trainer = forks.start("train.py", *flags, "--infer.temperature", 0.5)
    tiny.until(lambda: "trainer: " in trainer.output())
    (tmp_path / "gate").unlink()
    assert "resumed with infer.temperature = 0.5" in forks.finish([trainer, sampler], check=False).stdout
    assert not list(tmp_path.glob("out/rollouts/*/part-*"))


def test_other_weights_in_the_base_models_folder_are_refused(model_folder, tmp_path):
    shutil.copytree(model_folder(), base := tmp_path / "base")
    flags = [tiny.write_config(tmp_path, base), "--data.fake"]
    tiny.script("train.py", *flags, "--steps", 1)
    textbook.nudged(model_folder()).save_pretrained(base)
    assert "Put the old weights back" in tiny.script("train.py", *flags, check=False).stdout


def test_the_two_sides_can_take_turns_by_hand(model_folder, tmp_path):
    flags = [tiny.write_config(tmp_path, model_folder()), *ON_POLICY]
    for steps in (1, 2):
        tiny.script("infer.py", *flags, "--steps", steps)
        tiny.script("train.py", *flags, "--steps", steps)
    assert len(untimed(tmp_path / "out")) == 2


def test_sigterm_to_one_waiting_rank_saves_a_checkpoint_and_a_second_trainer_is_refused(model_folder, tmp_path):
    config, out = tiny.write_config(tmp_path, model_folder()), tmp_path / "out"
    tiny.write_rollouts(out, [{"input_ids": [1, 2, 3], "advantages": 1.0}])
    processes = forks.start_ranks(2, "train.py", config, "--train.shard")
    trained(out, 1)
    for script in ("train.py", "run.py"):
        assert tiny.script(script, config, check=False).stdout.startswith(f"Another trainer is running in {out}.")
    os.kill(processes[1].pid, signal.SIGTERM)
    assert [forks.finish([process], check=False).returncode for process in processes] == [143, 143]
    assert steps_in(out / "checkpoints") == [1] and not (out / "final").exists()


def test_a_changed_model_or_data_setting_is_refused_and_nothing_is_lost(model_folder, tmp_path):
    config, out = tiny.write_config(tmp_path, model_folder()), tmp_path / "out"
    tiny.run(config)
    metrics = tiny.read_metrics(out)

    def refusal(script, *flags):
        result = tiny.script(script, config, "--steps", 5, *flags, check=False)
        assert result.returncode == 1 and tiny.read_metrics(out) == metrics and (out / "weights" / "latest").exists()
        return result.stdout

    assert f'model.name was "{model_folder()}" and is now' in refusal("train.py", "--model.name", model_folder("gpt2"))
    assert "seed was 0 and is now 1" in refusal("infer.py", "--seed", 1)
    assert "data.chat was false and is now true" in refusal("run.py", "--data.chat")
    shutil.rmtree(out / "checkpoints")
    assert "without its last checkpoint" in refusal("train.py")


def test_rolling_back_keeps_other_writers_files_and_those_of_live_weights(tmp_path):
    config = Config(model={"name": "m"}, output_dir=tmp_path)
    Resume(RunDir(config)).begin()
    (folder := tmp_path / "checkpoints" / "step_000004").mkdir(parents=True)
    version = {"number": 4, "id": "b-4", "history": {"a": 2, "b": 4}}
    (folder / "progress.json").write_text(json.dumps({"format_version": 1, "version": version}))
    ids = [None, "base", "a-2", "b-4", "a-3", "b-5", "c-1", "other"]
    for part, weights_id in enumerate(ids):
        path = RunDir(config).rollouts(5) / f"part-00{part}-of-008.parquet"
        rollouts.write(path, [], {"weights_id": weights_id} if weights_id else {})

    def left(root):
        return [rollouts.metadata(path, "weights_id") for path in sorted(root.glob("rollouts/*/part-*"))]

    for step in (4, 8):
        rollouts.write(RunDir(config).eval_parts(step) / "part-000-of-002.parquet", [], {"weights_id": f"b-{step}"})
    (tmp_path / "evals" / ".shares-b-4").mkdir(parents=True)  # of an older release
    assert Resume(RunDir(config)).begin().step == 4 and RunDir(config).latest() is None
    assert [path.parent.name for path in tmp_path.glob("eval_parts/*/*")] == ["step_000004"]
    assert not os.listdir(tmp_path / "evals")
    assert (left(tmp_path), left(tmp_path / "abandoned")) == (ids[:4], ids[4:])
    config.infer.temperature = 0.5
    Resume(RunDir(config)).begin()
    assert left(tmp_path) == [None] and not list(tmp_path.glob("eval_parts/*/*"))
    (folder / "progress.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match="format 2"):
        Resume(RunDir(config)).begin()


def test_a_step_waits_for_all_its_parts_from_live_weights(tmp_path):
    run = RunDir(Config(model={"name": "x"}, output_dir=tmp_path))
    paths = [run.rollouts(0) / f"part-00{part}-of-002.parquet" for part in range(2)]
    rollouts.write(paths[1], [])
    assert run.ready_rollouts(Version()) is None
    rollouts.write(paths[0], [], {"weights_id": "abandoned-1"})
    assert run.ready_rollouts(Version()) is None
    rollouts.write(paths[0], [], {"weights_id": "base"})
    assert run.ready_rollouts(Version()) == paths

    rollouts.write(run.rollouts(0) / "part-000-of-001.parquet", [])
    with pytest.raises(UserError, match="do not belong together"):
        run.ready_rollouts(Version())


def test_pruning_keeps_the_last_and_every_kth_over_restarts(model_folder, tmp_path):
    config, out = tiny.write_config(tmp_path, model_folder()), tmp_path / "out"
    flags = [f"--{name}.keep_{key}" for name in ("weights", "checkpoint", "rollouts") for key in ("last=1", "every=4")]
    for steps in (3, 6, 10):
        tiny.run(config, *flags, "--checkpoint.every", 1, "--steps", steps)
    assert steps_in(out / "weights") == steps_in(out / "checkpoints") == [4, 8, 10]
    assert steps_in(out / "rollouts") == [0, 4, 8, 9]
    assert not list(out.rglob(".*.tmp")) + list(out.rglob(".*.old"))


@pytest.mark.parametrize(("kilobytes", "failing"), [(40, "weights"), (120, "checkpoints")])
def test_a_write_that_fails_part_way_is_named_and_the_run_resumes(model_folder, tmp_path, kilobytes, failing):
    """A limit on the size of files makes writes fail part-way, as a full disk does."""
    out = tmp_path / "out"
    flags = [tiny.write_config(tmp_path, model_folder()), "--data.fake", "--checkpoint.keep_last", 1]
    tiny.script("train.py", *flags, "--steps", 2)
    (tmp_path / "cramped.py").write_text(
        "import resource, runpy\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({kilobytes * 1024},) * 2)\n"
        "runpy.run_path('train.py', run_name='__main__')\n"
    )
    result = tiny.script(tmp_path / "cramped.py", *flags, "--steps", 4, check=False)
    assert result.returncode == 1 and result.stdout.splitlines()[-1].startswith(f"Cannot write {out / failing}")
    assert "Make room" not in result.stdout  # the disk is not full
    assert os.listdir(out / "checkpoints") == ["step_000002"] and Version.read(out / "final").number == 2
    tiny.script("train.py", *flags, "--steps", 4)
    assert [m["step"] for m in untimed(out)] == [0, 1, 2, 3] and os.listdir(out / "checkpoints") == ["step_000004"]


def test_a_damaged_checkpoint_is_named_and_the_one_before_takes_over(model_folder, tmp_path):
    out, flags = tmp_path / "out", [tiny.write_config(tmp_path, model_folder()), "--data.fake", "--checkpoint.every", 2]
    tiny.script("train.py", *flags, "--steps", 4)
    expected = tiny.flat(out / "final")
    shutil.rmtree(out / "final")
    os.truncate(next((out / "checkpoints" / "step_000004").glob("*.distcp")), 1000)
    result = tiny.script("train.py", *flags, "--steps", 4, check=False)
    assert result.stdout.startswith(f"Cannot load {out / 'checkpoints' / 'step_000004'}")
    shutil.rmtree(out / "checkpoints" / "step_000004")
    tiny.script("train.py", *flags, "--steps", 4)
    assert torch.equal(tiny.flat(out / "final"), expected)


def test_the_stored_format_1_run_opens_and_resumes(tmp_path):
    """Trained for 2 of 4 steps on 2 sharded ranks. `expected` is where it ended when resumed. Never remake it."""
    shutil.copytree(tiny.ROOT / "tests" / "format1", tmp_path, dirs_exist_ok=True, symlinks=True)
    out = tmp_path / "out"
    stored = tiny.read_metrics(out)
    assert textbook.load(out / "weights" / "latest").config.model_type == "llama"
    forks.finish([forks.start(script, "run.toml", cwd=tmp_path) for script in ("train.py", "infer.py")])
    assert tiny.read_metrics(out)[:2] == stored and len(tiny.read_metrics(out)) == 4
    assert tiny.flat(out / "final").tolist() == approx(tiny.flat(tmp_path / "expected").tolist(), abs=1e-4)


def test_a_run_from_before_images_goes_on_without_them_and_a_newer_one_keeps_its_column(tmp_path):
    def go_on(out, column):
        config = Config(model={"name": "m"}, data={"image_column": column}, output_dir=tmp_path / out)
        Resume(RunDir(config)).begin()
        (config.output_dir / "metrics.jsonl").touch()
        rollouts.write(RunDir(config).rollouts(0) / "part-000-of-001.parquet", [])
        register_sampler(RunDir(config), {"data_digest": "rows"})
        return as_begun(config).data.image_column

    (tmp_path / "old").mkdir()
    for name in ("config.json", "sampler.json", "metrics.jsonl"):
        (tmp_path / "old" / name).write_text(json.dumps({"model": {"name": "m"}, "data": {}, "data_digest": "rows"}))
    with pytest.raises(UserError, match='image_column was "" and is now "image"'):
        go_on("old", "image")
    assert [go_on("old", column) for column in ("auto", "auto", "")] == [""] * 3
    assert go_on("new", "auto") == "auto"
    with pytest.raises(UserError, match='image_column was "auto" and is now ""'):
        go_on("new", "")


def test_a_checkpoint_from_when_the_output_layer_was_tied_fills_both_matrices(model_folder, tmp_path):
    config = Config(model={"name": model_folder("qwen3")}, output_dir=tmp_path)
    old, new = (textbook.load(config.model.name) for _ in "ab")
    untie(new)
    before, after = (torch.optim.AdamW(model.parameters()) for model in (old, new))
    tiny.zero_gradients(old)
    old.lm_head.weight.grad += 1
    before.step()
    (tmp_path / "metrics.jsonl").touch()
    saved.checkpoint(old, before, progress := Progress(Version().next()), config)
    saved.restore(new, after, progress, config)
    for weight in (new.lm_head.weight, new.get_input_embeddings().weight):
        assert torch.equal(weight, old.lm_head.weight) and after.state[weight]["exp_avg"].mean() == approx(0.1)


def test_random_kills_leave_no_orphan_torn_file_or_wrong_step(tmp_path):
    faults = runpy.run_path(tiny.ROOT / "benchmarks" / "faults.py")
    hits, steps = faults["survive"](tmp_path, kills=2, seed=0)
    assert sum(hits[moment] for moment in set(faults["MOMENTS"])) == 2
    assert steps > 3  # it had trained before a kill
