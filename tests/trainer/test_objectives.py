"""Objectives and loss terms, from parquet to `.grad`, against each formula written out over plain autograd."""

import functools
import json
import re
import tomllib
from functools import cache

import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx

from flatgrpo.config import Config, check_training
from flatgrpo.errors import UserError
from flatgrpo.rollouts import Limits
from flatgrpo.trainer import loss_terms
from flatgrpo.trainer.policy import Policy
from loss import grpo_loss, penalties

import stepping
import textbook
import tiny
from stepping import twins

GROUPS = [(7, [1, 5, 12, 3]), (1, [4, 2]), (9, [11, 1, 6]), (3, [6])]
LIMIT = 12
EXAMPLES = tiny.ROOT / "examples" / "loss_terms.py"
OWN = """
import random
import numpy as np
import torch

def whole_row(logprobs, entropy, weight, power):
    return (weight * logprobs).sum() * entropy.mean() + logprobs.mean() ** power, {f"of_{len(logprobs)}": len(weight)}
def reinforce(logprobs, weight, **_):
    return -weight * logprobs, {"weight_seen": weight}
def ignores_weight(logprobs):
    return -logprobs
def odd(sample, group):
    return np.arange(len(sample["input_ids"])) % 2
def column(sample, group):
    return sample["difficulty"] * len(group)
def coin(sample, group):
    return random.SystemRandom().random() < 0.5
def too_short(sample, group):
    return [1, 0]
def half(sample, group):
    return 0.5
def nan(sample, group):
    return float("nan")
def fails(sample, group):
    return sample["absent"]
def edits(sample, group):
    sample["loss_mask"][-1] = False
def forgets(sample, group):
    pass
def matrix(logprobs):
    return logprobs[:, None]
def cut_off(logprobs):
    return logprobs.detach()
def shadows(logprobs):
    return logprobs, {"loss": 1}
def sft(logprobs):
    return -logprobs
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    (path := tmp_path_factory.mktemp("own") / "terms.py").write_text(OWN)
    return path


def check_loss(config):
    check_training(config)
    loss_terms.check_sources(config)


def with_paths(settings, own):
    return json.loads(json.dumps(settings).replace("OWN", str(own)).replace("EXAMPLES", str(EXAMPLES)))


@cache
def loaded(folder, role):
    return Policy(stepping.loaded(folder, role), torch.float32)


@cache
def sampled(folder):
    records = textbook.make_records(twins(folder)[0], GROUPS, holes=True)
    records = [record | {"difficulty": i / 10} for i, record in enumerate(records)]
    records[0]["logprobs"], records[1]["reward"] = None, None
    return records


def start(folder, tmp_path, records, loss, segment_len=2048):
    """What train.py does before a step's updates."""
    config = Config(
        output_dir=tmp_path,
        model={"name": folder},
        infer={"max_new_tokens": LIMIT},
        train={"segment_len": segment_len},
        loss={"kl_coef": 0} | loss,
    )
    policy, base = loaded(folder, "policy"), loaded(folder, "base")
    policy.model.load_state_dict(twins(folder)[0].state_dict())
    files = tiny.write_rollouts(tmp_path, records, parts=2)
    batch, metrics = stepping.read_batch(files, Limits(0, 0, tiny.VOCAB, None, 1.0), config, 0, 1, tiny.CPU)
    stepping.score_frozen(base if config.loss.kl_coef else None, base if loss.get("teacher") else None, batch, config)
    return policy, batch, config, metrics


def update(policy, batch, config):
    policy.zero_grad()
    metrics = stepping.add_gradient(policy, batch, config)
    return {name: p.grad for name, p in policy.model.named_parameters()}, metrics


def gradient(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


def shipped(name):
    return tomllib.loads((tiny.ROOT / "configs" / f"{name}.toml").read_text())["loss"]


def tokens(parts):
    return torch.cat(list(parts)).mean()


def sequences(parts):
    return torch.stack([part.mean() for part in parts if part.numel()]).mean()


def constant(parts):
    return torch.stack([part.sum() for part in parts if len(part)]).mean() / LIMIT


def ppo(ratio, advantage, low=0.2, high=0.2):
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def k3(row):
    return (row.ref - row.new).exp() - (row.ref - row.new) - 1


def leave_one_out(row):
    return row.record["reward"] - (sum(row.peers) - row.record["reward"]) / (len(row.peers) - 1) if row.centred else 0


def dppo(row):
    shift = row.new.exp() - row.old.exp()
    kept = shift <= 0.01 if row.centred > 0 else shift >= -0.01
    return -row.centred * row.ratio * kept + 0.001 * (row.new - row.old) ** 2


def is_best(row):
    return len(row.peers) > 1 and row.record["reward"] == max(row.peers)


def whole_row(row, weight):
    return ((weight * row.new).sum() * row.entropy.mean() + row.new.mean() ** 2).expand(len(row.new))


CASES = {  # name: the [loss] table, and the loss of the textbook's rows
    "dr_grpo": (shipped("dr_grpo"), lambda rows: constant(ppo(r.ratio, r.centred) for r in rows)),
    "dapo": (
        shipped("dapo") | {"overlong_buffer": 0},  # test_data.py has the penalty
        lambda rows: tokens(ppo(r.ratio, r.advantage, high=0.28) for r in rows),
    ),
    "rloo": (shipped("rloo"), lambda rows: constant(-r.ratio * leave_one_out(r) for r in rows)),
    "gspo": (
        shipped("gspo") | {"kl_coef": 0.1},
        lambda rows: sequences(
            ppo(r.ratio.prod() ** (1 / len(r.new)), r.advantage, 3e-4, 4e-4) + 0.1 * k3(r) for r in rows if len(r.new)
        ),
    ),
    "cispo": (
        shipped("cispo") | {"clip_high": 0.1},
        lambda rows: tokens(-r.ratio.detach().clamp(max=1.1) * r.advantage * r.new for r in rows),
    ),
    "dppo": (shipped("dppo") | {"max_probability_shift": 0.01}, lambda rows: tokens(map(dppo, rows))),
    "penalties": (
        {"kl_coef": 0.5, "kl_cap": 0.05, "entropy_coef": 0.3},
        lambda rows: tokens(ppo(r.ratio, r.advantage) + 0.5 * k3(r).clamp(max=0.05) - 0.3 * r.entropy for r in rows),
    ),
    "sft": (
        {"primary": {"function": "sft", "mask": "all"}},
        lambda rows: tokens(-r.whole[1:] for r in rows),
    ),
    "opd": (
        {"primary": {"function": "opd"}, "teacher": "base"},
        lambda rows: tokens(ppo(r.ratio, (r.teacher - r.new).detach()) for r in rows),
    ),
    "overlays": (
        {
            "primary": {"tau": 0.5},
            "overlays": [
                {"function": "sft", "mask": "EXAMPLES:best_of_group", "weight": "EXAMPLES:lead"},
                {"function": "sft", "name": "context", "mask": "OWN:odd", "weight": "OWN:column"},
                {"function": "sft", "name": "prompt", "mask": "prompt", "weight": 0.3},
            ],
        },
        lambda rows: (
            tokens(ppo(r.ratio, 0.5 * r.advantage) for r in rows)
            + tokens(-(max(r.peers) - min(r.peers)) * r.new for r in rows if is_best(r))
            + tokens(-r.record["difficulty"] * len(r.peers) * r.whole[1::2] for r in rows)
            + tokens(-0.3 * r.whole[1 : [*r.record["loss_mask"], True].index(True)] for r in rows)
        ),
    ),
    "example": (
        {"primary": {"function": "EXAMPLES:soft_gate", "kwargs": {"sharpness": 2}}},
        lambda rows: tokens(-2 * r.advantage / (1 + (2 - 2 * r.ratio).exp()) for r in rows),
    ),
    "own": (  # a primary that needs rows of zero advantage, and an overlay that skips them
        {
            "normalize": "sequence",
            "primary": {"function": "OWN:whole_row", "tau": 0.5, "kwargs": {"power": 2}},
            "overlays": [{"function": "OWN:ignores_weight"}],
        },
        lambda rows: (
            sequences(whole_row(r, 0.5 * r.advantage) for r in rows)
            + sequences(-r.new * bool(r.advantage) for r in rows)
        ),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_loss_and_gradient_equal_the_formulas_whole_and_in_segments(model_folder, tmp_path, own, name):
    folder, (settings, formula) = model_folder(), CASES[name]
    model, base = twins(folder)
    loss = formula(textbook.scored(model, base, base, sampled(folder)))
    expected = gradient(model, loss)
    for segment_len in (2048, 5):
        policy, batch, config, _ = start(folder, tmp_path, sampled(folder), with_paths(settings, own), segment_len)
        found, metrics = update(policy, batch, config)
        assert textbook.relative_error(found, expected) < 1e-4
        assert metrics["loss"] == approx(loss.item(), rel=1e-4, abs=1e-6)
        assert name not in ("dapo", "gspo", "cispo", "dppo") or 0 < metrics["clip_frac"] < 1


def train(folder, tmp_path, steps, loss, ranks, *flags):
    """Real trainer ranks, with SGD at rate 1, so that the first two versions differ by the gradient."""
    for step, records in enumerate(steps):
        tiny.write_rollouts(tmp_path / "out", records, step, parts=2)
    plain = f"--train.optimizer sgd --train.lr 1 --train.max_grad_norm 0 --train.segment_len 9 --steps {len(steps)}"
    settings = [*plain.split(), "--loss", json.dumps({"kl_coef": 0} | loss), *flags]
    tiny.script("train.py", tiny.write_config(tmp_path, folder), *settings, ranks=ranks)
    return tiny.read_metrics(tmp_path / "out")


@pytest.mark.parametrize("name", ["gspo", "overlays", "own"])
def test_two_ranks_give_the_formulas_gradient_and_one_may_have_no_row(model_folder, tmp_path, own, name):
    folder, (settings, formula) = model_folder(), CASES[name]
    base, lone = twins(folder)[1], textbook.make_records(twins(folder)[1], [(3, [4])])[0] | {"difficulty": 1.0}
    first, second = train(
        folder, tmp_path, [sampled(folder), [lone]], with_paths(settings, own), 2, "--train.export_tokens"
    )
    after = textbook.load(tmp_path / "out" / "weights" / "step_000001")
    found = {name: (p - after.get_parameter(name)).detach() for name, p in base.named_parameters()}
    loss = formula(textbook.scored(base, base, base, sampled(folder)))
    assert textbook.relative_error(found, gradient(base, loss)) < 1e-4
    assert first["loss"] == approx(loss.item(), rel=1e-4, abs=1e-6) and second["tokens"] == 4
    assert name != "own" or second["whole_row/of_4"] == 4  # a metric that one rank alone has
    parts = [tmp_path / "out" / "tokens" / "step_000001" / f"part-00{rank}-of-002.parquet" for rank in (0, 1)]
    assert [pq.read_table(part).num_rows for part in parts] == [1, 0]


def test_the_balance_loss_leaves_out_a_sharded_ranks_dummy_micro_batches(model_folder, tmp_path):
    """The long row needs passes without gradients, which the other rank joins just before its own."""
    folder = model_folder("qwen3_moe")
    records = [
        {"input_ids": list(range(3, 3 + length))[::step], "advantages": 1.0} for length, step in [(25, 1), (6, -1)]
    ]
    loss = {"balance_coef": 0.5}
    (sharded,) = train(folder, tmp_path, [records], loss, 2, "--train.shard")
    policy, batch, config, _ = start(folder, tmp_path, records, loss)
    policy.model.load_state_dict(twins(folder)[1].state_dict())
    found, alone = update(policy, batch, config)
    assert sharded["balance_loss"] == approx(alone["balance_loss"], rel=1e-4)
    assert sharded["grad_norm"] == approx(torch.cat([x.flatten() for x in found.values()]).norm().item(), rel=1e-4)


def test_ranks_agree_on_a_random_mask(model_folder, tmp_path, own):
    records = [{"input_ids": [1, 5, 6], "advantages": 0.0}] * 40
    loss = {"primary": {"function": "sft", "mask": f"{own}:coin"}}
    (metrics,) = train(model_folder(), tmp_path, [records], loss, 2)
    expected = -textbook.logprobs(twins(model_folder())[1], [1, 5, 6])[1:].mean().item()
    assert 0 < metrics["scored_tokens"] == metrics["tokens"] < 80
    assert (metrics["loss"], metrics["sft/nll"], metrics["clip_frac"]) == (approx(expected), approx(expected), None)


@pytest.mark.parametrize("cap", [0, 1.1])
def test_a_second_update_is_measured_from_before_the_first(model_folder, tmp_path, cap):
    folder = model_folder()
    before, after = twins(folder)
    records = [record | {"logprobs": record["logprobs"] if cap else None} for record in sampled(folder)]
    policy, batch, config, _ = start(folder, tmp_path, records, {"importance_cap": cap})
    first = update(policy, batch, config)[1]
    policy.model.load_state_dict(after.state_dict())
    found, second = update(policy, batch, config)
    pairs = zip(*(textbook.scored(model, after, after, records) for model in (before, after)), strict=True)
    loss = tokens(
        then.ratio.detach().clamp(max=cap or 1) * ppo((now.new - then.new.detach()).exp(), now.advantage)
        for then, now in pairs
    )
    assert textbook.relative_error(found, gradient(after, loss)) < 1e-4
    assert first["clip_frac"] == 0 < second["clip_frac"] and first["mismatch_kl"] == second["mismatch_kl"]


@pytest.mark.parametrize(
    ("name", "passes"), [("cispo", 1), ("penalties", 1), ("overlays", 1), ("opd", 1), ("gspo", 2), ("own", 2)]
)
def test_only_losses_over_whole_rows_cost_a_second_pass(model_folder, tmp_path, own, name, passes):
    calls = []
    with loaded(model_folder(), "policy").register_forward_hook(lambda *_: calls.append(1)):
        loss = with_paths(CASES[name][0], own) | {"importance_cap": 2}
        update(*start(model_folder(), tmp_path, sampled(model_folder()), loss)[:3])
    assert len(calls) == passes


@pytest.mark.parametrize("whole_rows", [False, True])
def test_grpo_loss_gets_each_token_once_with_the_steps_normaliser(model_folder, tmp_path, whole_rows):
    records = textbook.make_records(twins(model_folder())[0], [(7, [12, 3]), (2, [11, 6]), (3, [17])])
    policy, batch, config, _ = start(model_folder(), tmp_path, records, {"whole_rows": whole_rows}, segment_len=5)
    lengths, normalizers = [], set()

    @functools.wraps(grpo_loss)  # it gets the settings that its signature names
    def spy(logprobs, old_logprobs, advantages, mask, *rest, normalizer, **options):
        lengths.extend(mask.sum(1).tolist())
        normalizers.add(normalizer)
        return grpo_loss(logprobs, old_logprobs, advantages, mask, *rest, normalizer=normalizer, **options)

    policy.forward_backward(batch, spy, penalties, config.loss, config.train)
    assert normalizers == {49}
    if whole_rows:
        assert sorted(lengths) == [3, 6, 11, 12, 17]
    else:  # the lone row has no advantage
        assert sum(lengths) == 49 - 17 and max(lengths) == 5


def test_an_overlay_of_zero_weights_keeps_no_row_alive(model_folder, tmp_path, own):
    records = [record | {"reward": 1.0} for record in sampled(model_folder())]
    overlays = [{"function": "sft", "weight": "advantage"}, {"function": f"{own}:ignores_weight", "weight": 0}]
    policy, batch, config, counted = start(model_folder(), tmp_path, records, {"overlays": overlays})
    metrics = update(policy, batch, config)[1]
    assert (metrics["loss"], counted["sft/weight"]) == (0, 0)
    assert not any(parameter.grad.any() for parameter in policy.parameters())
    assert counted["sft/tokens"] == sum(sum(record["loss_mask"]) for record in records)
    assert not batch.denominators.any() and len({sample.group for sample in batch.samples}) == 1  # it only measures


def test_each_term_has_its_metrics_and_the_export_has_each_token(model_folder, tmp_path, own):
    folder = model_folder()
    model, base = twins(folder)
    records = textbook.make_records(model, [(3, [2, 4])])
    records = [record | {"reward": float(len(record["input_ids"]) == 5)} for record in records]
    overlays = [{"function": "opd", "weight": 2}, {"function": "sft", "mask": f"{own}:odd", "weight": 0.25}]
    primary = {"function": f"{own}:reinforce", "tau": 3}
    loss = {"scale": "none", "teacher": "base", "primary": primary, "overlays": overlays}
    policy, batch, config, metrics = start(folder, tmp_path, records, loss)
    metrics |= update(policy, batch, config)[1]
    rows = textbook.scored(model, base, base, records)
    expected = {
        "reinforce/weight": (2 * 1.5 - 4 * 1.5) / 6,
        "reinforce/weight_seen": (2 * 1.5 - 4 * 1.5) / 6,
        "reinforce/loss": tokens(-3 * r.centred * r.new for r in rows).item(),
        "opd/teacher_kl": tokens(r.new - r.teacher for r in rows).item(),
        "sft/tokens": 2 + 3,
        "sft/nll": tokens(-r.whole[1::2] for r in rows).item(),
        "loss": metrics["reinforce/loss"] + metrics["opd/loss"] + metrics["sft/loss"],
    }
    assert {name: metrics[name] for name in expected} == approx(expected, rel=1e-4)

    policy.model.load_state_dict(base.state_dict())
    update(policy, batch, config)  # a second update leaves the export as it was
    exported = batch.token_table(truncated=False).to_pylist()
    (found,), (row,) = [x for x in exported if len(x["input_ids"]) == 5], [r for r in rows if len(r.new) == 2]
    assert len(exported) == 2 and found["input_ids"] == row.record["input_ids"]
    assert found["logprobs"] == approx([None, row.whole[1].item(), None, *row.new.tolist()], abs=1e-4)
    assert found["sampler_logprobs"] == approx([None] * 3 + row.old.tolist())
    assert found["entropy"][3:] + found["teacher_logprobs"][3:] == approx(
        [*row.entropy.tolist(), *row.teacher.tolist()], abs=1e-4
    )
    assert (found["advantage"][3:], found["weight_reinforce"]) == ([0.5, 0.5], [0, 0, 0, 1.5, 1.5])
    assert found["overlay_mask"] == [False, True, False, True, True]
    assert found["overlay_weight"] == [0, 0.25, 0, 2.25, 2]


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ({"mask": "OWN:too_short"}, r"too_short returned list of shape \(2,\) on .*row 0"),
        ({"mask": "OWN:half"}, "other than true and false"),
        ({"mask": "OWN:odd"}, "odd chose tokens outside loss_mask on .*row 0"),
        ({"mask": "OWN:edits"}, "edits failed .* read-only"),
        ({"weight": "OWN:forgets"}, "forgets returned NoneType"),
        ({"weight": "OWN:nan"}, "row 0: the weight .* is not finite"),
        ({"weight": "OWN:fails"}, r"fails failed at its line \d+, on .*row 0: KeyError: 'absent'"),
        ({"function": "OWN:matrix"}, r"matrix returned Tensor \[2, 1\] on .*row 0"),
        ({"function": "OWN:cut_off"}, "no gradient on .*row 0"),
        ({"function": "OWN:shadows"}, 'the metric "loss"'),
    ],
)
def test_a_faulty_function_is_named_with_its_row(model_folder, tmp_path, own, term, message):
    records = [{"input_ids": [1, 5, 6, 7], "prompt_len": 2, "advantages": 1.0}]
    with pytest.raises(UserError, match=message):
        update(*start(model_folder(), tmp_path, records, {"primary": with_paths(term, own)})[:3])


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ({"primary": {"function": "OWN:sft"}}, 'loss.primary is named "sft"'),
        ({"overlays": [{"function": "OWN:reinforce", "name": "opd"}]}, 'loss.overlays[0] is named "opd"'),
        ({"primary": {"function": "sft"}, "overlays": [{"function": "rl"}]}, 'loss.overlays[0] is named "rl"'),
        ({"overlays": [{"function": "sft"}] * 2}, "Set loss.overlays[1].name"),
        ({"primary": {"name": "a/b"}}, "Use only letters"),
        ({"primary": {"function": "SFT"}}, 'Use "rl", "sft", "opd" or "file.py:function"'),
        ({"primary": {"mask": "OWN:absent"}}, "Fix loss.primary.mask"),
        ({"primary": {"weight": "nowhere.py:f"}}, "there is no Python file"),
        ({"primary": {"function": "OWN:whole_row"}}, "missing a required argument: 'power'"),
        ({"primary": {"mask": "OWN:matrix"}}, "It gets (sample, group)"),
        ({"primary": {"function": "OWN:matrix", "kwargs": {"powr": 2}}}, 'kwargs has "powr"'),
        ({"primary": {"function": "OWN:reinforce", "kwargs": {"weight": 2}}}, 'kwargs has "weight"'),
        ({"primary": {"function": "sft", "tau": 2}}, "loss.primary.tau scales the advantage"),
        ({"primary": {"mask": "all"}}, "only for tokens that the policy sampled"),
        ({"primary": {"function": "opd"}}, "Set loss.teacher"),
        ({"teacher": "x"}, "no term uses it"),
        ({"overlong_buffer": 257}, "at most infer.max_new_tokens, 256"),
        ({"importance_cap": 0.5}, "loss.importance_cap is below 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(own, loss, message):
    with pytest.raises(UserError, match=re.escape(message)):
        check_loss(Config(model={"name": "x"}, loss=with_paths(loss, own)))


def test_a_teacher_needs_the_same_tokens_under_the_same_ids(model_folder, tmp_path):
    def check(teacher):
        loss = {"primary": {"function": "opd"}, "teacher": str(teacher)}
        check_loss(Config(model={"name": model_folder()}, loss=loss))

    check(model_folder("gpt2"))
    with pytest.raises(UserError, match=r"loss\.teacher: Cannot load"):
        check(tmp_path)
    tiny.save_model("llama", tmp_path)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(UserError, match=r"another vocabulary.*'x' as token 26"):
        check(tmp_path)
