"""Time sampling by flatgrpo, HF's `generate` and `generate_batch`, and llama.cpp, on the same rows and cores.

    python benchmarks/decoding.py                       # medians of three, longer rows too, and ragged rows
    python benchmarks/decoding.py --quick --json FILE   # one run each; FILE gets our speed over each peer's
    python benchmarks/decoding.py --search              # each peer's settings, to find its best

The rows are 4 prompts x 8 samples at SmolLM2-135M's shape in float32, and then one row alone. On a GPU they are 32 x 8
at Qwen3-0.6B's shape in bfloat16, without llama.cpp. Weights are random and no row ends early. The sides take turns.
Speeds and ratios count prefill, but not loading, warm-up or compiling. The one-row ratio is of our compiled pass.

- `generate` draws at temperature 1 with no top-k, on its dynamic cache. It has no setting that shares a prompt, so the
  full run also shows it with each prompt prefilled once and the cache repeated by hand.
- `generate_batch` draws the same way, and forks each group from one request (`num_return_sequences`), so it prefills a
  prompt once. It is timed from its first request to its last token, without starting and stopping its manager.
- llama.cpp is `llama-batched-bench`, if that is on PATH (conda-forge's llama.cpp has it), with torch's thread count and
  float32 weights and cache. It does not sample: it feeds random tokens, so it skips the softmax and draw that the rest
  pay for. It can share one prompt (-pps) but not four. So its decoding is that of all rows after one shared prompt, in
  one pass fewer than the new tokens, as ours is. Its prefill is that of four prompts, together or in turn, whichever is
  faster. Each row has its own cache, which beat a unified one (-kvu). Flash attention is off: it was slower, and it
  rounds keys and values to float16.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
import warnings
from functools import cache, partial
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

sys.path.insert(0, str(Path(__file__).parent.parent))
from helpers import llama_bench
from versus_trl import WORDS, WORK, make_model

from flatgrpo.config import CompactionConfig, InferConfig, ModelConfig
from flatgrpo.engine import Request, SamplingParams, draw_uniforms, make_engine
from flatgrpo.model import loading

CUDA = torch.cuda.is_available()
SHAPE, DTYPE, GROUPS = ("qwen3", "bfloat16", 32) if CUDA else ("llama", "float32", 4)
GROUP, PROMPT, NEW, LONGER, SLOTS = 8, 128, 64, 192, 16
PLAIN = dict(do_sample=True, temperature=1.0, top_k=0, top_p=1.0)
SETTINGS = {  # what --search tries; the first of each is the one in use
    "generate": ["dynamic", "static"],  # its cache
    # The tokens of a page, the most tokens in a pass, and whether a group is forked from one request.
    "generate_batch": [(32, 1024, True), (8, 512, True), (128, 512, True), (32, 256, False)],
    "llama_cpp": ["-fa off", "-fa on", "-fa off -kvu", "-fa on -kvu", "-fa off -ub 16", "-fa off -t 1"],
}


def now():
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def make_prompts(count, length):
    return torch.randint(WORDS, (count, length), generator=torch.Generator().manual_seed(0)).tolist()


@cache
def our_model(folder):
    return loading.load_for_sampling(ModelConfig(name=folder, dtype=DTYPE)), AutoTokenizer.from_pretrained(folder)


@cache
def our_engine(folder, compiled, batch_size):
    engine = make_engine(*our_model(folder), InferConfig(batch_size=batch_size, compile=compiled), CompactionConfig())
    engine.end_tokens = set()
    return engine


@cache
def hf_model(folder):
    """A copy of its own, without our attention and layers, and with no end token."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, DTYPE)).to("cuda" if CUDA else "cpu")
    model.config.eos_token_id, model.generation_config = None, GenerationConfig()
    return model


# Each side returns its whole seconds, and those after the first tokens if it can tell.


def ours(folder, compiled, prompts, group, new, batch_size=None, lengths=None):
    engine, lengths = our_engine(folder, compiled, batch_size or group * len(prompts)), lengths or [new] * group
    start, requests = now(), []
    for seed, prompt in enumerate(prompts):
        for uniforms, length in zip(draw_uniforms([seed], group, new), lengths, strict=True):
            requests.append(Request(prompt, SamplingParams(), uniforms[:length]))
            engine.submit(requests[-1])
    engine.step()  # the prefill
    first = now()
    while engine.busy:
        engine.step()
    end = now()
    assert [len(request.ids) for request in requests] == lengths * len(prompts)
    return end - start, end - first


@torch.inference_mode()
def generate(folder, kind, prompts, group, new):
    model, firsts = hf_model(folder), []
    ids = torch.tensor(prompts, device=model.device)
    options = dict(logits_processor=[lambda _, scores: (firsts or firsts.append(now()), scores)[1]])
    start = now()
    if kind == "shared":
        options["past_key_values"] = shared = transformers.DynamicCache()
        model(ids[:, :-1], past_key_values=shared, logits_to_keep=1)
        shared.batch_repeat_interleave(group)
    elif kind == "static":
        options["cache_implementation"] = kind
    ids = ids.repeat_interleave(group, 0)
    rows = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **PLAIN, **options)
    end = now()
    assert rows.shape == (len(ids), ids.shape[1] + new)
    return end - start, end - firsts[0]


def generate_batch(folder, choice, prompts, group, new):
    (page, batch_tokens, fork), rows, model = choice, group * len(prompts), hf_model(folder)
    pages = rows * (2 + (len(prompts[0]) + new) // page)  # by default its cache takes most of the memory
    batching = transformers.ContinuousBatchingConfig(page_size=page, num_blocks=pages, max_batch_tokens=batch_tokens)
    config = GenerationConfig(max_new_tokens=new, eos_token_id=-1, num_return_sequences=group if fork else 1, **PLAIN)
    inputs = prompts if fork else [prompt for prompt in prompts for _ in range(group)]
    outputs = model.generate_batch(inputs, config, batching).values()
    assert [len(output.generated_tokens) for output in outputs] == [new] * rows
    return max(output.lifespan[1] for output in outputs) - min(output.created_time for output in outputs), None


def llama_cpp(folder, flags, prompts, group, new):
    if not (path := Path(folder) / "model.gguf").exists():
        llama_bench.write_gguf(hf_model(folder), path)
    run = partial(llama_bench.run, path, flags, prompt_len=len(prompts[0]))
    prefill, decode = run(rows=group * len(prompts), passes=new - 1, shared=group > 1)
    if len(prompts) > 1:
        prefill = min(prefill * len(prompts), run(rows=len(prompts), passes=1, shared=False)[0])
    return prefill + decode, decode


def peers(folder):
    """For each peer that is installed, a side for each of its settings."""
    found = {generate: True, generate_batch: hasattr(transformers, "ContinuousBatchingConfig")}
    found[llama_cpp] = llama_bench.PROGRAM and not CUDA
    return {
        side.__name__: {choice: partial(side, folder, choice) for choice in SETTINGS[side.__name__]}
        for side in filter(found.get, found)
    }


def line(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(title, *columns):
    print(f"\n{title}\n")
    line(*columns)
    line(*["---"] * len(columns))


def compare(sides, groups, group, new, repeats):
    """Run the sides in turn and print a table. Returns the speed of the first over that of each."""
    prompts, runs, rows = make_prompts(groups, PROMPT), {name: [] for name in sides}, groups * group
    for side in sides.values():
        if CUDA:  # graphs are captured for each shape
            side(prompts, group, new)
        elif side.func is not llama_cpp:  # which warms itself up
            side([prompt[:8] for prompt in prompts], group, 3)
    for _ in range(repeats):
        for name, side in sides.items():
            runs[name].append(side(prompts, group, new))
    title = f"{groups} x {group} rows, {PROMPT} prompt tokens, {new} new tokens"
    table(title, "sampler", "seconds", "tokens/s", "decoding alone, tokens/s", "our speed over it")
    medians, ratios = [], {}
    for name, timings in runs.items():
        whole, alone = zip(*timings, strict=True)
        medians.append(seconds := statistics.median(whole))
        ratios[name] = round(seconds / medians[0], 2)
        spread = f" ({min(whole):.2f} to {max(whole):.2f})" if repeats > 1 else ""
        decode = f"{rows * (new - 1) / statistics.median(alone):.1f}" if alone[0] else ""
        line(name, f"{seconds:.2f}{spread}", f"{rows * new / seconds:.1f}", decode, f"{ratios[name]:.2f}x")
    return ratios


def ragged(folder):
    (prompt_len, lengths), groups = WORK["ragged"], 8
    lengths = [length // 4 for length in lengths]
    seconds, _ = ours(folder, "auto", make_prompts(groups, prompt_len), len(lengths), max(lengths), SLOTS, lengths)
    counts = our_engine(folder, "auto", SLOTS).take_metrics()
    needs = [length - 1 for length in lengths] * groups  # prefill gives one token
    fewest = max(*needs, -(-sum(needs) // SLOTS))
    batches = sum(max(needs[at : at + SLOTS]) for at in range(0, len(needs), SLOTS))
    title = f"{groups} groups of lengths {lengths} through {SLOTS} batch slots"
    table(title, "schedule", "decoding passes", "slots in use", "prefill tokens", "seconds")
    line("ours", counts["decode_passes"], f"{counts['slot_use']:.0%}", counts["prefill_tokens"], f"{seconds:.2f}")
    for name, passes in {"lower bound, with lengths known in advance": fewest, "whole batches": batches}.items():
        line(name, passes, f"{sum(needs) / passes / SLOTS:.0%}", groups * prompt_len, "")


def search(folder):
    sides = {f"{name} {choice}": side for name, each in peers(folder).items() for choice, side in each.items()}
    compare({"ours": partial(ours, folder, "auto")} | sides, GROUPS, GROUP, NEW, 1)
    if lone := {name: side for name, side in sides.items() if side.func is llama_cpp}:
        compare({"ours, eager": partial(ours, folder, False)} | lone, 1, 1, NEW, 1)


def measure(folder, quick):
    best = {name: next(iter(each.values())) for name, each in peers(folder).items()}
    sides, repeats = {"ours": partial(ours, folder, "auto")} | best, 1 if quick else 3
    by_hand = {} if quick else {"generate, prompts shared by hand": partial(generate, folder, "shared")}
    ratios = compare(sides | by_hand, GROUPS, GROUP, NEW, repeats)
    ratios = {name: ratios[name] for name in best}

    seconds, _ = ours(folder, True, make_prompts(1, PROMPT), 1, NEW)
    print(f"\nThe first compiled row, which is a warm-up, took {seconds:.0f} s.")
    lone = {"ours, compiled": partial(ours, folder, True), "ours, eager": partial(ours, folder, False)}
    lone = compare(lone | {name: side for name, side in best.items() if name != "generate_batch"}, 1, 1, NEW, repeats)
    if "llama_cpp" in lone:
        ratios["llama_cpp_one_row"] = lone["llama_cpp"]
    if not quick:
        compare(sides, GROUPS, GROUP, LONGER, 1)
        ragged(folder)
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--search", action="store_true")
    either.add_argument("--json", type=Path, help="write our speed over that of each peer that is installed")
    options = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    where = torch.cuda.get_device_name() if CUDA else f"{torch.get_num_threads()} threads"
    print(f"{SHAPE} shape, {DTYPE}, {where}, torch {torch.__version__}, transformers {transformers.__version__}")
    if not (CUDA or llama_bench.PROGRAM):
        print("llama.cpp is left out: llama-batched-bench is not on PATH. conda-forge has it, as llama.cpp.")
    with tempfile.TemporaryDirectory() as folder:
        make_model(SHAPE, folder)
        ratios = search(folder) if options.search else measure(folder, options.quick)
    if options.json:
        options.json.write_text(json.dumps(ratios) + "\n")


if __name__ == "__main__":
    main()
