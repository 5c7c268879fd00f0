"""Weights that are written by layers, by several ranks, and behind the next step."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from flatgrpo.config import Config
from flatgrpo.model import export, loading, lora
from flatgrpo.model.source import ADAPTER_WEIGHTS
from flatgrpo.runs.run_dir import Progress, Version
from flatgrpo.trainer.checkpoint import WeightWriter
from flatgrpo.trainer.loading import MetaModel
from flatgrpo.trainer.policy import Policy

import forks
import pictured
import saved
import tiny

# Each write stands still until the loop has come to wait for it, and then gives a hasty update the time to land.
SLOW = """
import threading, time
from flatgrpo.trainer.checkpoint import WeightWriter as Writer
waiting, wait = threading.Event(), Writer.wait

def waits(self):
    if not self.last_write.done():
        waiting.set()
    wait(self)
    waiting.clear()

def slow(write):
    return lambda *arguments: (waiting.wait(), time.sleep(0.1), write(*arguments))

Writer.wait = waits
Writer._write_version, Writer._write_checkpoint = slow(Writer._write_version), slow(Writer._write_checkpoint)
"""


def trainer_with(tmp_path, code):
    (path := tmp_path / "changed.py").write_text(
        f"{code}\nimport runpy\nrunpy.run_path('train.py', run_name='__main__')"
    )
    return path


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def checkpointed(folder):
    index = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    dcp.load(
        tensors := {key: torch.empty(item.size) for key, item in index.items()}, checkpoint_id=folder, no_dist=True
    )
    return tensors


def save_transposed_experts(folder):
    """To store these, transformers asks the model for a parameter's shape."""
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1])
    text = tiny.COMMON | tiny.SHAPE | dict(head_dim=8, num_experts=4, moe_intermediate_size=12, rope_parameters=rope)
    tower = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32, patch_size=2)
    config = AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=tower)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tensors = {k: x.mT.contiguous() if ".experts." in k else x.clone() for k, x in tiny.stored(folder).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("by_layers", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe", "qwen3_next", "gpt_oss", "mamba", "llava", "qwen3_vl_moe"])
def test_a_version_is_what_save_pretrained_writes_even_in_the_midst_of_a_pass(
    model_folder, tmp_path, monkeypatch, kind, by_layers
):
    folder = tmp_path / "base"
    if kind == "llava":
        pictured.save(kind, folder)
    elif kind == "qwen3_vl_moe":
        save_transposed_experts(folder)
    else:
        folder = model_folder(kind)
    model, config = loading.load_weights(str(folder), torch.float32), Config(model={"name": "m"}, output_dir=tmp_path)
    if by_layers:
        monkeypatch.setattr(export, "LARGE", 0)
    writer = saved.writer(model, Version().next(), config)
    model.forward = lambda: writer.publish(now=True)
    torch.func.functional_call(model, {name: x.bfloat16() for name, x in model.named_parameters()})

    model.save_pretrained(expected := tmp_path / "expected")
    assert_equal(tiny.stored(found := tmp_path / "weights" / "latest"), tiny.stored(expected))
    assert (found / "config.json").read_text() == (expected / "config.json").read_text()
    assert (len(list(found.glob("*.safetensors"))) >= 4) == by_layers


def test_adapters_are_all_written_while_the_reference_has_them_switched_off(model_folder, tmp_path):
    config = Config(model={"name": model_folder()}, lora={"rank": 2}, output_dir=tmp_path)
    lora.add(model := loading.load_weights(model_folder(), torch.float32), config, torch.float32)
    writer = saved.writer(model, Version().next(), config)
    with lora.switched_off(model):
        writer.publish(now=True)
    model.save_pretrained(tmp_path / "expected")
    assert_equal(*(load_file(tmp_path / name / ADAPTER_WEIGHTS) for name in ("weights/latest", "expected")))


def test_sharded_ranks_each_write_some_layers_and_together_all_that_came_in(model_folder, tmp_path):
    base, out = shutil.copytree(model_folder("qwen3"), tmp_path / "base"), tmp_path / "out"
    before = {name: x.clone() for name, x in tiny.stored(base).items()}
    extra = {"lm_head.weight": before["model.embed_tokens.weight"].clone(), "mtp.weight": torch.ones(2)}
    save_file(before | extra, base / "model.safetensors", {"format": "pt"})
    noting = f"""
import os
from flatgrpo.model.export import Exporter
def noted(self, path, values, write=Exporter.write):
    with open(r"{tmp_path}/rank" + os.environ["RANK"], "a") as notes:
        print(path.name, file=notes)
    return write(self, path, values)
Exporter.write = noted
"""
    flags = [tiny.write_config(tmp_path, base), "--data.fake", "--steps=1", "--train.shard", "--model.dtype=bfloat16"]
    tiny.script(trainer_with(tmp_path, noting), *flags, ranks=3)

    trained = {key[6:]: x for key, x in checkpointed(out / "checkpoints/step_000001").items() if key[:6] == "model."}
    assert trained.keys() == before.keys() and not any(torch.equal(trained[name], before[name]) for name in before)
    assert_equal(tiny.stored(out / "weights/latest"), {name: x.bfloat16() for name, x in trained.items()})
    assert_equal(tiny.stored(out / "final"), trained | extra | {"lm_head.weight": trained["model.embed_tokens.weight"]})
    files = [set((tmp_path / f"rank{rank}").read_text().split()) for rank in range(3)]
    assert [len(own) for own in files] == [2, 1, 1] and len(set().union(*files)) == 4
    index = json.loads((out / "final/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in tiny.stored(out / "final").values())

    sampler = loading.load_weights(str(base), torch.bfloat16)
    assert saved.load(sampler, Version.read(out / "weights/latest"), Config(model={"name": str(base)}, output_dir=out))
    assert_equal(dict(sampler.named_parameters()), tiny.stored(out / "weights/latest"))


@pytest.mark.parametrize(("ranks", "more"), [(1, "--model.dtype=bfloat16"), (2, "--train.shard")])
def test_a_slow_writer_lets_the_next_step_run_and_still_writes_its_own_steps_values(
    model_folder, tmp_path, ranks, more
):
    flags = [tiny.write_config(tmp_path, model_folder()), "--data.fake", "--checkpoint.every=1", "--steps=2", more]
    tiny.script(trainer_with(tmp_path, SLOW), *flags, ranks=ranks)
    tiny.script("train.py", *flags, "--steps=1", "--infer.max_staleness=0", "--output_dir", tmp_path / "a", ranks=ranks)
    found, expected = tmp_path / "out", tmp_path / "a"
    assert_equal(*(tiny.stored(out / "weights/step_000001") for out in (found, expected)))
    assert_equal(*(checkpointed(out / "checkpoints/step_000001") for out in (found, expected)))
    first, second = tiny.read_metrics(found)
    assert first["time_write"] == 0 and min(second["time_write"], second["time_publish"]) >= 0.2
    assert Version.read(found / "weights/latest").number == 2 and len(os.listdir(found / "checkpoints")) == 2


@pytest.mark.parametrize("shard", [False, True])
def test_the_thread_writes_the_weights_after_an_update_that_is_still_queued(model_folder, tmp_path, device, shard):
    """On a GPU the thread copies on a stream of its own, so a copy that did not wait would be stale."""
    config = Config(model={"name": model_folder("qwen3")}, output_dir=tmp_path)
    (tmp_path / "metrics.jsonl").touch()

    def whole():
        return {name: (x.full_tensor() if shard else x).detach().cpu().clone() for name, x in model.named_parameters()}

    with saved.one_rank(device, tmp_path) as world:
        if shard:
            meta = MetaModel(config.model.name, torch.float32, {}, world)
            meta.shard(Policy(model := meta.model, torch.bfloat16).requires_grad_())
        else:
            model = loading.load_model(config.model.name, torch.float32, world.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        writer = WeightWriter(model, optimizer, Progress(Version().next()), torch.bfloat16, config, world)
        for parameter in model.parameters():
            parameter.grad = torch.full_like(parameter, 0.5)
        has_streams = device.type == "cuda" and not os.getenv("FAKE_CUDA")  # the simulated GPU queues nothing
        busy = torch.zeros((8192, 8192) if has_streams else (1, 1), device=device)
        for _ in range(50):
            busy = busy @ busy
        optimizer.step()
        writer.publish()
        writer.start_checkpoint()
        writer.wait()

        expected = {name: x - 0.5 for name, x in tiny.stored(config.model.name).items()}
        assert_equal(tiny.stored(tmp_path / "weights/latest"), {name: x.bfloat16() for name, x in expected.items()})
        optimizer.step()
        writer.restore()
        assert_equal(whole(), expected)


def test_a_write_that_fails_on_one_rank_stops_all_while_they_wait_for_rollouts(model_folder, tmp_path):
    tiny.write_rollouts(out := tmp_path / "out", [{"input_ids": [1, 2, 3], "advantages": 1.0}])
    cramped = (
        "import os, resource\nif os.environ['RANK'] == '1': resource.setrlimit(resource.RLIMIT_FSIZE, (9999,) * 2)"
    )
    flags = [tiny.write_config(tmp_path, model_folder()), "--train.shard", "--checkpoint.every=1"]
    for rank in forks.start_ranks(2, trainer_with(tmp_path, cramped), *flags):
        result = forks.finish([rank], check=False, seconds=60)
        assert result.returncode == 1
        assert result.stdout.splitlines()[-1].startswith(f"Cannot write {out / 'weights/step_000001'} (")
    assert not os.listdir(out / "weights") and not (out / "checkpoints").exists()
