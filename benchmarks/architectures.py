"""Is any causal architecture of transformers silently wrong here? Each is built small and held against its own forward.

    python benchmarks/architectures.py [model types] [--build-only] [--verbose]

The trainer's log-probabilities and gradient, in short segments and packed whole, and the sampler's log-probabilities
are compared with a second copy of the model that runs one whole sequence at a time on eager attention.

    fast, plain   the numbers agree, on that path
    refused       the product raised a UserError
    crashed       it raised anything else, or ran out of time or memory
    WRONG         it raised nothing, and the numbers differ or the model sees later tokens
    not built     transformers itself cannot build or run the model small

A type that sees later tokens until `is_decoder` is set runs again with it set, as "bert:decoder". The exit status is 1
if any is WRONG or crashed. To study one, `save_small(model_type, folder)` writes the model that was tried.
"""

import argparse
import contextlib
import dataclasses
import gc
import io
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

ROOT = Path(__file__).parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
from flatgrpo.errors import UserError
from flatgrpo.model import attention, loading
from flatgrpo.rollouts import Sample
from flatgrpo.trainer.batch import Batch
from flatgrpo.trainer.policy import Policy

import decode
import tiny

VERDICTS = ("fast", "plain", "refused", "crashed", "WRONG", "not built")
SECONDS, BYTES, PARAMETERS = 60, 4 * 2**30, 5 * 10**6  # limits for one model
TOLERANCE, TIMES_ROUNDING = 1e-4, 10
GROUPS = [(13, [35, 27]), (22, [18, 25])]  # a prompt's length, and those of its completions
SEGMENT_LENS = (11, 2048)
PROMPT_LENS = (3, 26, 14)
SAMPLING = dict(group_size=2, max_new_tokens=10, batch_size=4)
VOCAB = 64  # ids from tiny.VOCAB up are for a model's own special tokens

# The most that a setting may be, by its names in the configs. Widths stay consistent: 4 heads of 16.
LIMITS = {
    64: "vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input audio_vocab_size "
    "encoder_hash_byte_group_vocab ngram_vocab_size_base pronunciation_vocab_size shape_vocab_size codebook_size "
    "hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width embed_dim "
    "attention_hidden_size input_embedding_size output_embedding_size out_hidden_size ple_embed_dim "
    "pronunciation_embed_dim shape_embed_dim hidden_size_global output_channels adapter_in_dim "
    "adapter_input_size adapter_out_dim",
    48: "intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size ffn_dim d_ff "
    "mlp_only_intermediate_size decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff dim_ff d_inner feed_forward_size "
    "prompt_mid_dim mlp_dim vision_output_dim downsample_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size "
    "shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size base_channels",
    16: "head_dim d_head dim_head d_kv kv_channels attention_head_size swa_head_dim v_head_dim qk_head_dim "
    "linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim query_pre_attn_scalar "
    "kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input router_hidden_size block_multiple_of",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim state_size ssm_state_size mamba_d_state mamba_dt_rank "
    "time_step_rank adapter_rank laurel_rank hc_lowrank loop_gate_rank split_ngram_parts",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads linear_num_heads "
    "linear_num_value_heads num_kv_heads num_query_groups "
    "num_experts num_local_experts n_routed_experts moe_num_experts hc_sinkhorn_iters",
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok num_experts_per_token "
    "moe_k moe_topk zero_expert_num n_groups o_groups heads_per_ngram decoder_layers encoder_layers "
    "num_decoder_layers num_encoder_layers",
    1: "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers max_window_layers depth "
    "num_experts_per_tok_group",
    # Spans that must end inside a row. They share no factor with a segment's length.
    9: "sliding_window sliding_window_size window_size attention_window_size local_attention_window_len",
    12: "attention_chunk_size local_attention index_topk indexer_budget floor_scale "
    "log_scaling_n_floor rel_extent chunk_size mamba_chunk_size",
    512: "max_position_embeddings n_positions n_ctx max_seq_len",
}
# Left alone, since top-k breaks a tie differently at each length: an indexer's heads, of which few often all score 0,
# and Doge's keep_window_size, where repeated tokens score the same.
MOST = {name: most for most, names in LIMITS.items() for name in names.split()}
NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")  # some defaults have None
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks")

MAMBA2 = dict(mamba_n_heads=8, mamba_d_head=16)
SHARED_KV = dict(layer_types=["sliding_attention", "full_attention"] * 2, num_hidden_layers=4, num_kv_shared_layers=2)
CONVOLUTIONS = dict(layer_types=["conv", "full_attention", "conv"], num_hidden_layers=3)
INDEXER = dict(indexer_n_heads=32, indexer_kv_heads=1, indexer_head_dim=16, indexer_budget=12, indexer_compress_ratio=4)
# What the limits cannot work out, and kinds of layer that a default config leaves out. Sub-configs are found here too.
OVERRIDES = {
    "bamba": MAMBA2 | dict(attn_layer_indices=[1], num_hidden_layers=3),
    "cohere_compass_text": dict(
        rope_parameters={"full_attention": dict(rope_type="default", rope_theta=1e4, mrope_section=[3, 3, 2])}
    ),
    "dbrx": dict(attn_config=dict(kv_n_heads=2, rope_theta=1e4, clip_qkv=8.0)),
    "deepseek_v4": dict(compress_rates=dict(compressed_sparse_attention=4, heavily_compressed_attention=12)),
    "dory": dict(
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        num_hidden_layers=3,
        n_input_layers=1,
        n_output_layers=1,
    ),
    "dots1": dict(n_shared_experts=1),
    "dots3_note_text": {
        f"swa_{name}": MOST[name]
        for name in ("q_lora_rank", "kv_lora_rank", "head_dim", "qk_nope_head_dim", "v_head_dim", "num_attention_heads")
    }
    | dict(swa_num_key_value_heads=4),
    "emu3": dict(vocabulary_map={}),
    "falcon_h1": MAMBA2 | dict(mamba_d_ssm=128),
    "gemma3n_text": SHARED_KV | dict(intermediate_size=48, activation_sparsity_pattern=[0.95, 0.0, 0.0, 0.0]),
    "gemma4_text": SHARED_KV | dict(global_head_dim=32),
    "gemma4_unified_text": dict(global_head_dim=32),
    "gpt_neo": dict(attention_types=[[["global", "local"], 1]]),
    "granitemoehybrid": MAMBA2 | dict(layer_types=["linear_attention", "full_attention"], num_hidden_layers=2),
    "hrm_text": dict(num_hidden_layers=2, H_cycles=2, L_cycles=2),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1, num_hidden_layers=3),
    "kolibri1_1": dict(
        layer_types=["sliding_attention", "indexed_attention", "indexed_attention"],
        num_hidden_layers=3,
        kv_source_layers=None,
        index_num_heads=2,
        index_compression=4,
        index_num_local_tokens=4,
        index_num_sink_tokens=2,
    ),
    "lfm2": CONVOLUTIONS,
    "lfm2_moe": CONVOLUTIONS,
    "llama4_vision_model": dict(projector_input_dim=48, projector_output_dim=48),
    "longcat_flash": dict(head_dim=8),
    "mamba2": dict(num_heads=8),
    "mllama_text_model": dict(cross_attention_layers=[1], num_hidden_layers=3),
    "mllama_vision_model": dict(image_size=28, num_global_layers=1, intermediate_layers_indices=[0]),
    "nemotron_h": dict(mamba_num_heads=8, mamba_head_dim=16),
    "qwen4_exp_text": INDEXER | dict(ple_layer_ids=[1], eos_token_id=tiny.EOS),
    "recurrent_gemma": dict(num_hidden_layers=3),
    "xlstm": dict(hidden_size=128, embedding_dim=128),  # its cache rounds widths up to 64
    "xmod": dict(default_language="en_XX"),
    "zamba": dict(
        layers_block_type=["linear_attention", "hybrid", "hybrid"], num_hidden_layers=3, attention_hidden_size=128
    ),
}


def shrunk(default):
    """The arguments that make a small config of the same class, with a layer of each kind that `default` has."""
    names = [field.name for field in dataclasses.fields(default)]
    given = {name: vars(default).get(default.attribute_map.get(name, name)) for name in names}
    small, spare_ids = {}, iter(range(tiny.VOCAB, VOCAB))
    for name, value in given.items():
        if isinstance(value, PreTrainedConfig):
            small[name] = type(value)(**shrunk(value))
        elif name in ("bos_token_id", "eos_token_id", "pad_token_id") and value is not None:
            small[name] = {"bos": tiny.BOS, "eos": tiny.EOS, "pad": 0}[name[:3]]
        elif type(value) is int and name.endswith(("_token_id", "_token_index")) and value >= VOCAB:
            small[name] = next(spare_ids)
        elif type(value) is int and name in MOST:
            small[name] = min(value, MOST[name])
        elif value is None and name in NEEDED:
            small[name] = MOST[name]
    if given.get("num_key_value_heads", 0) == given.get("num_attention_heads", 1):
        small["num_key_value_heads"] = small["num_attention_heads"]

    if depth_name := next((name for name in DEPTHS if type(given.get(name)) is int), None):
        depth = given[depth_name]
        lists = {name: value for name, value in given.items() if isinstance(value, list) and len(value) == depth}
        lists = {name: value for name, value in lists.items() if value != list(range(depth))}  # those are indices
        kinds = [[value[layer] for value in lists.values()] for layer in range(depth)]
        kept = sorted({kinds.index(kind) for kind in kinds} | {depth - 1})
        small[depth_name] = len(kept)
        for name, value in lists.items():
            most = MOST.get(name.removesuffix("_per_layer"))
            small[name] = [min(value[layer], most) if most else value[layer] for layer in kept]
    return small | OVERRIDES.get(default.model_type, {})


def small_config(name):
    """`name` is a model type, perhaps followed by ":decoder"."""
    kind, _, decoder = name.partition(":")
    return CONFIG_MAPPING[kind](**shrunk(CONFIG_MAPPING[kind]()) | ({"is_decoder": True} if decoder else {}))


def auto_class(config):
    """The class of a published checkpoint, which includes the vision tower."""
    whole = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return AutoModelForImageTextToText if whole else AutoModelForCausalLM


def save_small(name, folder):
    """At the default scale of weights a model barely reacts to its context, and a wrong position would pass."""
    build = auto_class(small_config(name)).from_config
    with torch.device("meta"):
        if (count := build(small_config(name)).num_parameters()) > PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = build(small_config(name))
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("A_log"):  # a recurrent state then outlasts a segment
                parameter.normal_(-2, 0.5)
            elif parameter.is_floating_point() and parameter.dim() > 1:
                parameter.normal_(0, 0.4 if "conv" in key else 0.12)
            elif parameter.is_floating_point():  # gates and biases that start at 0 would hide what they guard
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)


def load_plain(folder, dtype):
    eager = dict(attn_implementation="eager", experts_implementation="eager")
    config = transformers.AutoConfig.from_pretrained(folder)
    return auto_class(config).from_pretrained(folder, dtype=dtype, **eager).eval()


def random_tokens(length, seed):
    return np.random.default_rng(seed).integers(3, tiny.VOCAB, length).tolist()


def make_row(prompt, completion):
    return Sample(prompt + completion, len(prompt), temperature=1.0, advantages=0.0)


ROWS = [make_row(random_tokens(n, n), random_tokens(m, m)) for n, lengths in GROUPS for m in lengths]
WEIGHTS = torch.tensor(
    np.random.default_rng(0).normal(size=sum(row.loss_mask.sum() for row in ROWS)), dtype=torch.float32
)


def distributions(plain, ids):
    return plain(input_ids=torch.tensor(ids)[None], use_cache=False).logits[0].log_softmax(-1)


def logprobs(plain, rows):
    found = []
    for row in rows:
        scored = np.flatnonzero(row.loss_mask)
        found.append(distributions(plain, row.input_ids)[scored - 1, row.input_ids[scored]])
    return torch.cat(found)


def take_gradient(model):
    named = sorted(model.named_parameters())
    gradient = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for _, p in named])
    model.zero_grad()
    return gradient


def plain_training(plain):
    found = logprobs(plain, ROWS)
    (found * WEIGHTS).sum().backward()
    return {"log-probabilities": found.detach(), "gradient": take_gradient(plain)}


def our_training(model, segment_len):
    policy = Policy(model, torch.float32)
    scores = policy.backward(Batch(ROWS), segment_len, lambda new, slots: (new.logprobs * WEIGHTS[slots]).sum())
    return {"log-probabilities": scores.logprobs, "gradient": take_gradient(model)}


def our_sampling(model):
    """The rows that were sampled, and the log-probabilities that came with them."""
    prompts = [random_tokens(length, length) for length in PROMPT_LENS]
    requests = decode.sample(model, prompts, [[n] for n in PROMPT_LENS], **SAMPLING)
    rows = [make_row(request.prompt_ids, request.ids) for request in requests]
    return rows, torch.tensor([x for request in requests for x in request.logprobs])


@torch.no_grad()
def look_ahead(plain):
    """How far the first half of a row's predictions move when its second half changes."""
    first = random_tokens(20, 0)
    return distance(*(distributions(plain, first + random_tokens(20, seed))[:20] for seed in (1, 2)))


def distance(found, expected, what="log-probabilities"):
    if what == "gradient":
        return float((found - expected).norm() / expected.norm())
    return float((found - expected).abs().max())


def comparisons(model, folder, plain, expected):
    """For each result of the product: its name, its error, and a function that gives float32's own error there."""
    double = cache(lambda: load_plain(folder, torch.float64))
    exact = cache(lambda: plain_training(double()))
    for segment_len in SEGMENT_LENS:
        for what, found in our_training(model, segment_len).items():
            error = distance(found, expected[what], what)
            yield f"{what} at segment_len {segment_len}", error, lambda w=what: distance(expected[w], exact()[w], w)
    rows, found = our_sampling(model)
    replayed = logprobs(plain, rows).detach()
    yield "sampler", distance(found, replayed), lambda: distance(replayed, logprobs(double(), rows).detach())


def beyond_rounding(error, rounding):
    if error <= TOLERANCE:
        return False
    try:
        return not error <= TIMES_ROUNDING * rounding()
    except RuntimeError:  # the model does not run in float64, so nothing excuses the error
        return True


def describe(failure):
    traceback.print_exception(failure)  # seen with --verbose
    place = traceback.extract_tb(failure.__traceback__)[-1]
    text = " ".join(str(failure).split())[:160]
    return f"{type(failure).__name__} at {Path(place.filename).name}:{place.lineno}: {text}"


def judge(name, folder, build_only=False):
    """The verdict, the reason for it, and whether to try again with `is_decoder`."""
    try:
        save_small(name, folder)
        plain = load_plain(folder, torch.float32)
        leak = look_ahead(plain)
        if build_only:
            return "built", f"{plain.num_parameters():,} parameters, look-ahead {leak:.0e}", False
        expected = plain_training(plain)
        if not all(x.isfinite().all() for x in expected.values()):
            raise ValueError("its own numbers are not finite")
    except Exception as failure:
        return "not built", describe(failure), False

    causal = leak <= TOLERANCE
    again = not causal and getattr(plain.config, "is_decoder", None) is False
    wrong, errors = [] if causal else [f"it sees later tokens ({leak:.0e})"], []
    try:
        with contextlib.redirect_stdout(io.StringIO()) as logged:
            model = loading.load_model(folder, torch.float32, tiny.CPU)
        path = "fast" if attention.on_fast_path(model) else "plain"
        for what, error, rounding in comparisons(model, folder, plain, expected):
            errors.append(error)
            wrong += [f"{what} off by {error:.0e}"] if beyond_rounding(error, rounding) else []
    except UserError as refusal:
        if not (wrong and errors):  # or it trained on wrong numbers before the sampler refused
            return "refused", str(refusal).replace(folder, name), again
    except Exception as failure:
        if not (wrong and errors):
            return "crashed", describe(failure), again
        wrong.append(f"then {describe(failure)}")
    if wrong:
        return "WRONG", f"on the {path} path: {'; '.join(wrong)}", again
    return path, f"{max(errors):.0e} {' '.join(logged.getvalue().replace(folder, 'It').split())}", again


def judge_in_child(name, options):
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def work(folder):
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + BYTES,) * 2)
        if not options.verbose:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        sender.send(judge(name, folder, options.build_only))

    with tempfile.TemporaryDirectory() as folder:
        child = multiprocessing.get_context("fork").Process(target=work, args=(folder,))
        child.start()
        sender.close()
        try:
            return receiver.recv() if receiver.poll(SECONDS) else ("crashed", f"no result in {SECONDS} s", False)
        except EOFError:
            return "crashed", "its process died", False
        finally:
            child.kill()
            child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--build-only", action="store_true", help="only see which types transformers runs small")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    options = parser.parse_args()
    if unknown := [name for name in options.types if name.partition(":")[0] not in CONFIG_MAPPING]:
        parser.error(f"transformers has no model type {unknown[0]}")

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # autograd's threads for a GPU would not survive a fork
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:  # so that the children find all lazy imports done
        judge("mixtral", folder)
    gc.freeze()

    waiting, names = list(options.types), {verdict: [] for verdict in VERDICTS}
    while waiting:
        name = waiting.pop(0)
        verdict, reason, again = judge_in_child(name, options)
        print(f"{name:30}{verdict:11}{reason}".rstrip(), flush=True)
        names.setdefault(verdict, []).append(name)
        if again and ":" not in name and f"{name}:decoder" not in options.types:
            waiting.insert(0, f"{name}:decoder")
    print(f"\ntransformers {transformers.__version__}")
    for verdict, found in names.items():
        print(f"{verdict} {len(found)}: {' '.join(found)}")
    return int(bool(names["WRONG"] or names["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
