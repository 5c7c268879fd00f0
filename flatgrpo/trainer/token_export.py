"""TRANSITION"""

from flatgrpo import rollouts
from flatgrpo.config import truncates
from flatgrpo.files import step_name


def write(config, step, rank, ranks, batch):
    path = config.output_dir / "tokens" / step_name(step) / f"part-{rank:03d}-of-{ranks:03d}.parquet"
    rollouts.write_table(path, batch.token_table(truncates(config.infer)))
