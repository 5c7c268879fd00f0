"""Serve a run's weights through the endpoint that its agent was trained on, until Ctrl-C.

    python serve.py RUN [--step N] [--port 8000] [--host 127.0.0.1] [--temperature T]

It takes the newest weights, with the run's chat template, limits and sampling settings. It prints the address and a new
key. To choose the key, set FLATGRPO_API_KEY. See docs/agents.md.
"""

import argparse
import asyncio
import math
import os
import secrets
from pathlib import Path

from flatgrpo import launch, workers
from flatgrpo.agents.endpoint import Client, Endpoint
from flatgrpo.agents.session import Session
from flatgrpo.config import Config
from flatgrpo.engine import AsyncEngine, load_engine
from flatgrpo.errors import UserError, log
from flatgrpo.prompts.source import Encoder
from flatgrpo.runs import history, weights
from flatgrpo.trajectory import Trajectory

REMEMBERED_CALLS = 500  # then a new session begins, in which an older conversation is tokenised anew


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=lambda text: Path(text).expanduser(), help="the run's output_dir")
    parser.add_argument(
        "--step", type=int, help="serve the weights after so many steps; 0 is the model before training"
    )
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    parser.add_argument("--temperature", type=float, help="0 is greedy; default: the run's infer.temperature")
    flags = parser.parse_args()
    record = history.read_record(flags.run, way_out="Name another run.")
    if record is None:
        raise UserError(f"{flags.run} has no config.json. Name the output_dir of a run.")
    if not 0 <= (flags.temperature or 0) < math.inf:
        raise UserError(f"--temperature is {flags.temperature}. Set it to 0 or more.")
    config = weights.check_fits_run(record.config.model_copy(update={"output_dir": flags.run}))
    if flags.temperature is not None:
        config.infer.temperature = flags.temperature
    endpoint = Endpoint(flags.host, flags.port, flags.run.resolve().name)

    saved = weights.SavedStep.find(config, flags.step)
    if saved.folder and config.chat.template:  # the weights have a copy, wherever that file is by now
        config.chat.template = str(saved.folder / "chat_template.jinja")
    encoder = Encoder.load(config)
    if not encoder.tokenizer.chat_template:
        raise UserError(f"The model of {flags.run} has no chat template, so it cannot take messages.")
    engine = load_engine(config, encoder.tokenizer, in_run=bool(config.lora.rank))
    saved.load_into(engine)
    log(f"Serving {flags.run} after {saved.version.number} steps.")
    async_engine = AsyncEngine(engine, encoder.template, config.infer, config.infer.stop, lockstep=False)
    workers.run(serve(endpoint, async_engine, encoder, config))


async def serve(endpoint: Endpoint, engine: AsyncEngine, encoder: Encoder, config: Config) -> None:
    """To the endpoint, this is one episode that never ends."""
    key = os.getenv("FLATGRPO_API_KEY") or f"sk-{secrets.token_hex(24)}"

    def new_session() -> Session:
        seed, infer = (secrets.randbits(64),), config.infer
        return Session(
            engine, Trajectory(encoder, "The request"), seed, infer.max_new_tokens, math.inf, infer.json_schema or None
        )

    client = endpoint.clients[key] = Client(new_session())
    async with endpoint.serving(), engine.serving():
        shown = "$FLATGRPO_API_KEY" if os.getenv("FLATGRPO_API_KEY") else key
        print(f"export OPENAI_BASE_URL={endpoint.origin}/v1 OPENAI_API_KEY={shown}")
        print(f"export ANTHROPIC_BASE_URL={endpoint.origin} ANTHROPIC_API_KEY={shown}", flush=True)
        while True:
            await asyncio.sleep(1)
            if client.session.trajectory.count > REMEMBERED_CALLS:  # or memory would grow for ever
                old, client.session = client.session, new_session()
                client.session.tool_calls = old.tool_calls + REMEMBERED_CALLS  # no conversation gets an id twice
                client.attempts.clear()
                client.histories = dict(list(client.histories.items())[-REMEMBERED_CALLS:])
                await asyncio.gather(*old.running)
                await old.close()


if __name__ == "__main__":
    launch.run_script(main, "server")
