"""llama.cpp's side of decoding.py, whose docstring says how the two are made comparable."""

import json
import shutil
import struct
import subprocess

import torch

PROGRAM = shutil.which("llama-batched-bench")
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}


def write_gguf(model, path):
    """A tied Llama in float32, for timing only: it has no tokenizer, and queries and keys keep HF's rotary order."""

    def text(string):
        return struct.pack("<Q", len(string)) + string.encode()

    config, weights = model.config, dict(model.named_parameters())
    sizes = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
    }
    strings = {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
    fields = [text(key) + struct.pack("<I", 8) + text(value) for key, value in strings.items()]  # 8, 4, 6 are types
    fields += [text(f"llama.{key}") + struct.pack("<II", 4, value) for key, value in sizes.items()]
    fields += [text("llama.attention.layer_norm_rms_epsilon") + struct.pack("<If", 6, config.rms_norm_eps)]
    header, offset = b"GGUF" + struct.pack("<IQQ", 3, len(weights), len(fields)) + b"".join(fields), 0
    for name, weight in weights.items():
        for theirs in NAMES.items():
            name = name.replace(*theirs)
        header += text(name) + struct.pack(f"<I{weight.ndim}QIQ", weight.ndim, *reversed(weight.shape), 0, offset)
        offset += weight.nbytes  # a multiple of 32 at these shapes, as GGUF requires
    with open(path, "wb") as file:
        file.write(header + bytes(-len(header) % 32))
        file.writelines(weight.detach().numpy().tobytes() for weight in weights.values())


def run(path, flags, rows, prompt_len, passes, shared):
    """Seconds of prefill, and of decoding. Loading the model and a warm-up are in neither."""
    slots = rows * -(-(prompt_len + passes + 1) // 256) * 256
    command = f"-t {torch.get_num_threads()} -ngl 0 -ctk f32 -ctv f32 -c {slots} --output-format jsonl {flags} "
    # It can exit before its last line is printed, so a case of one pass follows the one that counts.
    command += f"-npl {rows} -npp {prompt_len} -ntg {passes},1" + " -pps" * shared
    done = subprocess.run([PROGRAM, "-m", path, *command.split()], capture_output=True, text=True, errors="replace")
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")][:1]
    if done.returncode or [(line["pl"], line["pp"], line["tg"]) for line in lines] != [(rows, prompt_len, passes)]:
        raise RuntimeError(f"llama-batched-bench {command} failed:\n{done.stderr[-2000:]}")
    return lines[0]["t_pp"], lines[0]["t_tg"]
