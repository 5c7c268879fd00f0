"""train.py as real processes, on files that another program wrote."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import utils
from flatgrpo.config import Config

import forks
import textbook
import tiny

# A prime number of samples, fewer samples than ranks, one sample alone, and one far longer than the rest.
STEPS = [
    [(7, [1, 5, 12, 3]), (1, [4, 2]), (13, [20, 1, 9, 2, 6])],
    [(5, [3, 8])],
    [(6, [4])],
    [(30, [90, 2]), (4, [2, 3])],
]
LR = 0.05
SGD = f"--train.optimizer sgd --train.lr {LR} --train.max_grad_norm 0 --train.segment_len 24 --loss.kl_coef 0.1".split()
SGD += ["--steps", len(STEPS), "--weights.keep_last", len(STEPS)]


def write_steps(folder, out):
    records = [textbook.make_records(textbook.load(folder), groups, seed) for seed, groups in enumerate(STEPS)]
    for step, rows in enumerate(records):
        tiny.write_rollouts(out, rows, step, parts=2)
    return records


def check_updates(folder, out, records):
    """With SGD, the difference of two versions is the gradient."""
    base, before = textbook.load(folder), textbook.load(folder)
    for step, (rows, metrics) in enumerate(zip(records, tiny.read_metrics(out), strict=True)):
        after = textbook.load(out / "weights" / f"step_{step + 1:06d}")
        found = {name: (p - after.get_parameter(name)).detach() / LR for name, p in before.named_parameters()}
        expected = textbook.gradient(before, base, rows, kl_coef=0.1)
        assert textbook.relative_error(found, expected) < 1e-4
        assert metrics["loss"] == approx(textbook.loss(before, base, rows, kl_coef=0.1).item(), rel=1e-4, abs=1e-6)
        assert metrics["grad_norm"] == approx(sum(g.square().sum() for g in expected.values()).sqrt().item(), rel=1e-4)
        assert metrics["scored_tokens"] == sum(sum(row["loss_mask"]) for row in rows)
        assert (metrics["kl"] > 1e-9) == (step > 0)
        before = after


@pytest.mark.parametrize(
    ("architecture", "ranks", "shard"),
    [
        *(("llama", ranks, shard) for ranks in (1, 2, 3) for shard in (False, True)),
        *((name, ranks, ranks == 3) for name in ("gpt2", "qwen3") for ranks in (1, 2, 3)),
        *((name, 2, True) for name in ("qwen3_moe", "phi", "bloom")),
    ],
)
def test_each_update_is_the_textbooks(model_folder, tmp_path, architecture, ranks, shard):
    folder, out = model_folder(architecture), tmp_path / "out"
    records = write_steps(folder, out)
    tiny.script("train.py", tiny.write_config(tmp_path, folder), *SGD, "--train.shard", shard, ranks=ranks)
    check_updates(folder, out, records)
    final = textbook.load(out / "final")
    assert (final.lm_head.weight is final.get_input_embeddings().weight) == (architecture in ("gpt2", "qwen3", "bloom"))


@pytest.mark.parametrize(("ranks", "shard"), [(1, False), (2, True)])
def test_each_minibatch_gets_the_textbooks_update_in_turn(model_folder, tmp_path, ranks, shard):
    records, out = write_steps(model_folder(), tmp_path / "out")[0], tmp_path / "out"
    flags = [*SGD, "--steps=1", "--train.minibatches=2", "--train.updates_per_batch=2", "--train.export_tokens"]
    tiny.script("train.py", tiny.write_config(tmp_path, model_folder()), *flags, "--train.shard", shard, ranks=ranks)
    base, model = textbook.load(model_folder()), textbook.load(model_folder())
    for parity in (0, 1, 0, 1):
        gradient = textbook.gradient(model, base, [row for row in records if row["group_id"] % 2 == parity], 0.1)
        for name, parameter in model.named_parameters():
            parameter.data -= LR * gradient[name]
    found, expected = (
        {name: (p - base.get_parameter(name)).detach() for name, p in after.named_parameters()}
        for after in (textbook.load(out / "final"), model)
    )
    assert textbook.relative_error(found, expected) < 1e-4
    gaps = torch.cat([row.new - row.old for row in textbook.scored(base, base, base, records)])
    (metrics,) = tiny.read_metrics(out)
    assert metrics["mismatch_kl"] == approx((gaps.exp() - gaps - 1).mean().item(), rel=1e-3)  # before any update
    assert metrics["scored_tokens"] == metrics["tokens"] == len(gaps)
    assert pq.read_table(out / "tokens/step_000000").num_rows == len(records)


def test_two_nodes_of_plain_torchrun_make_the_textbooks_updates(model_folder, tmp_path):
    records = write_steps(model_folder(), tmp_path / "out")
    nodes = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={forks.free_port()}",
    ]
    script = ["train.py", tiny.write_config(tmp_path, model_folder()), *SGD, "--train.shard"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda node: tiny.python(*nodes, f"--node-rank={node}", *script), range(2)))
    check_updates(model_folder(), tmp_path / "out", records)


@pytest.mark.parametrize(
    "flag", ["--model.dtype=bfloat16", "--train.segment_mode=detached", "--train.max_grad_norm=0.1"]
)
def test_sharding_changes_no_update(model_folder, tmp_path, flag):
    config, moved = tiny.write_config(tmp_path, model_folder()), []
    base = dict(textbook.load(model_folder()).named_parameters())
    for shard in (False, True):
        write_steps(model_folder(), out := tmp_path / str(shard))
        tiny.script("train.py", config, *SGD, flag, "--steps=1", "--output_dir", out, "--train.shard", shard, ranks=2)
        moved.append({name: (p - base[name]).detach() for name, p in textbook.load(out / "final").named_parameters()})
    assert textbook.relative_error(*moved) < 1e-4


@pytest.mark.parametrize("damage", ["row", "file"])
def test_bad_rollouts_stop_every_rank_with_the_cause(model_folder, tmp_path, damage):
    good = {"input_ids": [1, 2], "advantages": 1.0}
    _, path = tiny.write_rollouts(tmp_path / "out", [good] * 5 + [good | {"input_ids": [1, 999]}], parts=2)
    if damage == "file":
        path.write_bytes(path.read_bytes()[:-9])
    for rank in forks.start_ranks(3, "train.py", tiny.write_config(tmp_path, model_folder()), "--train.shard"):
        result = forks.finish([rank], check=False)
        cause = ", row 2: an id is outside the vocabulary" if damage == "row" else " is not a whole parquet file"
        assert result.returncode == 1 and f"{path}{cause}" in result.stdout


@pytest.mark.parametrize("shard", [False, True])
def test_a_non_finite_gradient_is_skipped_by_all_ranks_and_three_in_a_row_stop_the_run(model_folder, tmp_path, shard):
    out = tmp_path / "out"
    for step, advantage in enumerate([3e38, 1.0, 3e38, 3e38, 3e38]):  # the second row's rank overflows float32
        rows = [{"input_ids": [4, 5, 6], "advantages": 1.0}, {"input_ids": [1, 2, 3], "advantages": advantage}]
        tiny.write_rollouts(out, rows, step)
    flags = ["--steps", 5, "--weights.keep_last", 5, "--train.shard", shard]
    result = tiny.script("train.py", tiny.write_config(tmp_path, model_folder()), *flags, ranks=2, check=False)
    assert result.returncode == 1 and "3 gradients in a row were not finite, the last at step 4" in result.stdout
    metrics = tiny.read_metrics(out)
    assert [(m["skipped_updates"], m["grad_norm"] is None) for m in metrics] == [(1, 1), (1, 0), (2, 1), (3, 1)]
    versions = [tiny.flat(model_folder()), *(tiny.flat(out / "weights" / f"step_{n:06d}") for n in range(1, 5))]
    assert [torch.equal(*pair) for pair in itertools.pairwise(versions)] == [True, False, True, True]


@pytest.mark.parametrize("shard", [False, True])
def test_float16_keeps_a_tiny_gradient_and_lowers_its_scale_for_a_large_one(model_folder, tmp_path, shard):
    base, out = textbook.load(model_folder()), tmp_path / "out"
    records = [row | {"reward": i} for i, row in enumerate(textbook.make_records(base, [(7, [5, 12])]))]
    for row in records:  # on-policy, so that rounding takes no token across the clip
        row["logprobs"] = textbook.logprobs(base, row["input_ids"], row["temperature"]).tolist()
    for step, size in enumerate([1e-6, 1e3, 1e-6]):  # the textbook's advantages are plus and minus the root of 1/2
        tiny.write_rollouts(out, [row | {"advantages": (row["reward"] - 0.5) * 2**0.5 * size} for row in records], step)
    flags = [*SGD, "--model.dtype=float16", "--loss.kl_coef=0", "--train.shard", shard]
    for steps in (2, 3):
        tiny.script("train.py", tiny.write_config(tmp_path, model_folder()), *flags, "--steps", steps, ranks=1 + shard)
    norm = sum(g.square().sum() for g in textbook.gradient(base, base, records, 0).values()).sqrt().item()
    first, second, _ = metrics = tiny.read_metrics(out)
    assert first["grad_norm"] == approx(1e-6 * norm, rel=0.02) and second["grad_norm"] is None
    assert [m["skipped_updates"] for m in metrics] == [0, 1, 1]
    assert json.loads((out / "checkpoints/step_000003/progress.json").read_text())["loss_scale"] == approx(
        2 ** (11 + 2 / 25)
    )


def test_a_mismatch_without_lag_stops_a_run_on_vllm(model_folder, tmp_path):
    row = {"input_ids": [1, 2, 3], "advantages": 1.0, "logprobs": [0.0, -20.0, -20.0], "policy_version": 0}
    tiny.write_rollouts(tmp_path / "out", [row])
    result = tiny.script("train.py", tiny.write_config(tmp_path, model_folder()), "--infer.engine=vllm", check=False)
    assert result.returncode == 1 and "vLLM does not compute the trainer's model" in result.stdout
    assert not (tmp_path / "out/weights/step_000001").exists()


def test_fake_data_trains_under_accelerate_with_no_sampler_or_tokenizer(model_folder, tmp_path):
    shutil.copytree(model_folder(), tmp_path / "model", ignore=shutil.ignore_patterns("token*", "*.jinja"))
    (tmp_path / "run.toml").write_text(f'model.name = "{tmp_path / "model"}"\ninfer.max_new_tokens = 5')
    out = tmp_path / "out"
    flags = ["--data.fake", "--steps", "3", "--output_dir", out, "--model.dtype", "bfloat16"]
    launch = ["-m", "accelerate.commands.launch", "--num_processes", "1", "train.py", tmp_path / "run.toml", *flags]
    assert "step 3/3" in tiny.python(*launch).stdout

    metrics = tiny.read_metrics(out)
    assert [(m["step"], m["tokens"]) for m in metrics] == [(step, 8 * 8 * 5) for step in range(3)]
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("grad_norm")
    assert [event.value for event in events] == approx([m["grad_norm"] for m in metrics])
    assert json.loads((out / "config.json").read_text())["versions"]["torch"] == torch.__version__
    # Three steps of 1e-6 are far below what bfloat16 resolves. The master weights keep them.
    moved = textbook.load(out / "final").model.norm.weight - 1
    assert 1e-6 < moved.abs().max() < 4e-6


@pytest.mark.parametrize("shard", [False, True])
def test_a_step_with_nothing_to_learn_from_moves_nothing(model_folder, tmp_path, shard):
    tiny.write_rollouts(tmp_path / "out", [{"input_ids": [1, 2], "group_id": 0, "reward": r} for r in (1.0, 1.0, None)])
    flags = ["--steps", 1, "--loss.kl_coef", 0, "--train.shard", shard]
    tiny.script("train.py", tiny.write_config(tmp_path, model_folder()), *flags, ranks=2)
    (metrics,) = tiny.read_metrics(tmp_path / "out")
    assert [metrics[name] for name in ("loss", "grad_norm", "no_signal_frac", "kl")] == [0, 0, 1, None]
    assert metrics["entropy"] > 1 and metrics["update_kl"] < 1e-10
    before, after = (dict(textbook.load(f).named_parameters()) for f in (model_folder(), tmp_path / "out" / "final"))
    assert all(torch.equal(before[name], after[name]) for name in before)


def test_the_gradient_is_clipped(model_folder, tmp_path):
    records = write_steps(model_folder(), tmp_path / "out")[0]
    tiny.script("train.py", tiny.write_config(tmp_path, model_folder()), *SGD, "--steps=1", "--train.max_grad_norm=0.5")
    before, after = textbook.load(model_folder()), textbook.load(tmp_path / "out" / "final")
    gradient = textbook.gradient(before, textbook.load(model_folder()), records, kl_coef=0.1)
    norm = sum(g.square().sum() for g in gradient.values()).sqrt().item()
    assert norm > 1 and tiny.read_metrics(tmp_path / "out")[0]["grad_norm"] == approx(norm, rel=1e-4)
    found = {name: (p - after.get_parameter(name)).detach() / LR for name, p in before.named_parameters()}
    assert textbook.relative_error(found, {name: g * 0.5 / norm for name, g in gradient.items()}) < 1e-4


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 2, 2, 2, 2]), ("linear", [1, 2, 2, 4 / 3, 2 / 3]), ("cosine", [1, 2, 2, 1.5, 0.5])],
)
def test_the_rate_warms_up_and_decays(schedule, rates):
    config = Config(model={"name": "m"}, steps=5, train={"lr": 2, "warmup_steps": 2, "schedule": schedule})
    optimizer = torch.optim.SGD([weight := torch.zeros(1, requires_grad=True)])
    weight.grad = -torch.ones(1)
    for step, rate in enumerate(rates):
        assert utils.set_lr(optimizer, step, config.steps, config.train) == approx(rate)
        optimizer.step()
    assert weight.item() == approx(sum(rates))
