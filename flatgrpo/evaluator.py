"""Play the held-out prompts, and write a record of each sample. runs/evaluation.py turns records into a result."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from flatgrpo import rollouts
from flatgrpo.config import Config
from flatgrpo.engine import Engine
from flatgrpo.episode import Episode
from flatgrpo.errors import UserError
from flatgrpo.files import atomic
from flatgrpo.model.loading import revision
from flatgrpo.prompts.tables import as_text
from flatgrpo.redact import redact
from flatgrpo.runs import history
from flatgrpo.runs.evaluation import Record, Result, write_records
from flatgrpo.runs.run_dir import Job, Version
from flatgrpo.sampler import RunEpisode, Sampler
from flatgrpo.task import Task

SET_SETTINGS = {"prompt_column", "answer_column", "prompt_template", "system_prompt"}  # what a set may have of its own
# A comparison of two results names those of these that differ. It checks the rewards and the prompts by themselves.
NOTED_SETTINGS = ("model.dtype", "model.quantize", "model.processor_kwargs", "data.chat")


class Evaluator:
    """Make it right after the task, since it notes the user's files as they are then."""

    def __init__(self, task: Task, config: Config) -> None:
        config = config.model_copy(update={"rewards": config.eval_rewards})
        self.task, self.config = task, config
        self.headline, self.accuracy_of = task.headline() if config.eval.on else ("", "")
        scoring = Config(model=config.model, output_dir=config.output_dir, rewards=config.rewards)
        scoring.chat, scoring.environment, scoring.agent = config.chat, config.environment, config.agent
        self.code = {name: x for name, x in history.digests(scoring).items() if name.startswith("user/")}
        # The hash covers all but the weights that a result depends on, in whatever order the sets come and wherever
        # they lie. Results with equal hashes can be compared. Stored runs hold such hashes, so keep the formula.
        asked = {x.name: [x.digest, x.settings.model_dump(include=SET_SETTINGS)] for x in task.held_out}
        settings = history.flattened(redact(config.model_dump(mode="json", exclude_defaults=True)))
        settings = {key: value for key, value in settings.items() if history.changes_scoring(key)}
        if self.headline == "accuracy" and self.accuracy_of != f"reward_{task.eval_rewards[0].name}":
            settings["accuracy"] = self.accuracy_of
        self.hash = hashlib.sha256(json.dumps([asked, settings, self.code], sort_keys=True).encode()).hexdigest()[:16]

    def write_part(self, job: Job, engine: Engine, run_episode: RunEpisode) -> None:
        """Do a sampler's job. The part gets into the run folder only once it is whole."""
        with tempfile.TemporaryDirectory() as folder:
            local = Path(folder, "part")
            self.play(local, engine, run_episode, job.version, job.worker, self.config.infer.workers)
            with atomic(job.path) as temporary:
                shutil.copyfile(local, temporary)

    def play(
        self,
        target: Path,
        engine: Engine,
        run_episode: RunEpisode,
        version: Version | None = None,
        part: int = 0,
        parts: int = 1,
    ) -> None:
        """Write the records of one of `parts` parts to `target`. The parts take the rows of each set in turn."""
        task, sampler = self.task, Sampler(self.task, engine, run_episode, is_eval=True)

        def records() -> Iterator[Record]:
            for source in task.held_out:  # a set shares no batch with another, so it scores as it does alone
                rows = range(part, len(source), parts)
                for first in range(0, len(rows), task.eval_batch_size):
                    prompts = source.take(rows[first : first + task.eval_batch_size])
                    prompts.sort(key=lambda prompt: -len(prompt.ids))  # so that an engine that pads adds little
                    if prompts:  # all of these rows may have been skipped
                        for group in sampler.evaluate(prompts):
                            yield from map(self._record, group, range(len(group)))

        write_records(target, self._about(version), records())

    def _record(self, episode: Episode, sample: int) -> Record:
        prompt, scores = episode.prompt, episode.scores
        # The key is equal for the same question and answer, in whatever row, set or chat template.
        said = [prompt.content] if isinstance(prompt.content, str) else [x.get("content") for x in prompt.content]
        images = [hashlib.sha256(file).hexdigest() for file in prompt.images]
        # An environment or an agent makes its task from the whole row.
        judged_by = prompt.columns if self.task.held_out[0].has_environment else as_text(prompt.columns.get("answer"))
        logged = {name: value for name, value in scores.items() if rollouts.is_metric(name) or name.startswith("text/")}
        return scores | {
            "set": prompt.source,
            "prompt_id": prompt.row,
            "prompt_key": hashlib.sha256(as_text([said, prompt.tools, images, judged_by]).encode()).hexdigest()[:24],
            "sample": sample,
            "prompt": as_text(prompt.text),
            "answer": prompt.answer,
            "completion": as_text(episode.completion),
            "messages": as_text(episode.messages) if self.task.multi_turn or self.task.agent else None,
            "finish_reason": episode.finish_reason,
            "tokens": len(episode.completion_ids),
            "logged": as_text(logged) if logged else None,
        }

    def _about(self, version: Version | None) -> Result:
        """The metadata of a part. Its `result` has no scores yet."""
        config, rewards = self.config, self.task.eval_rewards
        functions = {f"reward_{reward.name}": as_text(redact(reward.kwargs, "kwargs")) for reward in rewards}
        summed = sorted([x.name, x.weight, functions[f"reward_{x.name}"]] for x in rewards if x.weight)
        settings = history.flattened(redact(config.model_dump(mode="json", exclude={"rewards"})))
        result = name_weights(config.model.name, version) | {"eval_hash": self.hash}
        return {
            "weights_id": result["weights_id"],
            "eval_hash": self.hash,
            "result": result,
            "scores": functions | {"reward": summed},
            "settings": {
                k: v for k, v in settings.items() if history.changes_scoring(k) or k.startswith(NOTED_SETTINGS)
            },
            "code": sorted(self.code.values()),
            "summariser": {  # the arguments of `evaluation.Summariser`
                "score_names": ["reward", *functions],
                "sets": [source.name for source in config.eval.sets],
                "samples": config.eval.samples,
                "pass_at": config.eval.pass_at,
                "counts_errors": config.infer.on_reward_error == "invalid",
                "headline": self.headline,
                "accuracy_of": self.accuracy_of,
                "sets_in_training": self.task.sets_in_training,
            },
        }


def name_weights(model: str, version: Version | None) -> Result:
    """Whose result it is: `version` of a run that began with `model`, or else that model itself."""
    found = None
    with suppress(OSError, ValueError, UserError):  # a run goes on after its base has been deleted
        found = revision(model)
    with suppress(OSError, ValueError, TypeError):  # a version.json may be another program's
        version = version or Version.read(Path(model))
    step, weights_id = (version.number, version.id) if version else (None, None)
    return {"model": model, "model_revision": found, "step": step, "weights_id": weights_id}
