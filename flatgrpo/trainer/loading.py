"""Load the models that a trainer needs, and choose which of their weights learn."""

import torch
from transformers import PreTrainedModel

from flatgrpo.config import Config
from flatgrpo.errors import UserError, log
from flatgrpo.model import attention, loading as models, lora, stacking, vision
from flatgrpo.trainer import balance, sharding
from flatgrpo.trainer.distributed import World
from flatgrpo.trainer.forward_backward import Policy


def load_policies(config: Config, dtype: torch.dtype, world: World) -> tuple[Policy, Policy | None, Policy | None]:
    """The policy, the reference and the teacher. What is trained is float32, and a frozen model the compute type."""
    shard = config.train.shard and world.size > 1
    if shard and config.model.quantize:  # torchrun may have started more ranks than train.ranks says
        raise UserError("Quantised weights cannot be sharded. Set train.shard to false, or remove model.quantize.")

    def load(name: str, learns: bool, quantize: str = config.model.quantize) -> Policy:
        master = learns and (shard or not config.lora.rank)  # FSDP2 wants one type in a layer
        held = torch.float32 if master else dtype
        if shard:
            model, absent = sharding.open_model(name, held, config.model.processor_kwargs, world)
        else:
            model = models.load_model(name, held, world.device, quantize)
            vision.use_processor(model, name, config.model.processor_kwargs)
        policy = Policy(model, dtype).requires_grad_(learns)
        if learns:
            choose_trained(policy.model, config, world)
        if learns and config.loss.balance_coef:
            balance.top_k(policy.model)  # refuses a model with no routers
        if config.compaction.window_size:
            attention.require_fast_path(policy.model, "compaction.window_size is set")
        if shard:
            sharding.shard(policy, world, absent)
        return policy

    policy, reference = load(config.model.name, learns=True), None
    if config.loss.kl_coef and config.lora.rank and not shard:  # a sharded layer can have only one root
        reference = Policy(policy.model, dtype, adapters_off=True)
    elif config.loss.kl_coef:
        reference = load(config.model.name, learns=False)
    return policy, reference, load(config.loss.teacher, learns=False, quantize="") if config.loss.teacher else None


def choose_trained(model: PreTrainedModel, config: Config, world: World) -> None:
    """Freeze the vision tower unless it is to be trained. With LoRA, freeze all and add the adapters."""
    tower = vision.tower_parameters(model)
    if config.train.vision and not tower:
        raise UserError(f'train.vision is set, but "{config.model.name}" has no vision tower. Set it to false.')
    for parameter in tower:
        parameter.requires_grad_(config.train.vision)
    if config.lora.rank:
        lora.add(model, config, torch.float32)
        stacking.check(model)
        if world.rank == 0 and (note := lora.note_on_experts(model)):
            log(f"trainer: {note}")
