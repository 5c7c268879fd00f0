"""The reward file of versus_trl.py's runs. Loading it also makes the sampler give each row a fixed length."""

import json
import os

from flatgrpo import sampler
from flatgrpo.chat.template import ChatTemplate
from flatgrpo.engine import hf

LENGTHS = json.loads(os.environ["FORCED_LENGTHS"])  # of a group's rows: in the warm-up step, and after it
draw_uniforms = sampler.draw_uniforms


def forced_uniforms(seed, group_size, max_new_tokens):
    """A request ends when its random numbers do."""
    _, _, step, _ = seed
    rows = draw_uniforms(seed, group_size, max_new_tokens)
    return [row[:length] for row, length in zip(rows, LENGTHS[step > 0], strict=True)]


sampler.draw_uniforms, hf.eos_token_ids = forced_uniforms, lambda *_: set()
ChatTemplate.stop_token_ids = lambda *_: set()


def rank_in_group(completions, **_):
    """No advantage is zero, so no row is skipped."""
    return [float(row % len(LENGTHS[0])) for row in range(len(completions))]
