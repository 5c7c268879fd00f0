"""Time whole GRPO steps of flatgrpo and of TRL's GRPOTrainer on the same work. Needs `pip install trl`.

    python benchmarks/versus_trl.py                       # all work, both models, 1 and 4 groups, staleness 0 and 1
    python benchmarks/versus_trl.py --quick --json FILE   # distilgpt2 alone, one step of one group each
    python benchmarks/versus_trl.py --search              # one step on each of TRL's settings, to find its best
    python benchmarks/versus_trl.py --models qwen3_5_text --work long --baseline unshared   # against our plain forward
    python benchmarks/versus_trl.py --models smolvlm --work image

The two run in turn, each in fresh processes, with the same model, prompts, hyperparameters, compute type and cores.
Each row is forced to the same length on both sides, and every advantage is non-zero. Without TRL, the baseline is a
plain generate-and-backward loop.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))
from helpers import tool_work

from examples import shapes

WORK = {  # tokens of a prompt, and of each completion in its group
    "long": (512, [64] * 8),
    "balanced": (128, [128] * 8),
    "ragged": (64, [16, 24, 32, 48, 64, 96, 160, 512]),
    "turns": (64, [32] * 8),  # in each of six turns; see helpers/tool_work.py
    "image": (88, [32] * 8),  # a question on one tile of 512 pixels, which is 64 of those tokens
}
SMOL = dict(vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9)
QWEN = dict(vocab_size=151936, hidden_size=1024, intermediate_size=3072, num_hidden_layers=28, num_attention_heads=16)
SHAPES = {  # random weights, in the shapes of SmolLM2-135M and Qwen3-0.6B
    "llama": SMOL | dict(num_key_value_heads=3, tie_word_embeddings=True),
    "qwen3": QWEN | dict(num_key_value_heads=8, head_dim=128, tie_word_embeddings=True),
}
# A sixth of Qwen3.5-0.8B: its widths, 4 of its 24 layers and that share of its vocabulary.
HYBRID = dict(vocab_size=41388, hidden_size=1024, intermediate_size=3584, num_hidden_layers=4, tie_word_embeddings=True)
HYBRID |= dict(num_attention_heads=8, num_key_value_heads=2, linear_num_key_heads=16, linear_num_value_heads=16)
SHAPES["qwen3_5_text"] = HYBRID | dict(head_dim=256)
SMOLVLM, ONE_TILE = "HuggingFaceTB/SmolVLM-256M-Instruct", dict(do_image_splitting=False, size={"longest_edge": 512})
LR, WORDS = 1e-6, 40000


def make_model(name, folder):
    """The model, with a tokenizer that has one word a token, so that prompts have exact lengths."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import (
        AutoConfig,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
        AutoProcessor,
        PreTrainedTokenizerFast,
        logging,
        set_seed,
    )

    logging.disable_progress_bar()
    set_seed(0)
    if name == "smolvlm":
        AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32").save_pretrained(folder)
        return AutoProcessor.from_pretrained(SMOLVLM, **ONE_TILE).save_pretrained(folder)
    if name in SHAPES:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SHAPES[name]))
    else:
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    end = model.config.eos_token_id = model.generation_config.eos_token_id = model.config.vocab_size - 1
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(end + 1)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"w{end}", pad_token=f"w{end}").save_pretrained(folder)


def with_tools(model):
    """A copy of the model whose tokenizer has a chat template, and a token that is a whole call."""
    if not (copy := model.with_name(f"{model.name}-tools")).exists():
        shutil.copytree(model, copy, ignore=shutil.ignore_patterns("*.safetensors"))
        (copy / "model.safetensors").symlink_to(model / "model.safetensors")
        saved = json.loads((copy / "tokenizer.json").read_text())
        words, (end,) = saved["model"]["vocab"], saved["added_tokens"]
        saved["added_tokens"] = []
        for number, token in enumerate([tool_work.CALL, tool_work.START, tool_work.END], end["id"] - 2):
            words[token] = words.pop(f"w{number}")
            saved["added_tokens"].append(end | {"id": number, "content": token, "special": token != tool_work.CALL})
        (copy / "tokenizer.json").write_text(json.dumps(saved))
        path = copy / "tokenizer_config.json"
        path.write_text(path.read_text().replace(end["content"], tool_work.END))
        (copy / "chat_template.jinja").write_text(tool_work.TEMPLATE)
    return copy


def unshared(model):
    """A copy of the model that fails our probe, by a setting that its own forward ignores."""
    if not (copy := model.with_name(f"{model.name}-unshared")).exists():
        shutil.copytree(model, copy)
        (copy / "config.json").write_text(
            json.dumps(json.loads((model / "config.json").read_text()) | {"logit_scale": 2})
        )
    return copy


def write_prompts(path, work, count):
    rng, rows = random.Random(0), []
    for number in range(count):
        if work == "image":
            shapes.draw(3, rng).save(file := path.with_name(f"{number}.png"))
            rows.append({"prompt": [{"role": "user", "content": shapes.QUESTION}], "image": str(file)})
        else:
            rows.append({"prompt": " ".join(f"w{rng.randrange(WORDS)}" for _ in range(WORK[work][0]))})
            if work == "turns":
                rows[-1]["prompt"] = [{"role": "user", "content": rows[-1]["prompt"]}]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def watch(command, out, finished, cap, **environment):
    """Run a command until `finished(lines of metrics.jsonl)`. Returns those, and the peak of its summed PSS in GB."""
    out.mkdir()
    peak, most_resident, lines = 0, 0, []
    with open(log := out.with_suffix(".log"), "w") as file:
        process = psutil.Popen(
            [sys.executable, *map(str, command)], env=os.environ | environment, stdout=file, stderr=file
        )
    try:
        while not finished(lines):
            time.sleep(0.25)
            ended = process.poll() is not None
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                resident = sum(member.memory_info().rss for member in family)
                if resident > 1.01 * most_resident:  # reading PSS takes time from the run, so only at a new peak
                    most_resident, peak = resident, max(peak, sum(member.memory_full_info().pss for member in family))
            with contextlib.suppress(FileNotFoundError):
                lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().split("\n")[:-1]]
            if peak > cap * 1e9 or (ended and not finished(lines)):
                raise RuntimeError(log.read_text()[-2000:] if ended else f"stopped at the memory cap of {cap} GB")
    finally:
        if process.poll() is None:
            family = process.children(recursive=True)
            process.kill()  # which run.py's children follow, without finishing a step
            psutil.wait_procs(family, 10)
        process.wait()
    return lines, peak / 1e9


def measure(model, work, groups, side, options, steps):
    """`side` is our staleness, or the baseline's settings."""
    prompt_len, lengths = WORK[work]
    model, turns = (with_tools(model), tool_work.TURNS) if work == "turns" else (model, 1)
    # The warm-up step is short. Where the work has a last row alone, so has the warm-up, which then compiles its pass.
    forced = [[4] * (len(lengths) - 1) + [4 + 4 * (lengths[-1] > lengths[-2])], lengths]
    # At staleness 1, the two sides overlap fully only from the third step on.
    warm_up = 2 if side == 1 else 1
    with tempfile.TemporaryDirectory() as name:
        out, prompts, config = (Path(name) / file for file in ("out", "prompts.jsonl", "run.toml"))
        write_prompts(prompts, work, 16 * groups)
        if isinstance(side, int):
            reward = f"{HERE}/helpers/forced_lengths.py:rank_in_group"
            config.write_text(
                f'output_dir = "{out}"\nmodel = {{ name = "{model}", dtype = "{options.dtype}" }}\n'
                f'data.path = "{prompts}"\nrewards = [{{ name = "{reward}" }}]\n'
                f"train = {{ lr = {LR}, segment_len = {options.segment_len} }}\n"
                f"loss.kl_coef = 0\n[infer]\nprompts_per_step = {groups}\n"
                f"batch_size = {8 * groups}\nmax_new_tokens = {max(lengths)}\nmax_staleness = {side}\n"
                + (f'[chat]\ntools = ["{HERE}/helpers/tool_work.py:fetch"]\n' if turns > 1 else "")
            )
            command = [HERE.parent / "run.py", config]
        else:
            job = dict(model=str(model), prompts=str(prompts), out=str(out), prompt_len=prompt_len, lengths=forced)
            job |= dict(
                settings=side, groups=groups, dtype=options.dtype, lr=LR, baseline=options.baseline, turns=turns
            )
            command = [HERE / "helpers/baselines.py", json.dumps(job)]
        environment = dict(
            FORCED_LENGTHS=json.dumps(forced), FORCED_TURNS=str(turns), HF_DATASETS_CACHE=f"{name}/cache"
        )
        lines, peak = watch(
            command, out, lambda lines: len(lines) >= warm_up + steps, options.memory_cap, **environment
        )
    timed, tokens = lines[warm_up : warm_up + steps], groups * sum(lengths) * turns
    assert all(line["tokens"] == line.get("scored_tokens", tokens) == tokens for line in timed), timed

    def median(*names):
        return statistics.median(sum(line.get(name, 0) for name in names) for line in timed)

    seconds = [line["time_step"] for line in timed]
    cells = [
        f"{median('time_step'):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})",
        f"{tokens / median('time_step'):.0f}",
    ]
    cells += [f"{median(name):.1f} s" for name in ("time_generate", "time_train")]
    cells += [f"{median('time_publish', 'time_load', 'time_read'):.2f} s", f"{peak:.1f} GB"]
    return median("time_step"), cells, peak


def settings(micro_batch, continuous):
    return dict(per_device_train_batch_size=micro_batch, use_transformers_continuous_batching=continuous)


def main():
    gpu = subprocess.run([sys.executable, "-c", "import torch; exit(torch.cuda.is_available())"]).returncode == 1
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--search", action="store_true")
    parser.add_argument("--json", type=Path, help="write the first model's speed-ups, and its worst memory ratio")
    parser.add_argument("--models", nargs="+", choices=["distilgpt2", "smolvlm", *SHAPES])
    parser.add_argument("--work", nargs="+", choices=WORK, default=["long", "balanced", "ragged", "turns"])
    parser.add_argument("--staleness", nargs="*", type=int, choices=[0, 1])
    parser.add_argument("--groups", nargs="+", type=int, help="groups of 8 in a step")
    parser.add_argument("--steps", type=int, help="to time")
    parser.add_argument("--segment-len", type=int, default=2048, help="our train.segment_len")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16" if gpu else "float32")
    parser.add_argument("--micro-batch", type=int, default=8 if gpu else 1, help="the baseline's")
    parser.add_argument("--continuous", action=argparse.BooleanOptionalAction, help="TRL's continuous batching")
    parser.add_argument(
        "--baseline",
        choices=["trl", "plain", "unshared"],
        default="trl" if importlib.util.find_spec("trl") else "plain",
    )
    parser.add_argument("--memory-cap", type=float, default=psutil.virtual_memory().total / 2e9, help="in GB")
    options = parser.parse_args()
    names = options.models or (["qwen3"] if gpu else ["distilgpt2"] if options.quick else ["distilgpt2", "llama"])
    staleness = options.staleness if options.staleness is not None else [0] if options.quick else [0, 1]
    if options.quick and options.baseline == "plain" and "--baseline" not in sys.argv:
        sys.exit("TRL is not installed. Run `pip install trl`, or ask for --baseline plain.")
    brief, ratios = options.quick or options.search, {}
    steps, sizes = options.steps or (1 if brief else 3), options.groups or ([8] if gpu else [1] if brief else [1, 4])

    print("| model | groups | work | trainer | step | tokens/s | generate | train | hand-over | memory | speed-up |")
    print("|---" * 11 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name, groups, work in itertools.product(names, sizes, options.work):
            if not (model := Path(folder) / name).exists():
                subprocess.run([sys.executable, __file__, "--make-model", name, model], check=True)

            def show(trainer, cells, speed_up=""):
                print("| " + " | ".join([name, str(groups), work, trainer, *cells, speed_up]) + " |", flush=True)  # noqa: B023

            if work == "turns" and (options.baseline == "plain" or options.search):
                continue  # the plain loop has no tools, and TRL's continuous batching cannot be made to call one
            if options.search:  # generating and training are timed apart, so each run tries a choice for both
                for choice in [(1, False), (4, True), (8, False)]:
                    try:
                        show(str(choice), measure(model, work, groups, settings(*choice), options, steps)[1])
                    except RuntimeError as error:
                        show(str(choice), [str(error).strip().splitlines()[-1]])
                continue
            helps = not gpu and work in ("long", "ragged")  # by --search
            chosen = settings(
                options.micro_batch, helps if options.continuous is None or work == "turns" else options.continuous
            )
            if options.baseline == "unshared":
                theirs, cells, their_peak = measure(unshared(model), work, groups, 0, options, steps)
            else:
                theirs, cells, their_peak = measure(model, work, groups, chosen, options, steps)
            show({"trl": "TRL", "plain": "plain loop", "unshared": "our plain forward"}[options.baseline], cells)
            for lag in staleness:
                ours, cells, peak = measure(model, work, groups, lag, options, steps)
                show(f"ours, staleness {lag}", cells, f"{theirs / ours:.2f}x")
                if lag == 0 and work not in ratios:
                    ratios[work] = round(theirs / ours, 2)
                    ratios["memory"] = max(ratios.get("memory", 0), round(peak / their_peak, 2))
    if options.json:
        options.json.write_text(json.dumps(ratios) + "\n")


if __name__ == "__main__":
    make_model(*sys.argv[2:]) if sys.argv[1:2] == ["--make-model"] else main()
