"""Load a model and its tokenizer by name, with the adapters that the name stands for merged in."""

import copy
import hashlib
from pathlib import Path
from typing import Any

import torch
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

from flatgrpo.config import Config, ModelConfig
from flatgrpo.errors import UserError, brief
from flatgrpo.model import attention, layers, probe, quantize as quantization, vision
from flatgrpo.model.lora import StoredAdapter
from flatgrpo.model.source import ADAPTER_CONFIG, ModelSource, read_settings
from flatgrpo.model.state_dict import (
    WeightFiles,
    has_adapters,
    is_tied,
    lacking,
    trained_parameters,
    untie,
    untie_if_both_stored,
)

SAFETENSORS: dict[str, Any] = {"use_safetensors": True, "output_loading_info": True}
TEMPLATE_FILES = ("chat_template.json", "processor_config.json")  # where older processors keep their chat template
# Settings that are switched off while we run a model, and saved as they came.
SUSPENDED = {
    # The plain forward would work out a balance loss that nothing uses.
    "output_router_logits": False,
    # RWKV would divide some weights in place, to guard float16, which we never use. Whoever loads the saved weights
    # would divide them again, and neither adapters nor quantised weights would follow.
    "rescale_every": 0,
}


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    """With "auto", bfloat16 only where the hardware has instructions for it. Emulated, it is several times slower."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def context_length(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def auto_class(config: PreTrainedConfig) -> Any:
    """What loads all of such a model. For one that takes images, the causal class would drop the vision tower."""
    whole = vision.takes_images(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if whole else AutoModelForCausalLM


def empty_model(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """With parameters on the meta device, and real buffers, such as rotary frequencies."""
    with init_empty_weights(include_buffers=False):
        return auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False)


def load_model_config(name: str) -> PreTrainedConfig:
    """With the size of the vocabulary that the loaded model has."""
    base, *adapters = ModelSource(name).chain()
    config = base.load(AutoConfig)
    text = config.get_text_config()
    for adapter in adapters:
        text.vocab_size = StoredAdapter(adapter).vocab_size(empty_model(config, torch.float32), text.vocab_size)
    return config


def revision(name: str) -> str | None:
    """What tells a loaded model from another of the same name: hub commits, or a digest of samples of the weights."""
    found = None
    for source in ModelSource(name).chain():
        if Path(source.name).is_dir():
            digest = hashlib.sha256(str(found).encode())
            for path in sorted(Path(source.name).glob("*.safetensors")):
                with path.open("rb") as file:
                    for place in range(256):
                        file.seek(path.stat().st_size * place // 256)
                        digest.update(file.read(1024))
            found = digest.hexdigest()[:16]
        else:  # a commit names its folder in the hub's cache
            settings = source.find(ADAPTER_CONFIG if found else "config.json", local_files_only=True)
            found = "+".join(filter(None, [found, settings and settings.parent.name])) or None
    return found


def load_tokenizer(name: str) -> Tokenizer:
    tokenizer = ModelSource(name).tokenizer_source().load(AutoTokenizer)
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):  # what a folder with no tokenizer files gives
        raise UserError(f'"{name}" has no tokenizer files. Save the tokenizer into that folder.')
    return tokenizer


def load_chat_tokenizer(config: Config) -> Tokenizer:
    """The model's tokenizer, with `chat.template` in place of its own template.

    Otherwise it gets the processor's template if it has none, or if only that one knows of images.
    """
    name = config.model.name
    tokenizer = load_tokenizer(name)
    template, of_processor = tokenizer.chat_template, _processor_template(ModelSource(name))
    if config.chat.template:
        try:
            template = Path(config.chat.template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read chat.template ({brief(error)}). Name a Jinja file in UTF-8.") from None
    elif of_processor and (not template or ("image" in of_processor and "image" not in str(template))):
        template = of_processor
    if template != tokenizer.chat_template:  # the tokenizer's way to parse replies belongs to its own template
        tokenizer.chat_template, tokenizer.response_template = template, None

    needs = {
        f"chat.{key}": getattr(config.chat, key)
        for key in ("tools", "environment", "preserve_all_thinking", "preserve_thinking_between_tool_calls")
    }
    for key, is_set in (needs | {"data.messages_column": config.data.messages_column}).items():
        if is_set and not template:
            raise UserError(
                f'{key} needs a chat template, and "{name}" has none. Use an instruct model, or set chat.template.'
            )
    return tokenizer


def _processor_template(model: ModelSource) -> str | None:
    if model.tokenizer_source().find("chat_template.jinja"):  # tokenizer and processor both read this one
        return None
    for source in (model.tokenizer_source(), model.base()):
        for path in filter(None, map(source.find, TEMPLATE_FILES)):
            if template := read_settings(path, "Download it again.").get("chat_template"):
                return template
    return None


def load_base(source: ModelSource, dtype: torch.dtype, quantize: str = "", **options: Any) -> PreTrainedModel:
    """A whole model, on the CPU. `options` go to `from_pretrained`."""
    config = source.load(AutoConfig)
    quantization.check_stored(config, source.name, quantize)
    # Load in the wanted type: a later `.to(dtype)` would round the rotary frequencies too.
    model, report = source.load(auto_class(config), dtype="auto" if quantize else dtype, **SAFETENSORS, **options)
    if report["missing_keys"]:
        missing = ", ".join(sorted(report["missing_keys"])[:3])
        raise UserError(f'"{source.name}" lacks weights ({missing}). Set model.name to a whole causal language model.')
    model.config.output_attentions = False  # transformers refuses to save a config that asks for them
    text = model.config.get_text_config()
    model.suspended_settings = {key: getattr(text, key) for key in SUSPENDED if getattr(text, key, None)}
    text.update({key: SUSPENDED[key] for key in model.suspended_settings})
    # The config may say tied although the file holds two matrices. On the meta device they are yet to be compared.
    if not is_tied(model) and model.device.type != "meta":
        untie(model)
    if quantize:
        quantization.quantize(model, quantize, dtype)
        quantization.cast_rest(model, empty_model(model.config, dtype))
    return model


def load_weights(name: str, dtype: torch.dtype, quantize: str = "") -> PreTrainedModel:
    """The model as transformers runs it, on the CPU, with the adapters that `name` holds merged into their base.

    Adapters that were trained on a quantised base get that base's values, also without `quantize`.
    """
    base, *sources = ModelSource(name).chain()
    adapters = [StoredAdapter(source) for source in sources]
    kind = next((adapter.quantized_as for adapter in reversed(adapters) if adapter.quantized_as), quantize)
    if quantize not in ("", kind):
        raise UserError(
            f'"{name}" was trained on {kind} weights, and on {quantize} ones it would be another model. '
            f'Set model.quantize to "{kind}", or to "".'
        )
    model = load_base(base, dtype, kind)
    for adapter in adapters:
        adapter.merge_into(model)
    if kind and not quantize:
        quantization.dequantize(model)
    return model


@torch.inference_mode(False)  # the probe takes gradients
def load_model(name: str, dtype: torch.dtype, device: torch.device, quantize: str = "") -> PreTrainedModel:
    """The model in eval mode, which turns dropout off, on our attention if that gives its own results."""
    model = load_weights(name, dtype, quantize).to(device)  # type: ignore[arg-type]
    prepare(model)
    probe.choose_path(model, name)
    return model


def prepare(model: PreTrainedModel) -> None:
    model.eval()
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        attention.use_eager(model)  # transformers' SDPA path leaves the cap out
    layers.fuse_gelu(model)


def load_for_sampling(settings: ModelConfig) -> PreTrainedModel:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = load_model(settings.name, compute_dtype(settings.dtype, device), device, settings.quantize)
    vision.use_processor(model, settings.name, settings.processor_kwargs)
    if device.type == "cpu" and model.dtype == torch.float32:
        layers.for_cpu_decoding(model)
    return model


@torch.no_grad()
def load_in_place(model: PreTrainedModel, folder: Path) -> None:
    """Copy a published version into the model's own tensors, whose addresses a CUDA graph may hold."""
    files = WeightFiles(ModelSource(str(folder.absolute())), model)  # absolute, so never taken for a hub name
    untie_if_both_stored(model, files.names)
    kind = "adapters" if has_adapters(model) else "weights"
    misfit = UserError(
        f"{folder} holds other {kind} than this sampler has. Give it the trainer's model and lora settings."
    )
    # An adapter that we lack is harmless while its B is zero, as it stays on a layer that no gradient reaches.
    if lacking(model, files.names) or any(files.read_key(key).any() for key in files.unused if ".lora_B." in key):
        raise misfit
    state = model.state_dict()
    for name in files.names:
        stored = files.read(name)
        if stored.shape != state[name].shape:
            raise misfit
        state[name].copy_(stored)


def reset_in_place(model: PreTrainedModel, name: str) -> None:
    """Take a sampler's model back to version 0, which nobody publishes."""
    if has_adapters(model):
        for parameter in trained_parameters(model).values():
            parameter.data.zero_()
    else:
        model.load_state_dict(load_weights(name, model.dtype).state_dict())
