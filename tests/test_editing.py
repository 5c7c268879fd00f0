"""An edit, in a copy of the checkout, does what it says."""

import subprocess

import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx

import forks
import textbook
import tiny

GROUPS = [(7, [1, 5, 12, 3]), (1, [4, 2]), (13, [20, 1, 9]), (3, [6])]  # the last has no advantage
SGD = ["--steps=1", "--train.optimizer=sgd", "--train.lr=1", "--train.max_grad_norm=0"]
RESULT = "return average(surrogate + penalty), {"


def edit(path, old, new):
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def checkout(tmp_path, diff=None):
    """A copy in which start.py SCRIPT is as `python SCRIPT` there."""
    (copy := tiny.copy_checkout(tmp_path / "copy")).joinpath("start.py").write_text(
        f"import runpy, sys\nsys.path.insert(0, r'{copy}')\nrunpy.run_path(sys.argv.pop(1), run_name='__main__')"
    )
    if diff:
        assert len((copy / diff).read_text().splitlines()) < 15
        subprocess.run(["git", "apply", diff], cwd=copy, check=True)
    return copy


def update(folder, tmp_path, old, new, *flags, ranks=1):
    """The rows, the gradient that a copy with `new` in place of `old` applies to them, and its metrics."""
    edit((copy := checkout(tmp_path)) / "loss.py", old, new)
    return update_by(copy, folder, tmp_path, *flags, ranks=ranks)


def update_by(copy, folder, tmp_path, *flags, ranks=1):
    records = textbook.make_records(base := textbook.load(folder), GROUPS)
    tiny.write_rollouts(tmp_path / "out", records)
    tiny.script(copy / "start.py", "train.py", tiny.write_config(tmp_path, folder), *SGD, *flags, ranks=ranks, cwd=copy)
    after = textbook.load(tmp_path / "out" / "final")
    found = {name: (p - after.get_parameter(name)).detach() for name, p in base.named_parameters()}
    return records, found, tiny.read_metrics(tmp_path / "out")[0]


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [("--train.segment_len=2048", 1), ("--train.segment_len=5", 2), ("--train.segment_len=5 --loss.whole_rows", 1)],
)
def test_doubling_grpo_loss_doubles_the_update(model_folder, tmp_path, flags, ranks):
    doubled = RESULT.replace("return", "return 2 *")
    records, found, metrics = update(model_folder(), tmp_path, RESULT, doubled, *flags.split(), ranks=ranks)
    models = textbook.load(model_folder()), textbook.load(model_folder())
    assert textbook.relative_error(found, {n: 2 * g for n, g in textbook.gradient(*models, records).items()}) < 1e-4
    assert metrics["loss"] == approx(2 * textbook.loss(*models, records).item(), rel=1e-4)


def test_tripling_group_advantages_triples_the_update(model_folder, tmp_path):
    records, found, _ = update(model_folder(), tmp_path, "return result", "return 3 * result", "--loss.kl_coef=0")
    expected = textbook.gradient(textbook.load(model_folder()), textbook.load(model_folder()), records, kl_coef=0)
    assert textbook.relative_error(found, {name: 3 * g for name, g in expected.items()}) < 1e-4


def test_an_edit_over_whole_rows_is_exact_in_segments_and_its_metric_is_logged(model_folder, tmp_path):
    new = 'return (logprobs * mask).sum(1).square().sum() / normalizer, {"mine": average(new.detach())} | {'
    flags = ["--train.segment_len=5", "--loss.whole_rows", "--loss.kl_coef=0"]
    records, found, metrics = update(model_folder(), tmp_path, RESULT, new, *flags, ranks=2)
    model = textbook.load(model_folder())
    rows = [row.new for row in textbook.scored(model, model, model, records)]
    (sum(row.sum() ** 2 for row in rows) / len(torch.cat(rows))).backward()
    assert textbook.relative_error(found, {name: p.grad for name, p in model.named_parameters()}) < 1e-4
    assert metrics["rl/mine"] == approx(torch.cat(rows).mean().item(), rel=1e-4)


def test_an_edit_gets_the_entropys_gradient_without_a_setting(model_folder, tmp_path):
    new = "return average(kept(advantages) * kept(entropy)), {"
    records, found, _ = update(model_folder(), tmp_path, RESULT, new, "--train.segment_len=5")
    model = textbook.load(model_folder())
    torch.cat([row.advantage * row.entropy for row in textbook.scored(model, model, model, records)]).mean().backward()
    assert textbook.relative_error(found, {name: p.grad for name, p in model.named_parameters()}) < 1e-4


def with_a_new_setting(tmp_path):
    edit((copy := checkout(tmp_path)) / "flatgrpo/config.py", "    kl_cap: ", "    gain: float = 1.0\n    kl_cap: ")
    return copy


def test_a_new_setting_reaches_the_functions_that_name_it(model_folder, tmp_path):
    source = (copy := with_a_new_setting(tmp_path)) / "loss.py"
    edit(source, '    normalize: str = "token",', '    gain: float = 1.0,\n    normalize: str = "token",')
    edit(source, RESULT, RESULT.replace("return", "return gain *"))
    edit(source, ") -> Tensor:  # [B]", "    gain: float = 1.0,\n) -> Tensor:")
    edit(source, "return result", "return gain * result")
    records, found, _ = update_by(copy, model_folder(), tmp_path, "--loss.gain=3", "--loss.kl_coef=0")
    expected = textbook.gradient(textbook.load(model_folder()), textbook.load(model_folder()), records, kl_coef=0)
    assert textbook.relative_error(found, {name: 9 * g for name, g in expected.items()}) < 1e-4


def test_a_new_setting_that_would_not_arrive_is_refused(model_folder, tmp_path):
    edit(
        (copy := with_a_new_setting(tmp_path)) / "loss.py",
        "    *,\n    trust_region",
        "    *, gain=1,\n    trust_region",
    )
    with pytest.raises(AssertionError, match=r"policy_loss takes loss\.gain, but grpo_loss does not"):
        update_by(copy, model_folder(), tmp_path)


@pytest.mark.parametrize(("segment_len", "ranks"), [(2048, 1), (5, 2)])
def test_the_entropy_threshold_is_over_the_whole_step(model_folder, tmp_path, segment_len, ranks):
    copy, model = checkout(tmp_path, "examples/top_entropy.diff"), textbook.load(model_folder())
    flags = ["--train.segment_len", segment_len, "--loss.kl_coef=0", "--loss.trust_region=none"]
    records, found, _ = update_by(copy, model_folder(), tmp_path, *flags, ranks=ranks)
    rows = textbook.scored(model, model, model, records)
    threshold = torch.cat([row.entropy for row in rows if row.advantage]).quantile(0.8)
    torch.cat(
        [-row.advantage * (row.new - row.old).exp() * (row.entropy > threshold) for row in rows]
    ).mean().backward()
    assert textbook.relative_error(found, {name: p.grad for name, p in model.named_parameters()}) < 1e-4


def test_replayed_rows_show_their_age_and_a_mended_sampler_samples_again(model_folder, tmp_path):
    copy, out = checkout(tmp_path, "examples/replay.diff"), tmp_path / "out"
    flags = [tiny.write_config(tmp_path, model_folder()), "--infer.max_staleness=0", "--train.max_policy_lag=1"]

    def run():
        trainer = forks.start(copy / "start.py", "train.py", *flags, cwd=copy)
        tiny.until(lambda: "trainer: " in trainer.output() or trainer.exitcode is not None)
        return forks.finish([trainer, forks.start(copy / "start.py", "infer.py", *flags, cwd=copy)], check=False)

    edit(copy / "infer.py", "if old.group_id < ", "if old.group_id < 9 * ")  # so a replay is replayed
    assert "policy_version is 0, but this step allows 1 to 2 (see train.max_policy_lag)" in run().stdout
    edit(copy / "infer.py", "< 9 * ", "< ")
    result = run()
    assert result.returncode == 0, result.stdout
    assert [(m["samples"], m["policy_lag"]) for m in tiny.read_metrics(out)] == [(12, 0), (24, 0.5), (24, 0.5)]
    first, second = (pq.read_table(out / f"rollouts/step_{step:06d}").to_pylist() for step in (1, 2))
    assert [(x["input_ids"], x["logprobs"]) for x in second[12:]] == [
        (x["input_ids"], x["logprobs"]) for x in first[:12]
    ]


def test_a_new_penalty_reaches_rows_without_advantage(model_folder, tmp_path):
    edit((copy := checkout(tmp_path)) / "flatgrpo/config.py", "    kl_cap: ", "    nll_coef: float = 0.0\n    kl_cap: ")
    edit(copy / "loss.py", '    normalize: str = "token",', '    nll_coef: float = 0.0,\n    normalize: str = "token",')
    edit(copy / "loss.py", RESULT, "return average(-nll_coef * new), {")
    records, found, _ = update_by(copy, model_folder(), tmp_path, "--loss.nll_coef=1", "--loss.kl_coef=0")
    model = textbook.load(model_folder())
    torch.cat([-row.new for row in textbook.scored(model, model, model, records)]).mean().backward()
    assert textbook.relative_error(found, {name: p.grad for name, p in model.named_parameters()}) < 1e-4
