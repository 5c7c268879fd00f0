"""An edit of loss.py, in a copy of the checkout, changes what train.py does."""

import pytest
import torch
from pytest import approx

import textbook
import tiny

GROUPS = [(7, [1, 5, 12, 3]), (1, [4, 2]), (13, [20, 1, 9]), (3, [6])]  # the last has no advantage
SGD = ["--steps=1", "--train.optimizer=sgd", "--train.lr=1", "--train.max_grad_norm=0"]
RESULT = "return average(surrogate + penalty), {"


def update(folder, tmp_path, old, new, *flags, ranks=1):
    """The rows, the gradient that a copy with `new` in place of `old` applies to them, and its metrics."""
    source = (copy := tiny.copy_checkout(tmp_path / "copy")) / "loss.py"
    assert source.read_text().count(old) == 1
    source.write_text(source.read_text().replace(old, new))
    (copy / "start.py").write_text(  # as `python train.py` there
        f"import runpy, sys\nsys.path.insert(0, r'{copy}')\nrunpy.run_path('train.py', run_name='__main__')"
    )
    records = textbook.make_records(base := textbook.load(folder), GROUPS)
    tiny.write_rollouts(tmp_path / "out", records)
    tiny.script(copy / "start.py", tiny.write_config(tmp_path, folder), *SGD, *flags, ranks=ranks, cwd=copy)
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
    edit = 'return (logprobs * mask).sum(1).square().sum() / normalizer, {"mine": average(new.detach())} | {'
    flags = ["--train.segment_len=5", "--loss.whole_rows", "--loss.kl_coef=0"]
    records, found, metrics = update(model_folder(), tmp_path, RESULT, edit, *flags, ranks=2)
    model = textbook.load(model_folder())
    rows = [row.new for row in textbook.scored(model, model, model, records)]
    (sum(row.sum() ** 2 for row in rows) / len(torch.cat(rows))).backward()
    assert textbook.relative_error(found, {name: p.grad for name, p in model.named_parameters()}) < 1e-4
    assert metrics["rl/mine"] == approx(torch.cat(rows).mean().item(), rel=1e-4)


def test_an_edit_gets_the_entropys_gradient_without_a_setting(model_folder, tmp_path):
    edit = "return average(kept(advantages) * kept(entropy)), {"
    records, found, _ = update(model_folder(), tmp_path, RESULT, edit, "--train.segment_len=5")
    model = textbook.load(model_folder())
    torch.cat([row.advantage * row.entropy for row in textbook.scored(model, model, model, records)]).mean().backward()
    assert textbook.relative_error(found, {name: p.grad for name, p in model.named_parameters()}) < 1e-4
