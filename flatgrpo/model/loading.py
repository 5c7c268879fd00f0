"""Load a model and its tokenizer by name, with the adapters that the name stands for merged in."""

import copy
import hashlib
from collections.abc import Collection
from operator import attrgetter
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
    PreTrainedTokenizerBase,
)

from flatgrpo.config import Config, ModelConfig
from flatgrpo.errors import UserError, brief
from flatgrpo.files import read_json
from flatgrpo.model import layers, lora, probe, quantize as quantization, vision
from flatgrpo.model.source import (
    ADAPTER_CONFIG,
    ModelSource,
    WeightFiles,
    embedding_names,
    has_adapters,
    is_tied,
    trained_parameters,
    untie,
)

SAFETENSORS: dict[str, Any] = {"use_safetensors": True, "output_loading_info": True}
MAPPED_AT_ONCE = 2**26  # bytes
TEMPLATE_FILES = ("chat_template.json", "processor_config.json")  # where older processors keep their chat template
NEED_A_TEMPLATE = (
    "agent.name",
    "agent.command",
    "chat.tools",
    "chat.environment",
    "chat.preserve_all_thinking",
    "chat.preserve_thinking_between_tool_calls",
    "data.messages_column",
)
# Settings that are switched off while we run a model, and saved as they came.
SUSPENDED = {
    # The plain forward would work out a balance loss that nothing uses.
    "output_router_logits": False,
    # RWKV would divide some weights in place, to guard float16. Whoever loads the saved weights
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
        text.vocab_size = lora.StoredAdapter(adapter).vocab_size(empty_model(config, torch.float32), text.vocab_size)
    return config


def revision(name: str) -> str | None:
    """What tells a loaded model from another of the same name: hub commits, or a digest of samples of the weights."""
    found = None
    for source in ModelSource(name).chain():
        folder = Path(source.name)
        if folder.is_dir():
            digest = hashlib.sha256(str(found).encode())
            for path in sorted(folder.glob("*.safetensors")):
                with path.open("rb") as file:
                    for place in range(256):
                        file.seek(path.stat().st_size * place // 256)
                        digest.update(file.read(1024))
            found = digest.hexdigest()[:16]
        elif settings := source.find(ADAPTER_CONFIG, "config.json", local_files_only=True):
            commit = settings.parent.name  # which names its folder in the hub's cache
            found = f"{found}+{commit}" if found else commit
    return found


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    tokenizer = ModelSource(name).tokenizer_source().load(AutoTokenizer)
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):  # what a folder with no tokenizer files gives
        raise UserError(f'"{name}" has no tokenizer files. Save the tokenizer into that folder.')
    return tokenizer


def load_chat_tokenizer(config: Config) -> PreTrainedTokenizerBase:
    """The model's tokenizer, with `chat.template` in place of its own template.

    Otherwise it gets the processor's template if it has none, or if only that one knows of images.
    """
    name, chat = config.model.name, config.chat
    tokenizer = load_tokenizer(name)
    template, of_processor = tokenizer.chat_template, _processor_template(ModelSource(name))
    if chat.template:
        try:
            template = Path(chat.template).expanduser().read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read chat.template ({brief(error)}). Name a Jinja file in UTF-8.") from None
    elif of_processor and (not template or ("image" in of_processor and "image" not in str(template))):
        template = of_processor
    if template != tokenizer.chat_template:  # the tokenizer's way to parse replies belongs to its own template
        tokenizer.chat_template, tokenizer.response_template = template, None

    for key in NEED_A_TEMPLATE:
        if not template and attrgetter(key)(config):
            raise UserError(
                f'{key} needs a chat template, and "{name}" has none. Use an instruct model, or set chat.template.'
            )
    return tokenizer


def _processor_template(model: ModelSource) -> str | None:
    if model.tokenizer_source().find("chat_template.jinja"):  # tokenizer and processor both read this one
        return None
    for source in (model.tokenizer_source(), model.base()):
        for path in filter(None, map(source.find, TEMPLATE_FILES)):
            if template := read_json(path, "Download it again.").get("chat_template"):
                return template
    return None


def load_base(source: ModelSource, dtype: torch.dtype, quantize: str = "", **options: Any) -> PreTrainedModel:
    """A whole model, on the CPU and in eval mode, which turns dropout off. `options` go to `from_pretrained`."""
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
    layers.choose_kernels(model)
    if quantize:
        quantization.quantize(model, quantize, empty_model(model.config, dtype))
    return model


def load_weights(name: str, dtype: torch.dtype, quantize: str = "") -> PreTrainedModel:
    """The model as transformers runs it, on the CPU, with the adapters that `name` holds merged into their base.

    Adapters that were trained on a quantised base get that base's values, also without `quantize`.
    """
    base, *sources = ModelSource(name).chain()
    adapters = [lora.StoredAdapter(source) for source in sources]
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
def load_model(
    name: str, dtype: torch.dtype, device: torch.device, quantize: str = "", processor_kwargs: dict | None = None
) -> PreTrainedModel:
    """The model on `device`, and on our attention if that gives its own results."""
    model = load_weights(name, dtype, quantize).to(device)
    vision.use_processor(model, name, processor_kwargs or {})
    probe.choose_path(model, name)
    return model


def load_for_sampling(settings: ModelConfig) -> PreTrainedModel:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = compute_dtype(settings.dtype, device)
    model = load_model(settings.name, dtype, device, settings.quantize, settings.processor_kwargs)
    layers.for_decoding(model)
    return model


def unmap(model: PreTrainedModel) -> None:
    """Copy the weights that still lie in the mapped file, which holds on to the pages of the fused ones too."""
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()


def match_stored(model: PreTrainedModel, stored_names: Collection[str]) -> set[str]:
    """Make `model` ready for a run's stored tensors. Returns the trained parameters that are not among them.

    The trainer may hold two matrices that were equal in our compute type at the start, and so tied here. A whole
    vision tower may be absent: it was frozen then.
    """
    if all(f"{layer}.weight" in stored_names for layer in embedding_names(model)):
        untie(model)
    stored = set(map(model.state_dict(keep_vars=True).get, stored_names))  # of tied names, one is enough
    absent = {parameter: name for name, parameter in trained_parameters(model).items() if parameter not in stored}
    return set() if absent.keys() == vision.tower_parameters(model) else set(absent.values())


def load_in_place(model: PreTrainedModel, folder: Path) -> None:
    """Copy a published version into the model's own tensors, whose addresses a CUDA graph may hold."""
    files = WeightFiles(ModelSource(str(folder.absolute())), model)  # absolute, so never taken for a hub name
    misfit = UserError(
        f"{folder} holds other weights than this sampler has. Give it the trainer's model and lora settings."
    )
    # An adapter that we lack is harmless while its B is zero, as it stays on a layer that no gradient reaches.
    if match_stored(model, files.names) or any(files.read_key(key).any() for key in files.unused if ".lora_B." in key):
        raise misfit
    state, mapped = model.state_dict(), 0
    for name in files.names:
        stored = files.read(name)
        if stored.shape != state[name].shape:
            raise misfit
        state[name].copy_(stored)
        mapped += stored.nbytes
        if mapped > MAPPED_AT_ONCE:  # or the file's pages would count as a second copy of the model
            files.open.cache_clear()
            mapped = 0


def reset_in_place(model: PreTrainedModel, name: str) -> None:
    """Take a sampler's model back to version 0, which nobody publishes."""
    if has_adapters(model):
        for parameter in trained_parameters(model).values():
            parameter.data.zero_()
    else:
        model.load_state_dict(load_weights(name, model.dtype).state_dict())
