"""Load a model and its tokenizer, choose the compute type, and find out whether our attention can drive it."""

import copy
import hashlib
import itertools
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase as Tokenizer,
)
from transformers.utils import cached_file

from flatgrpo.config import Config, ModelConfig
from flatgrpo.errors import UserError, brief, log
from flatgrpo.model import attention, embeddings, layers, lineage, lora, probe, quantize as quantized, rwkv, vision
from flatgrpo.model.lineage import Source

SAFETENSORS: dict[str, Any] = {"use_safetensors": True, "output_loading_info": True}
TEMPLATE_FILES = ("chat_template.json", "processor_config.json")
CAUSAL = "Set model.name to the hub name or folder of a causal language model with safetensors weights."


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    """With "auto", bfloat16 only where the hardware has instructions for it. Emulated, it is several times slower."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def from_pretrained(auto_class: Any, name: str, way_out: str = CAUSAL, **kwargs: Any) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **kwargs)
    except (OSError, ValueError) as error:
        raise UserError(f'Cannot load "{name}" ({brief(error)}). {way_out}') from None


def _open(auto_class: Any, source: Source, **kwargs: Any) -> Any:
    way_out = f"Set base_model_name_or_path in {source.named_in} to the hub name or absolute path of the base."
    way_out = way_out if source.named_in else CAUSAL
    return from_pretrained(auto_class, source.name, way_out, revision=source.revision, **kwargs)


def auto_class(config: PreTrainedConfig) -> Any:
    """What loads all of such a model. For one that takes images, the causal class would drop the vision tower."""
    whole = vision.takes_images(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if whole else AutoModelForCausalLM


def load_model_config(name: str) -> PreTrainedConfig:
    """With the size of the vocabulary that the loaded model has."""
    base, adapters = lineage.trace(name)
    config = _open(AutoConfig, base)
    if adapters:
        with torch.device("meta"):  # only for the names of its layers
            model = auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=False)
        for adapter in adapters:
            config.get_text_config().vocab_size = _rows(model, adapter, config.get_text_config().vocab_size)
    return config


def _rows(model: PreTrainedModel, adapter: Source, before: int) -> int:
    """The size of the vocabulary that an adapter was trained with. peft does not record it."""
    folder = lineage.folder(adapter)
    layers = embeddings.names(model)
    text_only = (f"model.{layers[0].rpartition('.')[2]}", "lm_head")  # see textual.py
    if stored := max(
        embeddings.stored_rows(x, folder / lora.WEIGHTS_FILE, lora.PREFIX) or 0 for x in (layers, text_only)
    ):
        return stored
    trained = embeddings.trained_rows(folder / lora.CONFIG_FILE)
    return max(trained, len(load_tokenizer(adapter.name))) if trained > before else before


def resized(model: PreTrainedModel, adapter: Source) -> PreTrainedModel:
    """`model`, changed in place, with the rows that an adapter needs."""
    if (rows := _rows(model, adapter, before := model.config.get_text_config().vocab_size)) != before:
        embeddings.resize(model, rows)
    return model


def load_tokenizer(name: str) -> Tokenizer:
    tokenizer = _open(AutoTokenizer, lineage.tokenizer_source(name))
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):  # what a folder with no tokenizer files gives
        raise UserError(f'"{name}" has no tokenizer files. Save the tokenizer into that folder.')
    return tokenizer


def load_chat_tokenizer(config: Config) -> Tokenizer:
    """The model's tokenizer, with `chat.template` in place of its own template.

    It gets the processor's template if it has none, or if only that one knows of images.
    """
    tokenizer, settings = load_tokenizer(config.model.name), config.chat
    shared, own = _processor_template(config.model.name), str(tokenizer.chat_template or "")
    if shared and (not own or ("image" in shared and "image" not in own)):
        tokenizer.chat_template, tokenizer.response_template = shared, None
    if settings.template:
        try:
            template = Path(settings.template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read chat.template ({brief(error)}). Name a Jinja file in UTF-8.") from None
        if template != tokenizer.chat_template:  # the tokenizer's way to parse replies belongs to its own template
            tokenizer.chat_template, tokenizer.response_template = template, None
    keys = ("tools", "environment", "preserve_all_thinking", "preserve_thinking_between_tool_calls")
    needs = [f"chat.{key}" for key in keys if getattr(settings, key)]
    needs += ["data.messages_column"] if config.data.messages_column else []
    if needs and not tokenizer.chat_template:
        raise UserError(
            f'{needs[0]} needs a chat template, and "{config.model.name}" has none. '
            "Use an instruct model, or set chat.template."
        )
    return tokenizer


def _processor_template(name: str) -> str | None:
    """Older processors keep it in a file that the tokenizer does not read."""
    source = lineage.tokenizer_source(name)
    if lineage.find(source, "chat_template.jinja"):  # both read this one
        return None
    for place, file in itertools.product((source, lineage.trace(name)[0]), TEMPLATE_FILES):
        try:
            if (path := lineage.find(place, file)) and (
                found := dict(json.loads(path.read_bytes())).get("chat_template")
            ):
                return found
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"Cannot read {file} of {place.name} ({brief(error)}). Download it again.") from None
    return None


def revision(name: str) -> str | None:
    """A loaded hub model's commit, which names its folder in the cache. For a folder, a digest of weight samples."""
    base, adapters = lineage.trace(name)
    found = _revision(base, "config.json", None)
    for adapter in adapters:
        found = _revision(adapter, lora.CONFIG_FILE, found)
    return found


def _revision(source: Source, settings_file: str, of_base: str | None) -> str | None:
    if not Path(name := source.name).is_dir():
        cached = cached_file(name, settings_file, revision=source.revision, local_files_only=True)
        return "+".join(filter(None, (of_base, cached and Path(cached).parent.name))) or None
    digest = hashlib.sha256(str(of_base).encode())
    for path in sorted(Path(name).glob("*.safetensors")):
        with path.open("rb") as file:
            for place in range(256):
                file.seek(path.stat().st_size * place // 256)
                digest.update(file.read(1024))
    return digest.hexdigest()[:16]


def context_length(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def load_weights(name: str, dtype: torch.dtype, quantize: str = "") -> PreTrainedModel:
    """The model as HF gives it, on the CPU. Adapters are merged into their base.

    With `quantize`, or under adapters that were trained so, that base has the values that quantising leaves.
    """
    kind = quantize or trained_on(name)
    model = _with_adapters(name, dtype, kind)
    if kind:
        quantized.expand(model)
    return model


def trained_on(name: str) -> str:
    """The `model.quantize` under which its adapters were trained."""
    kinds = [lora.trained_on(lineage.folder(adapter)) for adapter in lineage.trace(name)[1]]
    return next(filter(None, reversed(kinds)), "")


def _with_adapters(name: str, dtype: torch.dtype, quantize: str) -> PreTrainedModel:
    base, adapters = lineage.trace(name)
    if quantize and (kind := trained_on(name)) not in ("", quantize):
        raise UserError(
            f'"{name}" was trained on {kind} weights, and on {quantize} ones it would be another model. '
            f'Set model.quantize to "{kind}", or to "".'
        )
    model = load_whole(base, dtype, quantize)
    for adapter in adapters:
        old = model.config.get_text_config().vocab_size
        model = lora.merged(resized(model, adapter), lineage.folder(adapter))
        if embeddings.unfilled(model, old):
            log(
                f"{adapter.name} lacks rows for its added tokens, so they start as the mean of the others. "
                "To keep the trained ones, save the adapters with save_embedding_layers=True."
            )
    return model


def load_whole(source: Source, dtype: torch.dtype, quantize: str = "", **options: Any) -> PreTrainedModel:
    quantized.check_stored(config := _open(AutoConfig, source), source.name, quantize)
    # Load in the wanted type: a later `.to(dtype)` would round the rotary frequencies too.
    model, report = _open(auto_class(config), source, dtype="auto" if quantize else dtype, **SAFETENSORS, **options)
    if report["missing_keys"]:
        missing = ", ".join(sorted(report["missing_keys"])[:3])
        raise UserError(f'"{source.name}" lacks weights ({missing}). Set model.name to a whole causal language model.')
    model.config.output_attentions = False  # HF refuses to save a config that asks for them, but for eager attention
    # The plain forward would work out a balance loss that nothing uses. saving.py saves the setting as it came.
    text = model.config.get_text_config()
    model.asked_for_router_logits = getattr(text, "output_router_logits", False)
    if model.asked_for_router_logits:
        text.output_router_logits = False
    rwkv.keep_weights(model)
    # Also where the config says tied, and the file holds two matrices. With no values yet, stored.py decides.
    if not embeddings.tied(model) and model.device.type != "meta":
        embeddings.untie(model)
    if quantize:
        quantized.quantize(model, quantize, dtype)
        with init_empty_weights(include_buffers=False):
            fresh = auto_class(config).from_config(copy.deepcopy(model.config), dtype=dtype, trust_remote_code=False)
        quantized.cast_rest(model, fresh)
    return model


@torch.inference_mode(False)  # the probe takes gradients
def load_model(name: str, dtype: torch.dtype, device: torch.device, quantize: str = "") -> PreTrainedModel:
    """The model in eval mode, which turns dropout off, on our attention if that gives its own results."""
    prepare(model := (_with_adapters(name, dtype, quantize) if quantize else load_weights(name, dtype)).to(device))
    probe.choose_path(model, name)
    return model


def prepare(model: PreTrainedModel) -> None:
    model.eval()
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        attention.use_eager(model)  # HF's SDPA path leaves the cap out
    layers.fuse_gelu(model)


def load_for_sampling(settings: ModelConfig) -> PreTrainedModel:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = load_model(settings.name, compute_dtype(settings.dtype, device), device, settings.quantize)
    vision.use_processor(model, settings.name, settings.processor_kwargs)
    if device.type == "cpu" and model.dtype == torch.float32:
        layers.for_cpu_decoding(model)
    return model
