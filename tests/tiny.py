"""Tiny real architectures, a tokenizer for them, and ways to run the scripts."""

import contextlib
import copy
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, processors
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import forks

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
PIECES = ["<unk>", "<s>", "</s>", *"abcdefghijklmnopqrstuvwxyz .:?\n0123", "ab", "é"]
VOCAB, BOS, EOS = len(PIECES), 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ mood | default('') }}{% endif %}"
)

# Large initial weights: at the default scale a model barely reacts to its context, and a wrong position would pass.
COMMON = dict(vocab_size=VOCAB, initializer_range=0.3, bos_token_id=BOS, eos_token_id=EOS, pad_token_id=None)
SHAPE = dict(
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=512,
    attention_dropout=0.5,
)
ARCHITECTURES = {
    "gpt2": ("gpt2", dict(n_embd=32, n_layer=2, n_head=4, n_positions=512, resid_pdrop=0.5, attn_pdrop=0.5)),
    "llama": ("llama", SHAPE),
    "qwen3": ("qwen3", SHAPE | dict(head_dim=16, tie_word_embeddings=True)),
    "gemma2": (
        "gemma2",
        SHAPE
        | dict(head_dim=8, query_pre_attn_scalar=6, sliding_window=8)
        | dict(attn_logit_softcapping=3.0, final_logit_softcapping=4.0),
    ),
    "mistral": ("mistral", SHAPE | dict(sliding_window=8)),
    "phi": ("phi", SHAPE),  # a bias in the output layer
    "cohere": ("cohere", SHAPE | dict(logit_scale=0.5)),
    "granite": ("granite", SHAPE | dict(logits_scaling=2.0, attention_multiplier=0.3)),
    "qwen3_moe": ("qwen3_moe", SHAPE | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)),
    # These need their own forward.
    "mamba": ("mamba", dict(hidden_size=32, state_size=4, num_hidden_layers=2)),
    "bloom": ("bloom", dict(hidden_size=32, n_layer=2, n_head=4)),
    "dynamic_rope": ("llama", SHAPE | dict(rope_parameters=dict(rope_type="dynamic", factor=2.0, rope_theta=1e4))),
}
PLAIN = ["mamba", "bloom", "dynamic_rope"]
SHARED = [name for name in ARCHITECTURES if name not in PLAIN]

DELTA = SHAPE | dict(layer_types=["linear_attention", "full_attention"], head_dim=16, linear_conv_kernel_dim=4)
DELTA |= dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, shared_expert_intermediate_size=16)
LONG_ROPE = dict(
    rope_type="longrope", rope_theta=1e4, short_factor=[1.0, 1.1, 1.2, 1.3], long_factor=[2.0, 3.0, 5.0, 9.0]
)
# Each has a layer that does more than attend to all or to a window. tests/model/test_families.py runs them.
FAMILIES = {
    "qwen3_5": ("qwen3_5_text", DELTA),
    "qwen3_next": ("qwen3_next", DELTA | EXPERTS),
    "lfm2": ("lfm2", SHAPE | dict(layer_types=["conv", "full_attention"])),
    "mamba2": (
        "mamba2",
        dict(hidden_size=32, state_size=4, num_hidden_layers=2, num_heads=8, head_dim=8, n_groups=2, chunk_size=8),
    ),
    "falcon_h1": (  # Mamba-2 and attention side by side
        "falcon_h1",
        SHAPE
        | dict(mamba_d_ssm=32, mamba_n_heads=4, mamba_d_head=8, mamba_d_state=4, mamba_chunk_size=8)
        | dict(lm_head_multiplier=0.5, embedding_multiplier=2.0, key_multiplier=0.7, ssm_in_multiplier=0.6),
    ),
    "gpt_oss": ("gpt_oss", SHAPE | dict(head_dim=8, sliding_window=8, num_local_experts=4, num_experts_per_tok=2)),
    "llama4": (
        "llama4_text",
        SHAPE
        | dict(head_dim=8, intermediate_size_mlp=48, num_local_experts=4, attention_chunk_size=8)
        | dict(no_rope_layers=[1, 0], floor_scale=4, attn_scale=0.5),
    ),
    "phi3": ("phi3", SHAPE | dict(original_max_position_embeddings=16, rope_parameters=LONG_ROPE)),
}


def make_tokenizer(wrap="<s> $A"):
    backend = Tokenizer(BPE({piece: i for i, piece in enumerate(PIECES)}, [("a", "b")], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing(wrap, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    special = dict(bos_token="<s>", eos_token="</s>", pad_token="</s>", unk_token="<unk>")
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)


def save_model(architecture, folder):
    kind, settings = copy.deepcopy((ARCHITECTURES | FAMILIES)[architecture])
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **COMMON | settings)).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def zero_gradients(model):
    """As the trainer has them before a step."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.grad = torch.zeros_like(parameter)


def write_rollouts(output_dir, records, step=0, parts=1):
    """As another program would: plain pyarrow, its default types, no metadata. Rows are dealt out over the parts."""
    folder = Path(output_dir) / "rollouts" / f"step_{step:06d}"
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"part-{part:03d}-of-{parts:03d}.parquet" for part in range(parts)]
    names = list(dict.fromkeys(name for record in records for name in record))
    for part, path in enumerate(paths):
        pq.write_table(pa.table({name: [r.get(name) for r in records[part::parts]] for name in names}), path)
    return paths


def write_config(folder, model, prompts=("a cat", "the dog: ", "b", "why? so."), reward="count_a"):
    """A small run, rewarded for writing the letter a."""
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": p, "answer": "a"}) + "\n" for p in prompts))
    (folder / "rewards.py").write_text(
        "def count_a(completions, **_):\n    return [text.count('a') / 6 for text in completions]\n"
        "def by_step(prompts, trainer_state):\n"
        "    return [trainer_state.max_steps - trainer_state.global_step] * len(prompts)\n"
        "def quits(completions, **_):\n    import os; os._exit(0)\n"
    )
    (folder / "run.toml").write_text(
        f"""
        output_dir = "{folder / "out"}"
        steps = 3
        model = {{ name = "{model}", dtype = "float32" }}
        data.path = "{folder / "prompts.jsonl"}"
        rewards = [{{ name = "{folder / "rewards.py"}:{reward}" }}]
        infer = {{ prompts_per_step = 3, group_size = 4, max_new_tokens = 6, reward_pause = 0.01 }}
        train.lr = 0.01
        """
    )
    return str(folder / "run.toml")


def copy_checkout(folder):
    """The product's files."""
    others = "flatgrpo configs examples Makefile requirements.txt pyproject.toml README.md LICENSE"
    for path in [*ROOT.glob("*.py"), *(ROOT / name for name in others.split())]:
        folder.mkdir(exist_ok=True)
        (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)
    return folder


def bare_python(folder):
    """A Python with our libraries that knows nothing of this checkout."""
    venv.create(folder, symlinks=True)
    (next(folder.glob("lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin" / "python"


def python(*arguments, check=True, cwd=ROOT, executable=sys.executable, **environment):
    result = subprocess.run(
        [executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=240,
    )
    assert not check or result.returncode == 0, result.stdout
    return result


def script(*arguments, ranks=1, check=True, cwd=ROOT):
    """Run a script as `python` or torchrun would, without their seconds of imports."""
    return forks.finish(forks.start_ranks(ranks, *arguments, cwd=cwd), check)


def run(config, *flags, ranks=1, workers=1, check=True):
    """The trainer and the samplers, without run.py and its seconds of imports."""
    flags = [config, *flags, "--infer.workers", workers]
    samplers = [forks.start("infer.py", *flags, f"--worker={worker}") for worker in range(workers)]
    return forks.finish([*forks.start_ranks(ranks, "train.py", *flags), *samplers], check)


def read_metrics(output_dir):
    return [json.loads(line) for line in (Path(output_dir) / "metrics.jsonl").read_text().splitlines()]


def flat(folder):
    """All weights of a model folder as one vector."""
    return torch.cat([tensor.flatten() for _, tensor in sorted(stored(folder).items())])


def stored(folder):
    """The tensors of a model folder, in one file or in those of its index."""
    index = Path(folder) / "model.safetensors.index.json"
    files = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else ["model.safetensors"]
    return {name: tensor for file in files for name, tensor in load_file(Path(folder) / file).items()}


def script_of(process):
    """The name of the Python file that a psutil process runs, or None."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return next((Path(word).name for word in process.cmdline()[1:] if word.endswith(".py")), None)


def until(condition, seconds=120, pause=0.01):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)
