import itertools
import json
import os
import shutil
import sys

import pytest
import torch
from pytest import approx
from transformers import AutoTokenizer

from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.files import numbered, step_name, write_json
from flatgrpo.runs import history
from flatgrpo.runs.loggers import BestWeights
from flatgrpo.runs.retention import discard, prune
from flatgrpo.runs.run_dir import RunDir, Version

import tiny


@pytest.fixture
def config(model_folder, tmp_path):
    return Config(model={"name": model_folder()}, output_dir=tmp_path / "out", eval={"path": "x", "keep_best": True})


def version(step):
    return Version(step, f"a-{step}", {"a": step}) if step else Version()


def publish(config, step):
    """A weights folder whose one tensor file says the step. Only the last two stay."""
    write_json(RunDir(config).weights(step) / "version.json", vars(version(step)))
    write_json(RunDir(config).weights(step) / "model.safetensors", step)
    prune(config.output_dir / "weights", step - 1)


def record(config, step, accuracy, reward=0.0, eval_hash="one", keep_best=True):
    """As the trainer does when it joins an evaluation. Without an eval_hash it is a result of an older release."""
    run = RunDir(config)
    result = {"step": step, "weights_id": version(step).id, "accuracy": accuracy, "reward": reward, "prompts": 4}
    if eval_hash:
        result["eval_hash"] = eval_hash
    if step and not run.weights(step).exists():
        publish(config, step)
    if keep_best:
        BestWeights(run).update(version(step), result)
    write_json(run.eval_result(step), result)
    return held(config) if keep_best else None


def held(config):
    """The step in best/, by its weights and by what it says."""
    folder = config.output_dir / "best"
    step = json.loads((folder / "best.json").read_text())["step"]
    assert Version.read(folder) == version(step)
    if step:
        assert json.loads((folder / "model.safetensors").read_text()) == step
    else:
        assert torch.equal(tiny.flat(folder), tiny.flat(config.model.name))
    return step


def go_back(config, step):
    for name in ("evals", "checkpoints"):
        discard([path for n, path in numbered(config.output_dir / name).items() if n > step], config.output_dir)
    BestWeights(RunDir(config)).update(version(step))
    return held(config)


def stored(config):
    return sorted(int(name[5:11]) for name in os.listdir(config.output_dir / "best_steps"))


def test_the_headline_decides_and_a_tie_keeps_the_earlier(config):
    results = [(0.3, 0.5), (0.1 + 0.2, 0.9), (0.4, 0.1), (None, None), (0.2, 0.9), (0.9, 0.1)]
    assert [record(config, step, *result) for step, result in enumerate(results)] == [0, 0, 2, 2, 2, 5]


def test_results_that_name_no_headline_go_by_reward_once_one_has_no_accuracy(config):
    results = [(1.0, 0.1), (None, 0.3), (1.0, 0.2), (1.0, 0.4)]
    assert [record(config, step, *result) for step, result in enumerate(results)] == [0, 1, 1, 3]


def test_a_resume_finds_the_best_up_to_each_checkpoint_and_no_more_is_kept(config):
    for step, accuracy in enumerate([0.1, 0.2, 0.3, 0.0, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]):
        record(config, step, accuracy)
        if step in (3, 5):
            (config.output_dir / "checkpoints" / step_name(step)).mkdir(parents=True)
    assert stored(config) == [2, 4, 5, 8, 9]
    assert go_back(config, 5) == 5
    RunDir(config).eval_result(5).unlink()
    assert record(config, 5, 0.35) == 4  # evaluated again, and with less luck
    assert [go_back(config, 3), go_back(config, 0)] == [2, 0]


def test_results_of_another_hash_are_not_compared_and_their_best_stays(config):
    results = [(0.1, "one"), (0.9, "one"), (0.2, "two"), (0.3, "two"), (0.5, "one")]
    assert [record(config, step, x, eval_hash=name) for step, (x, name) in enumerate(results)] == [0, 1, 2, 3, 1]
    assert go_back(config, 4) == 1


def test_a_best_stays_and_counts_again_after_its_step_was_evaluated_with_another_hash(config):
    assert [record(config, 0, 0.1), record(config, 1, 0.9)] == [0, 1]
    RunDir(config).eval_result(1).unlink()  # as a resume with other rewards does
    assert [record(config, step, step / 10, eval_hash="two") for step in (1, 2, 3, 4)] == [1, 2, 3, 4]
    assert record(config, 5, 0.5) == 1


@pytest.mark.parametrize("has_hashes", [True, False])
@pytest.mark.parametrize(("changed", "expected"), [("train.lr", [3, 3]), ("rewards", [4, 5])])
def test_switched_on_at_a_resume_it_takes_what_is_left_and_can_be_compared(
    config, capsys, changed, expected, has_hashes
):
    for step, accuracy in enumerate([0.3, 0.9, 0.1, 0.6, 0.4]):
        eval_hash = "other" if changed == "rewards" and step <= 3 else "one"
        record(config, step, accuracy, eval_hash=eval_hash if has_hashes else None, keep_best=False)
    history.note(config.output_dir, 3, settings={changed: [1, 2]})
    history.note(config.output_dir, 4, settings={"eval.keep_best": [False, True]})
    assert [go_back(config, 4), record(config, 5, 0.5)] == expected
    assert capsys.readouterr().out.count("step 1 had the best held-out result") == (changed == "train.lr")


def test_the_best_of_an_older_release_is_compared_by_the_hash_in_its_folder(config):
    for step, accuracy in enumerate([0.1, 0.6, 0.2, 0.3]):
        record(config, step, accuracy, eval_hash=None, keep_best=False)
        if step == 1:
            folder = shutil.copytree(RunDir(config).weights(1), config.output_dir / "best_steps" / "step_000001-001")
            write_json(folder / "best.json", {"step": 1, "measure": "one", "result": RunDir(config).result(version(1))})
    assert [go_back(config, 3), record(config, 4, 0.5), record(config, 5, 0.1, eval_hash="two")] == [1, 1, 5]
    assert [record(config, 6, 0.55), record(config, 7, 0.7)] == [1, 7]


def test_a_copy_without_links_goes_on_and_a_users_own_folder_is_refused(config, tmp_path):
    record(config, 1, 0.5)
    shutil.copytree(config.output_dir, copy := tmp_path / "copy", ignore=shutil.ignore_patterns("best_steps"))
    config.output_dir = copy
    assert [go_back(config, 1), record(config, 2, 0.4), record(config, 3, 0.6)] == [1, 1, 3]
    (copy / "best").unlink()
    (copy / "best").mkdir()
    with pytest.raises(UserError, match=r"best was not written by eval\.keep_best"):
        go_back(config, 3)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_before_any_change_of_a_file_leaves_a_whole_best(config, tmp_path):
    for step in (1, 2, 3):
        record(config, step, step / 10)
        (config.output_dir / "checkpoints" / step_name(1)).mkdir(parents=True, exist_ok=True)
    publish(config, 4)
    start, seen = config.output_dir, []
    for allowed in itertools.count():
        config.output_dir = shutil.copytree(start, tmp_path / str(allowed), symlinks=True)
        if not (child := os.fork()):
            changes = ("os.rename", "os.link", "os.symlink", "os.mkdir", "os.rmdir", "os.remove")
            left = iter(range(allowed))
            sys.addaudithook(lambda event, _: event in changes and next(left, None) is None and os._exit(9))  # noqa: B023
            try:
                record(config, 4, 0.4)
                BestWeights(RunDir(config)).update(version(1))
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        seen.append((held(config), (config.output_dir / "evals" / "step_000004.json").exists()))
        if not seen[-1][1]:
            assert record(config, 4, 0.4) == 4
        assert go_back(config, 1) == 1 and stored(config) == [1]
        if status != 9:
            break
    assert [state for state, _ in itertools.groupby(seen)] == [(3, False), (4, False), (4, True), (1, True)]
    assert status == 0


def test_a_lora_runs_best_is_merged_and_scores_what_it_says(model_folder, tmp_path):
    file, out = tiny.write_config(tmp_path, model_folder()), tmp_path / "out"
    flags = ["--eval.sets", json.dumps([{"name": "facts", "path": str(tmp_path / "prompts.jsonl")}]), "--eval.every", 2]
    flags += ["--eval.samples", 8, "--eval.temperature", 1, "--weights.keep_last", 1, "--infer.max_staleness", 0]
    tiny.run(file, *flags, "--eval.keep_best", "true", "--lora.rank", 4, "--steps", 7, workers=2)
    evals = [json.loads(path.read_text()) for path in sorted((out / "evals").iterdir())]
    top = max(evals, key=lambda result: result["reward"])
    assert top["step"] and json.loads((out / "best" / "best.json").read_text())["result"] == top
    assert {*os.listdir(out / "best")} == {*os.listdir(out / "final"), "best.json"}
    assert AutoTokenizer.from_pretrained(out / "best").chat_template == tiny.TEMPLATE
    printed = tiny.script("eval.py", file, *flags, "--model.name", out / "best").stdout
    assert json.loads(printed)["reward"] == approx(top["reward"])
