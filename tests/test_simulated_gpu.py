"""What only the simulated GPU can show: counts, other cards, and whole recipes. See fakecuda/."""

import json
import os
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from flatgrpo.config import Config
from flatgrpo.engine import model_runner
from flatgrpo.model import layers, lm_head, loading
from flatgrpo.trainer.policy import Policy

import decode
import forks
import stepping
import textbook
import tiny

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not os.getenv("FAKE_CUDA"), reason="needs the simulated GPU")]
CUDA = torch.device("cuda")


@pytest.fixture
def gpu():
    import fakecuda

    fakecuda.seen.clear()
    return fakecuda


def test_an_evaluation_of_gsm8ks_size_takes_under_a_hundred_prefills(model_folder, monkeypatch):
    """1,319 prompts of about 90 tokens through 128 slots. Rows are short, but as ragged as real ones."""
    engine = decode.engine(loading.load_model(model_folder(), torch.float32, CUDA), batch_size=128, compile=False)
    engine.end_tokens, passes, rng = set(), [], random.Random(0)
    real = engine.runner.prefill
    monkeypatch.setattr(engine.runner, "prefill", lambda: passes.append(bool(engine.runner.chunks)) or real())
    monkeypatch.setattr(engine.runner, "forward", lambda batch: torch.zeros(len(batch[0]), tiny.VOCAB, device=CUDA))
    prompts = [rng.choices(range(3, tiny.VOCAB), k=rng.randint(50, 130)) for _ in range(1319)]
    decode.sample(engine, prompts, room=[rng.randint(20, 100) for _ in prompts], group_size=1, max_new_tokens=100)
    print(f"{sum(passes)} prefill passes")
    assert sum(passes) <= 100 and engine.take_metrics()["slot_use"] > 0.8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_update_waits_for_the_device_once_however_many_chunks_and_passes(model_folder, gpu, monkeypatch, dtype):
    monkeypatch.setitem(lm_head.CHUNK_LOGITS, "cuda", 4 * tiny.VOCAB)
    folder, config = model_folder("qwen3"), Config(model={"name": "m"}, train={"segment_len": 24})
    policy = Policy(loading.load_model(folder, torch.float32, CUDA), dtype)
    tiny.zero_gradients(policy)
    batch = stepping.read(textbook.make_records(textbook.load(folder), [(9, [20, 7, 12])] * 2), config, CUDA)
    stepping.score_frozen(policy, None, batch, config)
    gpu.seen.clear()
    before = gpu.syncs()
    stepping.add_gradient(policy, batch, config)
    assert gpu.syncs() - before == 1 and not gpu.seen["sdpa math"]


def test_a_bucket_that_cannot_be_captured_costs_only_its_own_graph(tmp_path, gpu, monkeypatch, capsys):
    """On an A100, many rows make the experts read their offsets on the host."""
    monkeypatch.setenv("FAKE_CUDA", "a100")
    shape = tiny.COMMON | tiny.ARCHITECTURES["qwen3_moe"][1] | dict(moe_intermediate_size=16384, num_hidden_layers=1)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **shape)).save_pretrained(
        folder := str(tmp_path)
    )
    engine = decode.engine(loading.load_model(folder, torch.float32, CUDA), batch_size=128)
    engine.end_tokens = set()
    requests = decode.sample(engine, [[3, 4]], room=[[3] * 126 + [6] * 2], group_size=128, max_new_tokens=6)
    decode.check(folder, requests[-3:], 1e-3)
    eager = {shape[0]: graph == engine.runner.forward for shape, graph in engine.cache.graphs.items()}
    assert eager == {128: True, model_runner.FEWEST_ROWS: False} and gpu.seen["replays"]
    assert "of 128 rows" in capsys.readouterr().out


def test_fused_projections_take_new_weights(model_folder, tmp_path):
    model = loading.load_model(folder := model_folder(), torch.float32, CUDA)
    layers.for_decoding(model)
    assert len({module.fused[0] for module in model.modules() if hasattr(module, "fused")}) == 2 * 2
    engine = decode.engine(model)
    textbook.nudged(folder).save_pretrained(tmp_path)
    decode.check(folder, decode.sample(engine, [[3, 4]], group_size=2, max_new_tokens=4), 1e-3)
    engine.load_weights(tmp_path)
    decode.check(str(tmp_path), decode.sample(engine, [[3, 4]], group_size=2, max_new_tokens=4), 1e-3)


def on_gpus(config, *flags, ranks=1, card="h100"):
    """The ranks have a GPU each, and the sampler shares the first."""
    visible = ",".join(map(str, range(ranks)))
    trainer = forks.start_ranks(ranks, "train.py", config, *flags, CUDA_VISIBLE_DEVICES=visible, FAKE_CUDA=card)
    sampler = forks.start("infer.py", config, *flags, CUDA_VISIBLE_DEVICES="0", FAKE_CUDA=card)
    return forks.finish([*trainer, sampler]).stdout


@pytest.mark.parametrize(
    ("recipe", "card", "flags", "mismatch"),
    [
        ("qlora", "t4", [], 1e-4),
        ("gsm8k", "a100", [], 1e-2),
        ("gsm8k", "h100", ["--train.ranks", 2, "--train.shard"], 1e-2),
    ],
)
def test_a_recipe_takes_two_steps_and_resumes(model_folder, tmp_path, recipe, card, flags, mismatch):
    tiny.write_config(tmp_path, model_folder("qwen3"))
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"question": f"why {i}?", "answer": "1"}) + "\n" for i in range(4)))
    (tmp_path / "spread.py").write_text("def spread(completion_ids, **_): return [sum(x) for x in completion_ids]")
    flags = [
        *flags,
        "--output_dir",
        tmp_path / "out",
        "--model.name",
        model_folder("qwen3"),
        "--infer.max_new_tokens",
        6,
    ]
    flags += ["--infer.prompts_per_step", 2, "--infer.group_size", 3, "--infer.cache_gb", 0.01]
    flags += ["--rewards", json.dumps([{"name": f"{tmp_path}/spread.py:spread"}])]
    for section in ("data", "eval"):
        flags += [f"--{section}.path", rows, f"--{section}.subset", ""]
    for steps in (2, 3):
        printed = on_gpus(
            f"configs/{recipe}.toml", *flags, "--steps", steps, ranks=1 + ("--train.shard" in flags), card=card
        )
        assert "failed" not in printed and "warning" not in printed, printed
    metrics = tiny.read_metrics(tmp_path / "out")
    assert "x cuda, resuming after step 2" in printed and len(metrics) == 3
    assert all(x["grad_norm"] > 0 and (x["mismatch_kl_no_lag"] or 0) < mismatch for x in metrics)


def test_two_whole_ranks_take_the_step_of_one_on_a_cpu(model_folder, tmp_path):
    config = tiny.write_config(tmp_path, model_folder())
    flags = ["--steps", 1, "--train.optimizer", "sgd", "--infer.cache_gb", 0.01]
    on_gpus(config, *flags, ranks=2)
    tiny.run(config, *flags, "--output_dir", tmp_path / "cpu")
    assert torch.allclose(tiny.flat(tmp_path / "out/final"), tiny.flat(tmp_path / "cpu/final"), atol=1e-5)
