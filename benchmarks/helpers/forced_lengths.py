"""The reward file of versus_trl.py's runs. Loading it also makes the sampler give each row a fixed length."""

import itertools
import json
import os

from flatgrpo.engine import sampling

LENGTHS = json.loads(os.environ["FORCED_LENGTHS"])  # of a group's rows: in the warm-up step, and after it
steps, unforced = itertools.count(), sampling.sample


def sample(model, tokenizer, prompts, seeds, settings, window, room, *images):
    room = [LENGTHS[next(steps) > 0]] * len(prompts)
    return unforced(model, tokenizer, prompts, seeds, settings, window, room, *images)


sampling.sample, sampling.end_tokens = sample, lambda *_: set()


def rank_in_group(completions, **_):
    """No advantage is zero, so no row is skipped."""
    return [float(row % len(LENGTHS[0])) for row in range(len(completions))]
