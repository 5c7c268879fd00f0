"""run.py and infer.py as real processes."""

import contextlib
import json
import os
import signal
import time
from unittest.mock import ANY

import psutil
import pyarrow.parquet as pq
import pytest
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import run
from flatgrpo.config import Config, load_config
from flatgrpo.errors import UserError
from flatgrpo.model import loading as models
from flatgrpo.reaper import alive
from flatgrpo.runs.run_dir import RunDir, Version

import forks
import saved
import textbook
import tiny

IN_A_PASS = "If nobody sent it, the machine may have run out of memory in a pass. Lower train.segment_len (now 2048)."


def runs(process):
    """One that the kernel is taking down has no command line any more."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return alive(process) and bool(process.cmdline())


def rows(out, step):
    parts = sorted((out / "rollouts" / f"step_{step:06d}").glob("part-*"))
    return sorted((row for part in parts for row in pq.read_table(part).to_pylist()), key=lambda row: row["group_id"])


def test_a_run_learns_and_records_what_it_did(model_folder, tmp_path):
    config, out = tiny.write_config(tmp_path, model_folder()), tmp_path / "out"
    flags = ["--steps", "25", "--infer.group_size", "8", "--infer.temperature", "0.7", "--weights.keep_last", "25"]
    flags += ["--eval.path", tmp_path / "prompts.jsonl", "--eval.every", "10", "--loss.scale", "reward"]
    assert "step 25/25" in tiny.run(config, *flags).stdout

    metrics = tiny.read_metrics(out)
    assert [m["step"] for m in metrics] == list(range(25))
    assert metrics[-1]["reward"] > metrics[0]["reward"] + 0.4
    assert all(m["policy_lag"] in (0, 1) and m["time_publish"] > 0 for m in metrics)
    assert sum(m["time_load"] > 0 for m in metrics) >= 12  # one version serves two steps at most
    assert all(m["mismatch_kl"] < 1e-9 for m in metrics if m["policy_lag"] == 0)
    manual = "".join(page.read_text() for page in (tiny.ROOT / "docs").glob("*.md"))
    assert [name for name in metrics[0] if f"`{name}`" not in manual] == ["reward_count_a"]
    for step in range(25):
        version = rows(out, step)[0]["policy_version"]
        oldest = out / "weights" / f"step_{version:06d}"
        newest = json.loads(
            pq.read_metadata(next((out / f"rollouts/step_{step:06d}").iterdir())).metadata[b"weights_id"]
        )
        if newest != (json.loads((oldest / "version.json").read_text())["id"] if version else "base"):
            assert version == step - 1  # the step's own weights came while its rows were in flight
            assert newest == json.loads((out / f"weights/step_{step:06d}/version.json").read_text())["id"]
        elif step % 10 < 2:
            model = textbook.load(oldest if version else model_folder())
            for row in rows(out, step):
                expected = textbook.logprobs(model, row["input_ids"], 0.7)[row["prompt_len"] :]
                assert row["logprobs"][row["prompt_len"] :] == approx(expected.tolist(), abs=1e-4)
                assert row["reward"] == row["reward_count_a"] == row["completion"].count("a") / 6

    evals = [json.loads(path.read_text()) for path in sorted((out / "evals").iterdir())]
    assert [e["step"] for e in evals] == [0, 10, 20, 25] and evals[-1]["reward"] > evals[0]["reward"] + 0.4
    alone = tiny.script("eval.py", config, *flags, "--model.name", out / "final").stdout
    assert json.loads(alone) == evals[-1] | {"model": str(out / "final"), "model_revision": ANY, "records": ANY}
    texts = EventAccumulator(str(out / "tensorboard")).Reload().Tensors("samples/text_summary")
    assert [text.step for text in texts] == [0, 10, 20]
    assert all(line.startswith(b"    ") for line in texts[0].tensor_proto.string_val[0].splitlines())


def test_on_policy_runs_do_not_depend_on_ranks_or_workers(model_folder, tmp_path):
    config = tiny.write_config(tmp_path, model_folder("gpt2"))
    common = [
        config,
        "--infer.max_staleness",
        "0",
        "--train.optimizer",
        "sgd",
        "--eval.path",
        tmp_path / "prompts.jsonl",
    ]
    tiny.run(*common, "--output_dir", tmp_path / "one")
    tiny.run(*common, "--output_dir", tmp_path / "two", ranks=2, workers=4)  # one more than there are prompts
    one, two = (json.loads((tmp_path / name / "evals" / "step_000003.json").read_text()) for name in ("one", "two"))
    assert (one["reward"], one["prompts"]) == approx((two["reward"], 4)) and len(
        os.listdir(tmp_path / "two" / "evals")
    ) == 2
    for step in range(3):
        one, two = ([row["input_ids"] for row in rows(tmp_path / name, step)] for name in ("one", "two"))
        assert one == two and len(one) == 12
    one, two = (tiny.read_metrics(tmp_path / name) for name in ("one", "two"))
    assert [m["grad_norm"] for m in one] == approx([m["grad_norm"] for m in two], rel=1e-4)
    assert sorted(os.listdir(tmp_path / "two" / "weights")) == ["latest", "step_000002", "step_000003"]


def test_a_sampler_runs_ahead_by_max_staleness_and_no_further(model_folder, tmp_path):
    config, out = tiny.write_config(tmp_path, model_folder(), prompts=["one prompt"]), tmp_path / "out"
    with forks.running("infer.py", config, "--steps", "4", "--infer.max_staleness", "2"):
        tiny.until(lambda: rows(out, 2))
        time.sleep(1)
        assert not rows(out, 3)
        saved.publish(textbook.nudged(model_folder()), Version().next(), load_config([config]))
        tiny.until(lambda: rows(out, 3))
    assert [rows(out, step)[0]["policy_version"] for step in range(4)] == [0, 0, 0, 1]
    groups = [str([row["input_ids"] for row in rows(out, step)[g : g + 4]]) for step in range(3) for g in (0, 4, 8)]
    assert len(set(groups)) == 9  # one prompt and one model, but each step and group has its own seed


@pytest.mark.parametrize(
    ("victim", "ranks", "number", "status", "last_line"),
    [
        ("run.py", 1, signal.SIGTERM, 143, "Stopped by SIGTERM."),
        ("train.py", 2, signal.SIGTERM, 143, "Stopped by SIGTERM."),
        ("run.py", 1, signal.SIGKILL, -9, None),
        ("run.py", 1, signal.SIGHUP, 129, "Stopped by SIGHUP."),
        ("train.py", 2, signal.SIGKILL, 1, f"The trainer's rank 1 was killed by SIGKILL. {IN_A_PASS}"),
        ("train.py", 1, signal.SIGKILL, 1, f"The trainer was killed by SIGKILL. {IN_A_PASS}"),
        ("processes.py", 2, signal.SIGKILL, 1, "The trainer was killed by SIGKILL."),
    ],
)
def test_when_one_process_ends_all_do(model_folder, tmp_path, victim, ranks, number, status, last_line):
    config = tiny.write_config(tmp_path, model_folder())
    cluster = dict(WORLD_SIZE=4, RANK=2, OMPI_COMM_WORLD_SIZE=4) if ranks == 1 else {}  # which run.py must not join
    with forks.running("run.py", config, "--steps", "100000", "--train.ranks", ranks, **cluster) as launcher:
        tiny.until((tmp_path / "out" / "trained" / "step_000001").exists)
        family = [parent := psutil.Process(launcher.pid), *parent.children(recursive=True)]
        scripts = {process: tiny.script_of(process) for process in family}
        assert list(scripts.values()).count("processes.py") == (ranks > 1)  # only several ranks have a torchrun
        assert list(scripts.values()).count("train.py") == ranks
        named = [process for process in family if scripts[process] == victim]
        max(named or [parent], key=lambda process: process.environ().get("RANK", "")).send_signal(number)
        launcher.join(25)  # less than torchrun would wait for a rank that defers SIGTERM
        assert launcher.exitcode == status
        # The launcher ends them before it exits. If it cannot, they look for it twice a second.
        tiny.until(lambda: not any(map(runs, family)), seconds=3 if status == -signal.SIGKILL else 0)
    if number != signal.SIGKILL:
        assert RunDir(load_config([config])).checkpointed_step() == len(tiny.read_metrics(tmp_path / "out"))
    if last_line:
        assert launcher.output().splitlines()[-1].startswith(last_line)


def test_a_sampler_that_exits_quietly_stops_the_run(model_folder, tmp_path):
    result = tiny.script("run.py", tiny.write_config(tmp_path, model_folder(), reward="quits"), check=False)
    assert result.returncode == 1 and result.stdout.endswith("The sampler 0 exited with status 0 before it was done.\n")


def test_the_check_shows_a_group_and_writes_nothing(model_folder, tmp_path):
    config = tiny.write_config(tmp_path, model_folder(), reward="by_step")
    assert "Completion 4: reward 3 " in tiny.script("run.py", config, "--check").stdout
    assert not (tmp_path / "out").exists()


def test_a_trainers_error_is_the_last_thing_printed(model_folder, tmp_path):
    model = textbook.load(model_folder())
    model.model.save_pretrained(tmp_path / "headless")
    models.load_tokenizer(model_folder()).save_pretrained(tmp_path / "headless")
    result = tiny.script("run.py", tiny.write_config(tmp_path, tmp_path / "headless"), "--data.fake", check=False)
    assert result.returncode == 1 and "lacks weights" in result.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--infer.groupsize 2", "Did you mean infer.group_size?"),
        ("--data.path nowhere.jsonl", "There is no file"),
        ("--data.prompt_column question", 'no column "question". Its columns: prompt, answer.'),
        (
            "--infer.max_new_tokens 504",
            "row 2 is too long: 10 tokens and 504 new ones exceed the model's context of 512",
        ),
    ],
)
def test_a_mistake_is_one_line_before_anything_starts(model_folder, tmp_path, flags, message):
    result = tiny.script("run.py", tiny.write_config(tmp_path, model_folder()), *flags.split(), check=False)
    assert result.returncode == 1 and message in result.stdout and len(result.stdout.splitlines()) == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.cuda
def test_a_run_on_a_gpu_stops_resumes_and_samples_what_it_trains(model_folder, tmp_path):
    out, on_gpu = tmp_path / "out", {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
    flags = ["run.py", tiny.write_config(tmp_path, model_folder()), "--infer.max_staleness=0", "--model.dtype=auto"]
    with forks.running(*flags, "--steps=100000", **on_gpu) as launcher:
        tiny.until(lambda: (out / "trained" / "step_000001").exists() or launcher.exitcode is not None)
        launcher.terminate()
        launcher.join(60)
    stopped = len(tiny.read_metrics(out))
    sides = [forks.start(script, *flags[1:], "--steps", stopped + 2, **on_gpu) for script in ("train.py", "infer.py")]
    printed = forks.finish(sides).stdout
    metrics = tiny.read_metrics(out)
    assert f"x cuda, resuming after step {stopped}" in printed and len(metrics) == stopped + 2
    assert all(m["grad_norm"] > 0 and m["mismatch_kl"] < 2e-3 for m in metrics[:2] + metrics[-2:])


@pytest.mark.cuda
def test_a_pass_that_exceeds_the_gpu_names_the_setting(model_folder, tmp_path):
    start = "import runpy, torch\n"
    start += "torch.cuda.set_per_process_memory_fraction(2e8 / torch.cuda.get_device_properties(0).total_memory)\n"
    start += "runpy.run_path('train.py', run_name='__main__')"
    flags = "--data.fake --infer.max_new_tokens 400 --infer.group_size 512 --loss.kl_coef 0 --train.segment_len 1000000"
    config, on_gpu = tiny.write_config(tmp_path, model_folder()), os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    printed = tiny.python("-c", start, config, *flags.split(), check=False, CUDA_VISIBLE_DEVICES=on_gpu).stdout
    assert "ran out of GPU memory in a pass. Lower train.segment_len (now 1000000)." in printed
    assert "Traceback" not in printed


def test_cores_and_gpus_are_divided():
    def parts(key, cores, gpus, ranks, **infer):
        trainer, samplers = run.divide_hardware(
            Config(model={"name": "x"}, train={"ranks": ranks}, infer=infer), cores, gpus
        )
        return [environment[key] for environment in (trainer, *samplers)]

    assert parts("OMP_NUM_THREADS", 8, [], 2) == ["2", "4"]
    assert parts("OMP_NUM_THREADS", 8, [], 2, max_staleness=0) == ["4", "8"]
    assert parts("OMP_NUM_THREADS", 1, [], 2, workers=2) == ["1", "1", "1"]
    assert parts("CUDA_VISIBLE_DEVICES", 8, ["4", "5", "6", "7"], 2, workers=2) == ["4,5", "6", "7"]
    assert parts("CUDA_VISIBLE_DEVICES", 8, ["0"], 1) == ["0", "0"]
    with pytest.raises(UserError, match="Lower it to 1"):
        parts("CUDA_VISIBLE_DEVICES", 8, ["0"], 2)


@pytest.mark.parametrize("script", ["run.py", "infer.py"])
def test_windows_gets_one_line_that_names_wsl(script):
    code = "import argparse, runpy, statistics, sys; sys.platform = 'win32'; runpy.run_path(sys.argv[1])"
    result = tiny.python("-c", code, script, check=False)
    assert result.returncode == 1 and len(result.stdout.splitlines()) == 1 and "WSL" in result.stdout
