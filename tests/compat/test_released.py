"""Programs written against 34b1397. released.json lists its names and their arguments: never remake or shorten it."""

import importlib
import json
import subprocess
from unittest import mock

import peft
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file

from compat import kvcache
from runfolder import storage as new_storage

import textbook
import tiny

WALK = tiny.ROOT / "tests" / "compat" / "walk.py"


def old(names):
    return map(importlib.import_module, names.split())


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy that `make` has set up, but for the libraries, which it borrows."""
    copy = tiny.copy_checkout(tmp_path_factory.mktemp("released") / "a copy")
    tiny.bare_python(copy / ".venv")
    subprocess.run(["make", ".venv/startup.pth"], cwd=copy, check=True, capture_output=True)
    return copy


def python(checkout, *arguments, cwd):
    return tiny.python(*arguments, cwd=cwd, executable=checkout / ".venv" / "bin" / "python").stdout


def test_every_released_name_imports_and_takes_its_arguments(checkout, tmp_path):
    assert python(checkout, WALK, cwd=tmp_path) == "390 names\n"


def test_an_old_name_gives_way_only_where_the_old_file_did(checkout, tmp_path):
    for name in ("versions/notes.txt", "compaction.py", "later/utils.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("MINE = True")
    code = "import sys; sys.path.append('later')\nimport versions, compaction\nfrom utils import *\n"
    code += "print(versions.FILE, compaction.MINE, step_name(3), wanted(lambda a: 0, {'a': 1, 'b': 2}))"
    assert python(checkout, "-c", code, cwd=tmp_path) == "version.json True step_000003 {'a': 1}\n"


def test_a_reward_file_with_old_imports_and_a_patch_runs(model_folder, tmp_path):
    config = tiny.write_config(tmp_path, model_folder())
    (tmp_path / "rewards.py").write_text(
        "import compat, sampling\nfrom rewards import length\n"
        "sampling.end_tokens = lambda *_: set(range(99))\n"
        "def count_a(completion_ids):\n    return length(completion_ids)\n"
    )
    assert tiny.script("run.py", config, "--check").stdout.count("reward -1 (count_a -1); 1 tokens") == 4


def test_a_patch_of_an_old_name_reaches_the_new_place_and_is_undone():
    (before,), usual = old("kvcache"), kvcache.ROWS_TO_COPY
    with mock.patch.object(before, "FEW_ROWS", usual + 1):
        assert usual + 1 == kvcache.ROWS_TO_COPY
    assert kvcache.ROWS_TO_COPY == before.FEW_ROWS == usual


def test_the_old_training_loop_makes_the_textbooks_update(model_folder, tmp_path):
    config, data, models, objective, optimize, resume = old("config data models objective optimize resume")
    rollouts, segments, versions, weights = old("rollouts segments versions weights")
    folder, train = model_folder(), {"optimizer": "sgd", "lr": 1, "max_grad_norm": 0, "segment_len": 6}
    objective.check(settings := config.Config(model={"name": folder}, output_dir=tmp_path, train=train))
    policy, reference = (
        segments.Policy(models.load_model(folder, torch.float32, tiny.CPU), torch.float32) for _ in "ab"
    )
    records = textbook.make_records(base := textbook.load(folder), [(7, [1, 5, 12]), (2, [4, 2])])
    limits = rollouts.Limits(0, 0, tiny.VOCAB, None, 1.0)

    optimizer = optimize.make_optimizer(policy, settings.train)
    batch, seen = data.read_batch(tiny.write_rollouts(tmp_path, records), limits, settings, 0, 1, tiny.CPU)
    objective.prepare(policy, reference, None, batch, settings)
    found = objective.accumulate_gradient(policy, batch, settings)
    optimize.update(policy, optimizer, settings.train, resume.Progress(version := versions.Version()))
    weights.publish(policy.model, version.next(), torch.float32, {}, settings, 0)
    weights.write_final(policy.model, version.next(), {}, settings, 0)

    after = textbook.load(tmp_path / "final")
    moved = {name: (p - after.get_parameter(name)).detach() for name, p in base.named_parameters()}
    assert textbook.relative_error(moved, textbook.gradient(base, base, records)) < 1e-4
    assert (found["loss"], seen["tokens"]) == (approx(textbook.loss(base, base, records).item(), rel=1e-4), 24)
    assert torch.equal(tiny.flat(tmp_path / "final"), tiny.flat(tmp_path / "weights" / "latest"))

    for wanted in (False, True):
        seen = set()

        def token_loss(logprobs, entropy, _):
            seen.add(entropy.requires_grad)  # noqa: B023
            return logprobs.sum()

        segments.forward_backward(policy, batch, 6, token_loss, entropy_grad=wanted)
        scores = next(old("head")).token_scores(
            torch.zeros(1, 2).requires_grad_(), torch.tensor([0]), torch.ones(1), wanted
        )
        assert seen == {wanted} == {scores[1].requires_grad}


def test_the_old_checks_still_refuse():
    config, objective, task, terms, utils = old("config objective task terms utils")
    settings = config.Config(model={"name": "x"}, loss={"primary": {"function": "opd"}}, infer={"resample_rounds": 1})
    terms.check(settings.loss)  # the teacher was never its concern
    with pytest.raises(utils.UserError, match="needs a teacher"):
        objective.check(settings)
    with pytest.raises(utils.UserError, match="resample_rounds"):
        task.load_task(settings, check_prompts=False)
    with pytest.raises(utils.UserError, match="no Python file"):
        terms.check(config.LossConfig(primary={"mask": "nowhere.py:f"}))


def test_the_old_helpers_give_their_old_results():
    config, metrics, sharding, terms = old("config metrics sharding terms")
    settings = config.Config(model={"name": "x"}, loss={"overlays": [{"function": "a.py:mine"}]})
    assert {name: terms.is_own(term) for name, term in terms.named(settings.loss).items()} == {
        "rl": False,
        "mine": True,
    }
    sample = terms.Sample("", (0, 0), {"loss_mask": torch.tensor([False, True, True]).numpy(), "advantages": 3.0})
    choices, found = terms.choose({7: sample}, set(), settings, 0, 1)
    assert ([choice.share for choice in choices[7]], found["mine/weight"]) == ([0.5, 0.5], 3)
    summed = metrics.over_ranks({"a": 2}, {"b": (torch.tensor(3.0), 2), "c": (0, 0)}, tiny.CPU)
    assert summed == {"a": 2, "b": 1.5, "c": None} and metrics.library_versions()["torch"] == torch.__version__
    with metrics.timed(times := {"again": 1e9}, "again"):
        assert sharding.whole(tensor := torch.ones(1)) is sharding.local(tensor) is tensor
    assert times["again"] < 1e9


def test_old_adapter_names_are_those_of_pefts_files(model_folder, tmp_path):
    config, lora = old("config lora")
    lora.add(
        model := textbook.load(model_folder()), config.Config(model={"name": "x"}, lora={"rank": 2}), torch.float32
    )
    settings = peft.LoraConfig(r=2, target_modules="all-linear")
    peft.get_peft_model(textbook.load(model_folder()), settings).save_pretrained(tmp_path)
    assert lora.adapters(model).keys() == load_file(tmp_path / lora.WEIGHTS_FILE).keys()


def test_an_old_lock_and_a_new_one_keep_each_other_out(tmp_path):
    storage, utils = old("storage utils")
    file = storage.claim(tmp_path, "trainer")
    assert new_storage.try_lock(tmp_path, "trainer") is None
    file.close()
    with new_storage.claim(tmp_path, "trainer"), pytest.raises(utils.UserError, match="Another trainer"):
        storage.claim(tmp_path, "trainer")


def test_the_stored_settings_of_the_release_are_all_still_keys():
    (config,), stored = old("config"), json.loads((tiny.ROOT / "tests/format1/out/sampler.json").read_text())
    del stored["data_digest"]
    assert config.Config.model_validate(stored).model_dump(mode="json", exclude_unset=True) == stored
