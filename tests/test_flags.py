import re

import pytest

from flatgrpo.config import load_config
from flatgrpo.errors import UserError

TWO = '[{"name": "a", "path": "x"}, {"name": "b", "path": "y"}]'


def test_a_flag_sets_one_key_of_one_table_in_every_list():
    config = load_config(
        [
            *("--rewards.0.weight", "-2", "--rewards.0.kwargs.strict", "true", "--rewards[0].kwargs.7=[1]"),
            *("--data.path=", "--data.mix", TWO, "--data.mix.1.weight=3", "--data.mix.1.name", "007"),
            *("--eval.path=", "--eval.sets", TWO, "--eval.sets.0", '{"name": "c", "path": "z"}'),
            *("--data.mix.0.prompt_template", "{q} A:", "--eval.sets.0.system_prompt", "[1]", "--infer.stop.0", "7"),
            *("--loss.overlays", '[{"function": "sft"}]', "--loss.overlays.0.weight", "0.5"),
        ]
    )
    assert config.rewards[0].model_dump(exclude_unset=True) == {
        "name": "exact_match",
        "weight": -2,
        "kwargs": {"strict": True, "7": [1]},
    }
    assert [(x.name, x.weight) for x in config.data.mix] == [("a", 1), ("007", 3)]
    assert [x.path for x in config.eval.sets] == ["z", "y"] and config.loss.overlays[0].weight == 0.5
    assert (config.data.mix[0].prompt_template, config.eval.sets[0].system_prompt) == ("{q} A:", "[1]")
    assert config.infer.stop == ["7"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rewards.1.weight 2", "--rewards.1.weight: rewards has no entry 1, since its entries go from 0 to 0."),
        ("--rewards.-1.weight 2", "rewards has no entry -1"),
        (
            "--loss.overlays.0.tau 2",
            "loss.overlays has no entry 0, since it is empty. Set it whole, as --loss.overlays",
        ),
        ("--rewards.weight 2", "as in --rewards.0.weight."),
        ("--rewards.0.wieght 2", "Did you mean rewards.weight?"),
        ("--rewards.0.weight much", "rewards.weight is 'much'"),
        ("--rewards.0.weight", "--rewards.0.weight needs a value."),
        ("--steps.0 2", "steps is not a section"),
    ],
)
def test_a_wrong_index_or_key_says_what_there_is(flags, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(flags.split())
