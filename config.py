"""Typed settings for both sides: one TOML file, then `--section.key VALUE` overrides. See docs/configuration.md."""

import argparse
import difflib
import json
import sys
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError
from pydantic import NonNegativeFloat as Float0
from pydantic import NonNegativeInt as Int0

import repetition
from support.utils import UserError

QUICKSTART = Path(__file__).parent / "configs" / "quickstart.toml"
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class ModelConfig(Section):
    name: Text
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"


class Source(Section):
    """Where prompts come from."""

    path: str = ""
    subset: str = ""
    split: str = ""


class DataConfig(Source):
    prompt_column: Text = "prompt"
    answer_column: Text = "answer"
    chat: bool = False
    system_prompt: str = ""
    prompt_template: str = ""
    bad_prompts: Literal["refuse", "skip"] = "refuse"
    messages_column: str = ""
    chat_template_kwargs: dict[str, Any] = {}
    fake: bool = False
    fake_prompt_len: PositiveInt = 32


class RewardConfig(Section):
    name: Text
    weight: float = 1.0
    kwargs: dict[str, Any] = {}


class ChatConfig(Section):
    template: str = ""
    tools: list[Text] = []
    environment: str = ""
    max_turns: PositiveInt = 8
    max_tokens: Int0 = 0
    preserve_all_thinking: bool = False
    preserve_thinking_between_tool_calls: bool = False


class InferConfig(Section):
    prompts_per_step: PositiveInt = 8
    group_size: PositiveInt = 8
    max_new_tokens: PositiveInt = 256
    temperature: PositiveFloat = 1.0
    stop: list[Text] = []
    batch_size: PositiveInt = 128
    workers: PositiveInt = 1
    max_staleness: Int0 = 1
    resample_rounds: Int0 = 0
    reward_timeout: PositiveFloat = 600.0
    reward_concurrency: PositiveInt = 16


class TrainConfig(Section):
    ranks: PositiveInt = 1
    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: Float0 = 1e-6
    warmup_steps: Int0 = 0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    updates_per_batch: PositiveInt = 1
    weight_decay: Float0 = 0.0
    max_grad_norm: Float0 = 1.0
    segment_len: PositiveInt = 2048
    segment_mode: Literal["exact", "detached"] = "exact"
    shard: bool = False
    max_bad_gradients: PositiveInt = 3
    export_tokens: bool = False


class TermConfig(Section):
    """One term of the loss."""

    function: Text = "rl"
    name: str = ""
    mask: Text = "completion"
    weight: Annotated[float | Text, Field(union_mode="left_to_right")] = "auto"
    tau: float = 1.0
    kwargs: dict[str, Any] = {}


class OverlayConfig(TermConfig):
    function: Text


class LossConfig(Section):
    kl_coef: Float0 = 0.04
    kl_clamp: Annotated[float, Field(gt=0, le=80)] = 20.0  # exp(89) overflows float32
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    clip_high: Float0 = 0.2
    baseline: Literal["mean", "leave_one_out"] = "mean"
    scale: Literal["group", "batch", "none"] = "group"
    ratio: Literal["token", "sequence"] = "token"
    trust_region: Literal["clip", "clamp", "probability", "none"] = "clip"
    max_probability_shift: PositiveFloat = 0.2
    normalize: Literal["token", "sequence", "constant"] = "token"
    log_ratio_coef: Float0 = 0.0
    importance_cap: Float0 = 0.0
    kl_cap: Float0 = 0.0
    entropy_coef: float = 0.0
    mask_truncated: bool = False
    overlong_buffer: Int0 = 0
    overlong_penalty: Float0 = 1.0
    teacher: str = ""
    primary: TermConfig = TermConfig()
    overlays: list[OverlayConfig] = []


class LoraConfig(Section):
    rank: Int0 = 0
    alpha: PositiveFloat = 32.0
    targets: list[Text] = []
    merge: bool = True


class EvalConfig(Source):
    every: Int0 = 50
    temperature: Float0 = 0.0
    max_prompts: Int0 = 0
    samples: PositiveInt = 1
    pass_at: list[PositiveInt] = []


class CompactionConfig(Section):
    window_size: Int0 = 0
    stride: Int0 = 0


class RepetitionConfig(Section):
    window: PositiveInt = repetition.WINDOW
    stride: PositiveInt = repetition.STRIDE
    threshold: PositiveFloat = repetition.THRESHOLD


class WeightsConfig(Section):
    keep_last: PositiveInt = 2
    keep_every: Int0 = 0


class CheckpointConfig(Section):
    every: Int0 = 50
    keep_last: PositiveInt = 2
    keep_every: Int0 = 0


class RolloutsConfig(Section):
    keep_last: Int0 = 0
    keep_every: Int0 = 0


class Config(Section):
    output_dir: Path = Path("outputs/demo")
    steps: PositiveInt = 100
    seed: Int0 = 0
    model: ModelConfig
    data: DataConfig = DataConfig()
    rewards: list[RewardConfig] = []
    chat: ChatConfig = ChatConfig()
    infer: InferConfig = InferConfig()
    train: TrainConfig = TrainConfig()
    loss: LossConfig = LossConfig()
    lora: LoraConfig = LoraConfig()
    eval: EvalConfig = EvalConfig()
    compaction: CompactionConfig = CompactionConfig()
    repetition: RepetitionConfig = RepetitionConfig()
    weights: WeightsConfig = WeightsConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    rollouts: RolloutsConfig = RolloutsConfig()


def all_keys(section: type[BaseModel] = Config, prefix: str = "") -> dict[str, Any]:
    """Every dotted key, with its type."""
    keys = {}
    for name, field in section.model_fields.items():
        keys[prefix + name] = field.annotation
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys |= all_keys(kind, f"{prefix}{name}.")
    return keys


def load_config(argv: Sequence[str] | None = None, description: str | None = None) -> Config:
    """Read `[CONFIG] [--section.key VALUE ...]`."""
    words = list(sys.argv[1:] if argv is None else argv)
    if "-h" in words or "--help" in words:
        usage = "%(prog)s [CONFIG] [--section.key VALUE ...]"
        keys = "Keys: " + ", ".join(key for key in all_keys() if not key.startswith(("rewards.", "loss.overlays.")))
        argparse.ArgumentParser(usage=usage, description=description, epilog=keys).parse_args(["--help"])
    path = Path(words.pop(0)) if words and not words[0].startswith("--") else QUICKSTART
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as a UTF-8 TOML config: {error}") from None

    while words:
        flag, equals, value = words.pop(0).partition("=")
        if not flag.startswith("--"):
            raise UserError(f'Unexpected "{flag}". Name the config first, then overrides as --section.key VALUE.')
        if not equals and words and not words[0].startswith("--"):
            value = words.pop(0)
        elif not equals and all_keys().get(flag[2:]) is bool:
            value = "true"
        elif not equals:
            raise UserError(f"{flag} needs a value." if flag[2:] in all_keys() else _unknown(flag[2:]))
        _override(settings, flag[2:], value)

    settings.setdefault("model", {})  # so that the error asks for model.name
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        # A mistyped key also makes the right one go missing: the typo is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UserError(f"{path}: {_explain(first)}") from None
    if config.train.optimizer == "sgd" and config.train.weight_decay:
        raise UserError(f'{path}: "sgd" has no weight decay. Set train.weight_decay to 0, or use "adamw".')
    if config.eval.samples > 1 and not config.eval.temperature:
        raise UserError(f"{path}: greedy samples are all the same. Set eval.temperature above 0, or eval.samples to 1.")
    if (k := max(config.eval.pass_at, default=1)) > config.eval.samples:
        raise UserError(f"{path}: pass@{k} needs {k} samples of each prompt. Raise eval.samples.")
    window, stride = config.compaction.window_size, config.compaction.stride
    if window and not 1 <= stride <= window:
        raise UserError(f"{path}: compaction.stride is {stride}. Set it from 1 to compaction.window_size, {window}.")
    try:
        repetition.check_settings(**config.repetition.model_dump())
    except ValueError as error:
        raise UserError(f"{path}: repetition.{error}.") from None
    config.output_dir = config.output_dir.expanduser()
    return config


def _override(settings: dict[str, Any], key: str, text: str) -> None:
    """Set one key. Pydantic converts numbers and booleans; lists and tables are written as JSON."""
    value: Any = text
    kind = all_keys().get(key)
    in_free_table = kind is None  # such as data.chat_template_kwargs.enable_thinking, where no type is declared
    if in_free_table or (kind is not str and text.startswith(("[", "{"))):
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            if not in_free_table:
                raise UserError(f"--{key}: write a list or table as JSON, such as '[\"a\"]'. Got {text}") from None
    *sections, name = key.split(".")
    for section in sections:
        settings = settings.setdefault(section, {})
        if not isinstance(settings, dict):
            raise UserError(f"--{key}: {section} is not a section. Set it whole, as --{section} VALUE.")
    settings[name] = value


def _unknown(key: str) -> str:
    if key.endswith(("activation_checkpointing", "gradient_checkpointing")):
        return (
            f"{key} is not offered: it would run layers again that have already handed on their keys and values. "
            "Segments save activation memory in its place: remove the key and lower train.segment_len."
        )
    same_name = [known for known in all_keys() if known.rpartition(".")[2] == key.rpartition(".")[2].lower()]
    close = difflib.get_close_matches(key.lower(), same_name or all_keys(), n=1, cutoff=0 if same_name else 0.7)
    return f"Unknown key {key}. " + (f"Did you mean {close[0]}?" if close else "--help lists the keys.")


def _explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] == "extra_forbidden":
        return _unknown(key)
    if problem["type"] == "missing":
        return f"{key} is required."
    return f"{key} is {problem['input']!r}. {problem['msg']}."
