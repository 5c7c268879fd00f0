"""Compare the memory that `run.py --check` prints with the peaks of real runs, or print it for the recipes.

    python benchmarks/memory.py --quick       # four runs
    python benchmarks/memory.py               # all, or those named with --only; takes settings too
    python benchmarks/memory.py --recipes     # runs nothing, and needs no GPU

Each run is two steps of run.py, on random weights, so completions are as long as they may be. On a CPU the measure is
each side's peak resident size. On a GPU it is the most that both take of it, so nothing else should be using it.
"""

import argparse
import contextlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "benchmarks")]

import psutil
import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from versus_trl import SHAPES

from flatgrpo import preview
from flatgrpo.config import load_config
from flatgrpo.memory import Budget, Sizing, total
from flatgrpo.task import Task

LIMIT = 0.25
NARROW = dict(vocab_size=16000, hidden_size=256, intermediate_size=896, num_attention_heads=4, tie_word_embeddings=True)
EXPERTS = dict(num_experts=16, num_experts_per_tok=4, moe_intermediate_size=192, num_hidden_layers=8)
DELTA = dict(linear_num_key_heads=4, linear_num_value_heads=4, num_key_value_heads=1, num_hidden_layers=8)
MODELS = {  # the first three have real widths
    "gpt2": ("gpt2", dict(n_layer=6)),
    "llama": ("llama", SHAPES["llama"] | dict(num_hidden_layers=12)),
    "qwen3": ("qwen3", SHAPES["qwen3"] | dict(num_hidden_layers=3, vocab_size=32000, dtype="bfloat16")),
    "hybrid": ("qwen3_5_text", NARROW | DELTA),
    "gemma2": ("gemma2", NARROW | dict(num_hidden_layers=12, head_dim=64, num_key_value_heads=2)),
    "mistral": ("mistral", NARROW | dict(num_hidden_layers=20, num_key_value_heads=4)),
    "experts": ("qwen3_moe", NARROW | EXPERTS),
}
COMMON = "--steps 2 --infer.prompts_per_step 3 --infer.group_size 4 --infer.max_new_tokens 128 --infer.compile false"
COMMON += " --infer.max_staleness 0"  # so that the sampler takes up new weights
CASES = {  # the model, its prompts' mean length, and the flags
    "full, long pass": ("llama", 64, "--loss.kl_coef 0"),
    "full, short pass": ("gpt2", 64, "--train.segment_len 256 --infer.prompts_per_step 1"),
    "LoRA, long pass": ("qwen3", 64, "--lora.rank 16 --lora.merge false"),
    "LoRA, short pass": ("gemma2", 64, "--lora.rank 16 --train.segment_len 256 --infer.prompts_per_step 1"),
    "LoRA, many layers": ("mistral", 64, "--lora.rank 16"),
    "long prompts": ("mistral", 2000, "--train.segment_len 512 --infer.prompts_per_step 1 --infer.max_new_tokens 64"),
    "capped attention": ("gemma2", 300, "--infer.prompts_per_step 2 --loss.kl_coef 0"),
    "many rows": ("mistral", 16, "--train.segment_len auto --infer.group_size 32 --infer.max_new_tokens 32"),
    "recurrent layers": ("hybrid", 64, "--infer.prompts_per_step 2 --loss.kl_coef 0 --train.optimizer sgd"),
    "experts": ("experts", 64, "--loss.kl_coef 0"),
    "sharded": ("mistral", 64, "--train.ranks 2 --train.shard true --infer.prompts_per_step 2"),
}

GRANITE = dict(vocab_size=49159, hidden_size=4096, intermediate_size=12800, num_hidden_layers=40)
GRANITE |= dict(tie_word_embeddings=True)
QWEN_8B = dict(vocab_size=151936, hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, head_dim=128)
REAL = {
    "Qwen/Qwen3-0.6B": ("qwen3", SHAPES["qwen3"]),
    "Qwen/Qwen3-1.7B": ("qwen3", SHAPES["qwen3"] | dict(hidden_size=2048, intermediate_size=6144)),
    "Qwen/Qwen3-8B": ("qwen3", QWEN_8B | dict(num_attention_heads=32, num_key_value_heads=8)),
    "ibm-granite/granite-3.3-8b-instruct": ("granite", GRANITE | dict(num_attention_heads=32, num_key_value_heads=8)),
}
GSM8K = dict(bfloat16=True, prompt_tokens=100, longest_prompt=200)
SHARDED = "configs/gsm8k.toml --model.name Qwen/Qwen3-8B --train.shard true"
RECIPES = {  # the command's arguments, and the machine: a GPU of "16 GB" has 16 GiB, less what its driver keeps
    "configs/gsm8k.toml on 24 GB": ("configs/gsm8k.toml", dict(gpus=1, gpu_gb=25, host_gb=32)),
    "a 16 GB GPU": ("configs/qlora.toml", dict(gpus=1, gpu_gb=16.8, host_gb=32)),
    "one 80 GB GPU": ("configs/gsm8k.toml --model.name Qwen/Qwen3-1.7B", dict(gpus=1, gpu_gb=84, host_gb=64)),
    "8 GPUs": (f"{SHARDED} --train.ranks 6 --infer.workers 2", dict(gpus=8, gpu_gb=84, host_gb=512)),
    "two nodes": (f"{SHARDED} --train.ranks 12 --infer.workers 4", dict(gpus=16, gpu_gb=84, host_gb=512, nodes=2)),
}


def show_recipes(folder):
    for title, (arguments, machine) in RECIPES.items():
        path, *flags = arguments.split()
        config = load_config([str(ROOT / path), *flags])
        kind, shape = REAL[name := config.model.name]
        config.model.name = str(folder / name)
        AutoConfig.for_model(kind, **shape, dtype="bfloat16").save_pretrained(config.model.name)
        print(f"{title}: {arguments}\n{Budget(config, Sizing(**GSM8K | machine)).report()}\n", flush=True)


def save_model(name, folder):
    kind, shape = MODELS[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape))
    end = model.config.eos_token_id = model.generation_config.eos_token_id = model.config.vocab_size - 1
    model.save_pretrained(folder)
    words = Tokenizer(WordLevel({f"w{i}": i for i in range(end + 1)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"w{end}", pad_token=f"w{end}").save_pretrained(folder)


def write_run(folder, model, prompt_len):
    """Returns the config file. No advantage is zero, so no row is skipped."""
    rng, config = random.Random(0), folder / "run.toml"
    lengths = [rng.randint(prompt_len * 3 // 4, prompt_len * 5 // 4) for _ in range(16)]
    rows = [{"prompt": " ".join(f"w{rng.randrange(100)}" for _ in range(length))} for length in lengths]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text("def place(completions, **_):\n    return [*map(float, range(len(completions)))]")
    config.write_text(
        f'output_dir = "{folder}/out"\nmodel.name = "{model}"\ndata.path = "{folder}/prompts.jsonl"\n'
        f'rewards = [{{ name = "{folder}/reward.py:place" }}]\n'
    )
    return config


def compare(arguments):
    """Run run.py. Returns, for each side or for the GPU, the estimate and the peak in bytes."""
    config = load_config(arguments)
    sizing = Sizing.find(config, preview.prompt_lengths(Task(config, check_prompts=False)))
    budget, gpu, peaks = Budget(config, sizing), sizing.gpus > 0, {}
    free = torch.cuda.mem_get_info()[0] if gpu else 0
    with tempfile.TemporaryFile("w+") as log:
        launcher = psutil.Popen([sys.executable, ROOT / "run.py", *arguments], stdout=log, stderr=subprocess.STDOUT)
        try:
            while launcher.poll() is None:
                time.sleep(0.02 if gpu else 0.2)
                with contextlib.suppress(psutil.Error, OSError, TypeError):  # one may end while we look
                    for side, size in (
                        {"gpu": free - torch.cuda.mem_get_info()[0]}.items() if gpu else resident(launcher)
                    ):
                        peaks[side] = max(peaks.get(side, 0), size)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                launcher.kill()
        log.seek(0)
        assert launcher.wait() == 0, log.read()[-2000:]
    if gpu:
        return {"GPU": (budget.places()["a shared GPU"].needed, peaks["gpu"])}
    return {side: (total(getattr(budget, side)), peaks[side]) for side in ("trainer", "sampler")}


def resident(launcher):
    for process in launcher.children(recursive=True):
        script = Path(process.cmdline()[1]).name if len(process.cmdline()) > 2 else ""
        script = Path(process.cmdline()[2]).name if script == "-u" else script  # as torchrun starts a rank
        if side := {"train.py": "trainer", "infer.py": "sampler"}.get(script):
            yield side, 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="RUN", help=f"of: {'; '.join(CASES)}")
    parser.add_argument("--recipes", action="store_true")
    (options, overrides), worst = parser.parse_known_args(), 0.0
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as root:
        if options.recipes:
            return show_recipes(Path(root))
        print("| run | model | of | estimate, GB | peak, GB | error |\n" + "|---" * 6 + "|")
        for case in options.only or list(CASES)[: 4 if options.quick else None]:
            name, prompt_len, flags = CASES[case]
            if "--train.ranks" in flags and torch.cuda.is_available():  # it has one GPU
                continue
            if not (model := Path(root) / name).exists():
                save_model(name, model)
            with tempfile.TemporaryDirectory() as folder:
                config = write_run(Path(folder), model, prompt_len)
                found = compare([str(config), *f"{COMMON} {flags}".split(), *overrides])
            for side, (expected, peak) in found.items():
                worst = max(worst, abs(error := expected / peak - 1))
                print(
                    f"| {case} | {name} | {side} | {expected / 1e9:.2f} | {peak / 1e9:.2f} | {error:+.0%} |", flush=True
                )
    print(f"\nThe largest error is {worst:.0%}, and the target is {LIMIT:.0%}.")
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
