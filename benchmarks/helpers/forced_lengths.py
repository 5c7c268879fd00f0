"""The reward file of versus_trl.py's runs. Loading it also makes the sampler give each row a fixed length."""

import json
import os

import tool_work

from flatgrpo import sampler
from flatgrpo.chat.template import ChatTemplate
from flatgrpo.engine import Engine, hf

LENGTHS = json.loads(os.environ["FORCED_LENGTHS"])  # of a group's rows: in the warm-up step, and after it
draw_uniforms = sampler.draw_uniforms


def forced_uniforms(seed, group_size, max_new_tokens):
    """A request ends when its random numbers do."""
    _, _, step, _ = seed
    rows = draw_uniforms(seed, group_size, max_new_tokens)
    return [row[:length] for row, length in zip(rows, LENGTHS[step > 0], strict=True)]


def forced_add_token(engine, request, token, *rest, add_token=Engine.add_token):
    """With tools, a turn ends with a call and the end token."""
    end, turn = len(engine.tokenizer) - 1, request.session.trajectory.count
    forced = tool_work.forced_token(len(request.ids), len(request.uniforms), turn, end)
    return add_token(engine, request, forced or (token if token < end - 2 else 1), *rest)


sampler.draw_uniforms = forced_uniforms
if os.environ["FORCED_TURNS"] == "1":
    hf.eos_token_ids = ChatTemplate.stop_token_ids = lambda *_: set()
else:
    Engine.add_token = forced_add_token


def rank_in_group(completions, **_):
    """No advantage is zero, so no row is skipped."""
    return [float(row % len(LENGTHS[0])) for row in range(len(completions))]
