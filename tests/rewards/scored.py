"""Score a few texts with functions that a test defines."""

from flatgrpo import workers
from flatgrpo.config import InferConfig, RewardConfig
from flatgrpo.rewards.reward import load_rewards
from flatgrpo.rewards.scoring import Scorer

BATCH = {"prompts": ["p", "p", "q", "q"], "completions": ["1", "2", "bad", "4"]}


def score(rewards, columns=BATCH, turns=None, environments=None, notes=None, **settings):
    """`settings` are those of [infer] without their `reward_`. By default nothing is retried, and no worker starts."""
    defaults = {"retries": 0, "pause": 0.01, "concurrency": 1, "timeout": 60}
    on_error = "invalid" if settings.pop("invalid", False) else "stop"
    infer = InferConfig(on_reward_error=on_error, **{f"reward_{k}": v for k, v in (defaults | settings).items()})
    count = len(columns["completions"])
    columns = {"prompts": [""] * count, "completion_ids": [[1]] * count} | columns
    columns = {"group_ids": [columns["prompts"].index(prompt) for prompt in columns["prompts"]]} | columns
    turns = turns or [[len(ids)] for ids in columns["completion_ids"]]
    return workers.run(Scorer(rewards, infer, notes).score(columns, turns, environments, global_step=1, max_steps=4))


def from_file(folder, source, *names, **kwargs):
    """Rewards that worker processes can load."""
    (folder / "functions.py").write_text(source)
    return load_rewards([RewardConfig(name=f"{folder}/functions.py:{name}", kwargs=kwargs) for name in names])
