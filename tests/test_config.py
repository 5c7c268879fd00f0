import json
import re

import pytest

from flatgrpo.config import Config, all_keys, check_sampling, load_config
from flatgrpo.errors import UserError, printable

import settings_page
import tiny


@pytest.fixture
def load(tmp_path):
    def load(*flags, text='model.name = "m"'):
        (tmp_path / "run.toml").write_text(text)
        return load_config([str(tmp_path / "run.toml"), *flags])

    return load


def test_overrides_take_the_type_of_their_key(load):
    config = load(
        *("--train.lr", "3e-5", "--steps=7", "--model.name", "007", "--data.fake", "--infer.stop", '["\\n", "a,b"]'),
        *("--data.system_prompt", "[x] {y}", "--data.chat_template_kwargs.enable_thinking", "False"),
        *("--rewards", '[{"name": "exact_match", "weight": -1}]'),
    )
    assert (config.train.lr, config.steps, config.model.name, config.data.fake) == (3e-5, 7, "007", True)
    assert (config.infer.stop, config.data.system_prompt, config.rewards[0].weight) == (["\n", "a,b"], "[x] {y}", -1)
    assert config.data.chat_template_kwargs == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ([], "", "model.name is required"),
        ([], 'model.nmae = "m"', "Unknown key model.nmae. Did you mean model.name?"),
        ([], 'model.name = "m"\n[train]\nsteps = 3', "Unknown key train.steps. Did you mean steps?"),
        ([], 'model.name = "m"\n[[rewards]]\nname = "r"\nwieght = 1', "Did you mean rewards.weight?"),
        ([], "model.name = m", "line 1"),
        (["--lr", "1"], 'model.name = "m"', "Did you mean train.lr?"),
        (["--train.lr", "nan"], 'model.name = "m"', "train.lr is 'nan'"),
        (["--infer.temperature", "0"], 'model.name = "m"', "greater than 0"),
        (["--compaction.window_size", "4"], 'model.name = "m"', "compaction.stride is 0. Set it from 1 to"),
        (["--repetition.window", "4"], 'model.name = "m"', "repetition.stride is 5000"),
        (["--train.activation_checkpointing", "true"], 'model.name = "m"', "lower train.segment_len"),
        (["--steps"], 'model.name = "m"', "--steps needs a value"),
        (["--infer.stop", "[a]"], 'model.name = "m"', "as JSON"),
        (["--train.optimizer=sgd", "--train.weight_decay=1"], 'model.name = "m"', "no weight decay"),
    ],
)
def test_a_mistake_names_the_key(load, flags, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(*flags, text=text)


def test_the_shipped_configs_load_and_the_quickstart_is_the_default():
    configs = {path.stem: load_config([str(path)]) for path in (tiny.ROOT / "configs").glob("*.toml")}
    assert load_config([]) == configs["quickstart"] and len(configs) >= 3


def test_the_manual_is_up_to_date_and_lists_every_key():
    manual = (tiny.ROOT / "docs" / "configuration.md").read_text()
    assert manual == settings_page.page(), "run `make docs`"
    keys = [key for key in all_keys() if not key.startswith(("loss.overlays.", "eval.sets."))]  # as other tables
    assert [key for key in keys if f"| `{key}` |" not in manual and f"## {key}\n" not in manual] == []
    assert "| `train.lr` | `1e-06` | The peak learning rate. |" in manual


def test_the_stored_settings_of_the_first_release_are_all_still_keys():
    stored = json.loads((tiny.ROOT / "tests/format1/out/sampler.json").read_text())
    del stored["data_digest"]
    assert Config.model_validate(stored).model_dump(mode="json", exclude_unset=True) == stored


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data.mix", '[{"name": "a", "path": "x"}, {"name": "b"}]'], r"path is required.*2 of \[\[data.mix"),
        (["--eval.sets", '[{"name": "a", "path": "x", "splt": ""}]'], r"eval.sets.split\?.*1 of \[\[eval.sets"),
        (["--data.mix", "[]", "--data.mix.weight", "2"], "as --data.mix VALUE"),
        (["--environment.timeout", "-1"], "environment.timeout is '-1'"),
    ],
)
def test_a_mistake_is_named_by_its_key_and_table(flags, message):
    with pytest.raises(UserError, match=message):
        load_config(flags)


def test_dynamic_sampling_takes_an_environments_own_reward():
    config = load_config([str(tiny.ROOT / "configs" / "guessing.toml"), "--infer.resample_rounds", "1"])
    check_sampling(config)
    config.environment.name = ""
    with pytest.raises(UserError, match="needs a reward"):
        check_sampling(config)


def test_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\rb\x9b é\n") == "a\\x1b[2J\\rb\\x9b é\n"


@pytest.mark.parametrize(("word", "value"), [("false", False), ("true", True), ("auto", "auto")])
def test_compilation_takes_a_flag_in_each_of_its_forms(word, value):
    assert load_config(["--infer.compile", word]).infer.compile == value
