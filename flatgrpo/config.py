"""The settings of both sides, and which of them go together. docs/configuration.md describes each.

A type here checks one setting. The functions at the end check several at once, and load nothing.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat as Float0,
    NonNegativeInt as Int0,
    PositiveFloat,
    PositiveInt,
)

from flatgrpo import ROOT, flags as commandline, repeats
from flatgrpo.errors import UserError

QUICKSTART = ROOT / "configs" / "quickstart.toml"
Text = Annotated[str, Field(min_length=1)]
Name = Annotated[str, Field(pattern=r"^[\w.-]+$")]  # it becomes part of a metric's name
Share = Annotated[float, Field(gt=0, le=1)]
TERM_CHOICES = {
    "function": ("rl", "sft", "opd"),
    "mask": ("completion", "prompt", "all"),
    "weight": ("auto", "advantage"),
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class ModelConfig(Section):
    name: Text
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    quantize: Literal["", "nf4", "int8"] = ""
    processor_kwargs: dict[str, Any] = {}


class Source(Section):
    """Where prompts come from."""

    path: str = ""
    subset: str = ""
    split: str = ""
    kwargs: dict[str, Any] = {}


class NamedSource(Source):
    """One of several. Where it says nothing of how a row becomes a prompt, [data] does."""

    name: Name
    path: Text
    prompt_column: Text | None = None
    answer_column: Text | None = None
    prompt_template: str | None = None
    system_prompt: str | None = None


class MixConfig(NamedSource):
    weight: Float0 = 1.0


class DataConfig(Source):
    mix: list[MixConfig] = []
    curriculum: str = ""
    prompt_column: Text = "prompt"
    answer_column: Text = "answer"
    chat: bool = False
    system_prompt: str = ""
    prompt_template: str = ""
    bad_prompts: Literal["refuse", "skip"] = "refuse"
    messages_column: str = ""
    tools_column: str = "tools"
    image_column: str = "auto"
    max_image_pixels: PositiveInt = 25_000_000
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
    concurrency: PositiveInt = 1
    preserve_all_thinking: bool = False
    preserve_thinking_between_tool_calls: bool = False


class EnvironmentConfig(Section):
    name: str = ""
    kwargs: dict[str, Any] = {}
    timeout: PositiveFloat | Literal["auto"] = "auto"
    concurrency: PositiveInt | Literal["auto"] = "auto"
    max_result_chars: PositiveInt | Literal["auto"] = "auto"


class InferConfig(Section):
    prompts_per_step: PositiveInt = 8
    group_size: PositiveInt = 8
    max_new_tokens: PositiveInt = 256
    temperature: PositiveFloat = 1.0
    top_k: Int0 = 0
    top_p: Share = 1.0
    stop: list[Text] = []
    batch_size: PositiveInt = 128
    cache_gb: Float0 = 0.0
    compile: bool | Literal["auto"] = "auto"
    engine: Literal["hf", "vllm"] = "hf"
    engine_kwargs: dict[str, Any] = {}
    workers: PositiveInt = 1
    max_staleness: Int0 = 1
    resample_rounds: Int0 = 0
    reward_timeout: PositiveFloat = 600.0
    reward_concurrency: PositiveInt = 16
    reward_retries: Int0 = 2
    reward_pause: Float0 = 1.0
    on_reward_error: Literal["stop", "invalid"] = "stop"


class TrainConfig(Section):
    ranks: PositiveInt = 1
    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: Float0 = 1e-6
    warmup_steps: Int0 = 0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    updates_per_batch: PositiveInt = 1
    weight_decay: Float0 = 0.0
    max_grad_norm: Float0 = 1.0
    segment_len: PositiveInt | Literal["auto"] = 2048
    segment_mode: Literal["exact", "detached"] = "exact"
    shard: bool = False
    vision: bool = False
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

    def label(self) -> str:
        return self.name or self.function.rpartition(":")[2]

    def from_user(self, field: str = "function") -> bool:
        """Whether the field names a function of the user's."""
        return isinstance(getattr(self, field), str) and getattr(self, field) not in TERM_CHOICES[field]

    def uses_advantage(self) -> bool:
        return self.weight == "advantage" or (self.weight == "auto" and self.function not in ("sft", "opd"))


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
    balance_coef: Float0 = 0.0
    mask_truncated: bool = False
    overlong_buffer: Int0 = 0
    overlong_penalty: Float0 = 1.0
    whole_rows: bool = False
    teacher: str = ""
    primary: TermConfig = TermConfig()
    overlays: list[OverlayConfig] = []

    def terms(self) -> dict[str, TermConfig]:
        """By their keys in the settings, the primary first."""
        return {"loss.primary": self.primary} | {f"loss.overlays[{i}]": term for i, term in enumerate(self.overlays)}


class LoraConfig(Section):
    rank: Int0 = 0
    alpha: PositiveFloat = 32.0
    targets: list[Text] = []
    merge: bool = True


class EvalConfig(Source):
    every: Int0 = 50
    temperature: Float0 = 0.0
    top_k: Int0 = 0
    top_p: Share = 1.0
    max_prompts: Int0 = 0
    samples: PositiveInt = 1
    pass_at: list[PositiveInt] = []
    sets: list[NamedSource] = []
    keep_best: bool = False

    @property
    def on(self) -> bool:
        return bool(self.path or self.sets)


class CompactionConfig(Section):
    window_size: Int0 = 0
    stride: Int0 = 0


class RepetitionConfig(Section):
    window: PositiveInt = repeats.WINDOW
    stride: PositiveInt = repeats.STRIDE
    threshold: PositiveFloat = repeats.THRESHOLD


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


class LogConfig(Section):
    trackers: list[Text] = []
    project: Text = "flatgrpo"
    run_name: str = ""
    kwargs: dict[str, dict[str, Any]] = {}


class Config(Section):
    output_dir: Path = Path("outputs/demo")
    steps: PositiveInt = 100
    seed: Int0 = 0
    model: ModelConfig
    data: DataConfig = DataConfig()
    rewards: list[RewardConfig] = []
    chat: ChatConfig = ChatConfig()
    environment: EnvironmentConfig = EnvironmentConfig()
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
    log: LogConfig = LogConfig()


def with_source(config: Config, section: str, source: NamedSource) -> Config:
    """The settings as if `source` were the only one of the section "data" or "eval"."""
    copy = config.model_copy(update={"data": config.data.model_copy(), "eval": config.eval.model_copy()})
    for key, value in source.model_dump(exclude={"name", "weight"}, exclude_none=True).items():
        setattr(getattr(copy, section if key in Source.model_fields else "data"), key, value)
    return copy


def all_keys(section: type[BaseModel] = Config, prefix: str = "") -> dict[str, Any]:
    """Every dotted key, with its type."""
    keys = {}
    for name, field in section.model_fields.items():
        keys[prefix + name] = field.annotation
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys |= all_keys(kind, f"{prefix}{name}.")
    return keys


def file_and_flags(argv: Sequence[str]) -> tuple[Path, list[str]]:
    named = bool(argv) and not argv[0].startswith(("--", "-h"))
    return Path(argv[0]) if named else QUICKSTART, list(argv[named:])


def load_config(argv: Sequence[str] | None = None, description: str | None = None) -> Config:
    """Read `[CONFIG] [--section.key VALUE ...]`, and refuse what no command can work with."""
    path, words = file_and_flags(sys.argv[1:] if argv is None else argv)
    config = commandline.read(Config, all_keys(), path, words, description)
    if config.train.optimizer == "sgd" and config.train.weight_decay:
        raise UserError(f'{path}: "sgd" has no weight decay. Set train.weight_decay to 0, or use "adamw".')
    if config.eval.samples > 1 and not config.eval.temperature:
        raise UserError(f"{path}: greedy samples are all the same. Set eval.temperature above 0, or eval.samples to 1.")
    if (k := max(config.eval.pass_at, default=1)) > config.eval.samples:
        raise UserError(f"{path}: pass@{k} needs {k} samples of each prompt. Raise eval.samples.")
    _check_sources(config, path)
    window, stride = config.compaction.window_size, config.compaction.stride
    if window and not 1 <= stride <= window:
        raise UserError(f"{path}: compaction.stride is {stride}. Set it from 1 to compaction.window_size, {window}.")
    try:
        repeats.check_settings(**config.repetition.model_dump())
    except ValueError as error:
        raise UserError(f"{path}: repetition.{error}.") from None
    config.output_dir = config.output_dir.expanduser()
    return config


def _check_sources(config: Config, path: Path) -> None:
    for key, single, sources in (
        ("data.mix", config.data, config.data.mix),
        ("eval.sets", config.eval, config.eval.sets),
    ):
        section, names = key.partition(".")[0], [source.name for source in sources]
        if sources and (unused := [name for name in Source.model_fields if getattr(single, name)]):
            raise UserError(f"{path}: {section}.{unused[0]} does not go with {key}. Move it into a [[{key}]] table.")
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f'{path}: two tables of {key} are named "{twice[0]}". Rename one.')
    if config.data.mix and not any(source.weight for source in config.data.mix):
        raise UserError(f"{path}: every weight of data.mix is 0. Raise one.")
    if (curriculum := config.data.curriculum) not in ("", "learnable") and ":" not in curriculum:
        raise UserError(f'{path}: data.curriculum is "{curriculum}". Use "learnable" or "file.py:function".')
    if config.eval.keep_best and not config.eval.on:
        raise UserError(f"{path}: eval.keep_best needs held-out prompts. Set eval.path or [[eval.sets]].")


def check_sampling(config: Config) -> None:
    """Refuse what our sampler cannot do. A trainer that another program feeds is not held to it."""
    given = config.data.messages_column
    if given and (function := config.loss.primary.function) in ("rl", "opd"):
        raise UserError(
            f"data.messages_column gives conversations that were not sampled, which {function} cannot learn from. "
            'Set loss.primary.function to "sft".'
        )
    if config.compaction.window_size and given:
        raise UserError("Compaction covers sampled turns, not data.messages_column. Set compaction.window_size to 0.")
    if config.data.curriculum and given:
        raise UserError("data.curriculum goes by rewards, and those of data.messages_column have none. Remove it.")
    if config.compaction.window_size and config.infer.engine == "vllm":
        raise UserError(
            'vLLM cannot evict tokens from a row. Set compaction.window_size to 0, or infer.engine to "hf".'
        )
    if config.model.quantize and config.infer.engine == "vllm":
        raise UserError(
            "vLLM would not sample with the trainer's quantised weights. "
            'Set infer.engine to "hf", or remove model.quantize.'
        )
    scored = config.rewards or config.environment.name  # which may have `get_reward`
    if config.infer.resample_rounds and (given or not scored or config.infer.group_size < 2):
        raise UserError(
            "infer.resample_rounds compares the rewards of a sampled group, so it needs a reward, an infer.group_size "
            "above 1 and no data.messages_column. Set it to 0."
        )
    if 0 < config.chat.max_tokens <= config.infer.max_new_tokens and not given:
        raise UserError(
            f"chat.max_tokens is {config.chat.max_tokens}, too few for a prompt and a first turn of "
            f"{config.infer.max_new_tokens} tokens. Raise it, or lower infer.max_new_tokens."
        )


def truncates(settings: InferConfig | EvalConfig) -> bool:
    """Whether top-k or top-p is set."""
    return settings.top_k > 0 or settings.top_p < 1


def check_training(config: Config) -> None:
    """Refuse what the trainer cannot do. An evaluation is not held to it."""
    check_terms(settings := config.loss)
    if settings.overlong_buffer > config.infer.max_new_tokens:
        raise UserError(
            f"loss.overlong_buffer is {settings.overlong_buffer}, more than a completion can have. "
            f"Set it to at most infer.max_new_tokens, {config.infer.max_new_tokens}."
        )
    if 0 < settings.importance_cap < 1:
        raise UserError("loss.importance_cap is below 1, so it would shrink on-policy tokens too. Try 2, or 0 for off.")
    if config.model.quantize and not config.lora.rank:
        raise UserError("Quantised weights cannot learn, so model.quantize needs adapters. Set lora.rank, such as 16.")
    if config.model.quantize and config.train.shard and config.train.ranks > 1:
        raise UserError("Quantised weights cannot be sharded. Set train.shard to false, or remove model.quantize.")
    distils = any(term.function == "opd" for term in settings.terms().values())
    if distils and not settings.teacher:
        raise UserError("An opd term needs a teacher. Set loss.teacher to a hub name or folder.")
    if settings.teacher and not distils:
        raise UserError('loss.teacher is set, but no term uses it. Set loss.primary.function to "opd", or remove it.')


def check_terms(settings: LossConfig) -> None:
    for place, (key, term) in enumerate(settings.terms().items()):
        for field, built_in in TERM_CHOICES.items():
            if term.from_user(field) and ":" not in (spec := getattr(term, field)):
                choices = "a number, " * (field == "weight") + ", ".join(f'"{choice}"' for choice in built_in)
                raise UserError(f'{key}.{field} is "{spec}". Use {choices} or "file.py:function".')
        if not re.fullmatch(r"[\w.-]+", name := term.label()):
            raise UserError(f'{key}.name is "{name}". Use only letters, digits, "_", "-" and ".".')
        if (name in ("sft", "opd") and name != term.function) or (name == "rl" and place):
            owner = "the primary term" if name == "rl" else f"the built-in {name} term"
            raise UserError(f'{key} is named "{name}", which is kept for {owner}. Set {key}.name to another name.')
        if name in [other.label() for other in settings.terms().values()][:place]:
            raise UserError(f'Two loss terms are named "{name}". Set {key}.name to another name.')
        if term.tau != 1 and not term.uses_advantage():
            raise UserError(f'{key}.tau scales the advantage, which is not its weight. Set {key}.weight = "advantage".')
        if term.function in ("rl", "opd") and term.mask in ("prompt", "all"):
            raise UserError(
                f'{key}.mask is "{term.mask}", but {term.function} holds only for tokens that the policy sampled. '
                'Use "completion", or an sft term.'
            )
