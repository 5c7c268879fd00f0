# type: ignore
"""TRANSITION: runs/evaluation.py on the old Task."""

from types import SimpleNamespace as Bag

from flatgrpo import episode as episodes, texts, turns
from flatgrpo.engine import sampling
from flatgrpo.envs import instances as environments
from flatgrpo.prompts import sources as prompts, tables
from flatgrpo.runs.evaluation import Evaluator
from flatgrpo.runs.run_dir import Job, RunDir, _is_live


class OldSource:
    def __init__(self, old):
        self.old, self.name, self.digest, self.settings = old, old.label, tables.digest(old.dataset), old.config.data

    def __len__(self):
        return len(self.old.dataset)

    def has_images(self):
        return prompts.has_images(self.old)

    def take(self, rows):
        return prompts.take(self.old, rows)


def evaluator(task, config):
    sources = {x.label: OldSource(x) for x in [*task.sets.values()] or [task.held_out]}
    samples = config.eval.samples
    own = config.eval.model_dump(include={"temperature", "top_k", "top_p"})
    settings = config.infer.model_copy(update={"group_size": samples} | own)
    per_batch = max(1, settings.batch_size // samples)

    def evaluate(model, asked, _):
        seeds, found = [(config.seed, sampling.EVAL_STREAM, 0, prompt.id) for prompt in asked], []
        with environments.closing(task.stage):
            played = turns.play(model, task, config, sources[asked[0].source].old, asked, seeds, settings)
            for at in range(0, len(played), per_batch * samples):
                found += episodes.score(played[at : at + per_batch * samples], task, config, config.steps)
        new = []
        for e, scores in zip(played, found, strict=True):
            columns = {name: cell for name, cell in e.prompt.columns.items() if name != "rendered_prompt"}
            own = {"columns": columns, "text": e.rows[0].prompt, "answer": texts.answer(columns.get("answer"))}
            new.append(
                Bag(
                    prompt=Bag(
                        **{k: getattr(e.prompt, k) for k in ("content", "images", "tools", "source", "id")} | own
                    ),
                    scores=scores,
                    completion="\n".join(turn for row in e.rows for turn in row.turns),
                    messages=e.messages,
                    finish_reason="error" if e.failure else e.finish_reason,
                    completion_ids=range(sum(sum(row.mask) for row in e.rows)),
                )
            )
        return [new[at : at + samples] for at in range(0, len(new), samples)]

    size = per_batch * (1 if config.environment.name else 16)
    bag = Bag(rewards=task.rewards, held_out=[*sources.values()], multi_turn=task.multi_turn)
    bag.evaluate, bag.eval_batch_size = evaluate, size
    return Evaluator(bag, config)


def is_due(config, step):
    return RunDir(config)._is_eval_step(step)


def _part(config, version, worker):
    return RunDir(config).eval_parts(version.number) / f"part-{worker:03d}-of-{config.infer.workers:03d}.parquet"


def needs(config, version, worker):
    is_missing = is_due(config, version.number) and not _is_live(_part(config, version, worker), version)
    return is_missing and not RunDir(config).result(version)


def evaluate(model, task, config, version, worker):
    (path := _part(config, version, worker)).parent.mkdir(parents=True, exist_ok=True)
    evaluator(task, config).write_part(Job(version, version.number, worker, path, True), model, None)
