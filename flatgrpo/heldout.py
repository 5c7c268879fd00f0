"""Held-out accuracy, reward and pass@k. In a run each sampler scores a part, and the last to finish joins them."""

import hashlib
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from statistics import fmean, stdev
from typing import IO, Any

from torch.utils.tensorboard import SummaryWriter

from flatgrpo import episode as episodes, nfs, rollouts, texts, turns
from flatgrpo.config import Config
from flatgrpo.engine import sampling
from flatgrpo.envs import instances as environments
from flatgrpo.episode import Episode, Group
from flatgrpo.errors import UserError, log
from flatgrpo.files import atomic, remove, step_name, write_json, writing
from flatgrpo.model import loading as models
from flatgrpo.prompts import sources as prompts, tables
from flatgrpo.prompts.sources import Prompt, Prompts
from flatgrpo.runs import best, evaluated, history, metrics, model_card as card, resume, versions
from flatgrpo.runs.versions import Version
from flatgrpo.task import Task

BATCHES_AT_ONCE = 16
ASKING = {"prompt_column", "answer_column", "prompt_template", "system_prompt"}  # what a set may have of its own
# A comparison names those of these that differ. The rewards and the prompts it checks by themselves.
NOTED = (*best.MEASURING, "model.dtype", "model.quantize", "model.processor_kwargs", "data.chat")


def score_part(
    model: sampling.Model, task: Task, config: Config, part: int, parts: int, file: IO[bytes] | None = None
) -> list[dict[str, Any]]:
    """For each prompt in one of `parts` parts, its set, its id and its samples' rewards. They can be stored as JSON.

    The samples' records, with their texts, go to `file`.
    """
    scores = []
    with evaluated.writer(file, _score_names(task)) if file else nullcontext() as add:
        for source in _sources(task):
            for portion in _score_set(model, task, config, source, part, parts):
                scores += [
                    {"set": source.label, "prompt_id": prompt.id, "samples": [own for _, own in group]}
                    for prompt, group in portion
                ]
                if add:
                    add([record for prompt, group in portion for record in _records(prompt, group, task)])
    return scores


def _score_names(task: Task) -> list[str]:
    return ["reward", *(f"reward_{reward.name}" for reward in task.rewards)]


def _sources(task: Task) -> list[Prompts]:
    assert task.held_out is not None
    return [*task.sets.values()] or [task.held_out]


def _score_set(
    model: sampling.Model, task: Task, config: Config, source: Prompts, part: int, parts: int
) -> Iterator[list[tuple[Prompt, Group]]]:
    """A set shares no batch with another, and its seeds are those that it would have alone."""
    samples = config.eval.samples
    own_settings = config.eval.model_dump(include={"temperature", "top_k", "top_p"})
    settings = config.infer.model_copy(update={"group_size": samples} | own_settings)
    # Many batches go to the sampler at once, so that it can refill its places. A reward gets one, in its time limit.
    per_batch = max(1, settings.batch_size // samples)
    at_once = 1 if config.environment.name else BATCHES_AT_ONCE  # each episode holds an instance until it is scored
    for asked in _portions(source, part, parts, per_batch * at_once):
        seeds, found = [(config.seed, sampling.EVAL_STREAM, 0, prompt.id) for prompt in asked], []
        with environments.closing(task.stage):
            played = turns.play(model, task, config, source, asked, seeds, settings)
            for at in range(0, len(played), per_batch * samples):  # a reward with a schedule is judged at its end
                found += episodes.score(played[at : at + per_batch * samples], task, config, config.steps)
        scored = list(zip(played, found, strict=True))
        yield [(prompt, scored[place * samples : (place + 1) * samples]) for place, prompt in enumerate(asked)]


def _records(prompt: Prompt, group: Group, task: Task) -> list[evaluated.Record]:
    common = {"set": prompt.source, "prompt_id": prompt.id, "prompt_key": _key(prompt, task)}
    common["answer"] = texts.answer(prompt.columns.get("answer"))
    return [common | {"sample": place} | _sample(*both, task) for place, both in enumerate(group)]


def _sample(episode: Episode, scores: dict[str, Any], task: Task) -> evaluated.Record:
    logged = {name: value for name, value in scores.items() if rollouts.is_figure(name) or name.startswith("text/")}
    return {name: scores.get(name) for name in (*_score_names(task), "scoring_error")} | {
        "prompt": texts.of(episode.rows[0].prompt),
        "completion": texts.of("\n".join(turn for row in episode.rows for turn in row.turns)),
        "messages": texts.of(episode.messages) if task.multi_turn else None,
        "finish_reason": "error" if episode.failure else episode.finish_reason,
        "tokens": sum(sum(row.mask) for row in episode.rows),
        "logged": texts.of(logged) if logged else None,
    }


def _key(prompt: Prompt, task: Task) -> str:
    """Equal for the same question and answer, in whatever row, set or chat template."""
    said = [prompt.content] if isinstance(prompt.content, str) else [m.get("content") for m in prompt.content]
    row = {name: cell for name, cell in prompt.columns.items() if name != "rendered_prompt"}
    judged_by = row if task.stage.kind else texts.of(row.get("answer"))  # an environment makes its task from the row
    images = [hashlib.sha256(file).hexdigest() for file in prompt.images]
    return hashlib.sha256(texts.of([said, prompt.tools, images, judged_by]).encode()).hexdigest()[:24]


def name_model(config: Config, version: Version | None) -> dict[str, Any]:
    """Whose result it is: `version` of a run from `model.name`, or else that model itself."""
    name, revision = config.model.name, None
    with suppress(OSError, ValueError, UserError):  # a run goes on after its base has been deleted
        revision = models.revision(name)
    with suppress(OSError, ValueError, TypeError):  # a version.json may be another program's
        version = version or versions.read(Path(name))
    return {
        "model": name,
        "model_revision": revision,
        "step": version and version.number,
        "weights_id": version and version.id,
    }


def describe(task: Task, config: Config, result: dict[str, Any], digests: dict[str, str]) -> dict[str, Any]:
    """For the records' metadata. `digests` are those of the user's files when they were read, if that is long ago."""
    scores: dict[str, Any] = {f"reward_{reward.name}": texts.of(reward.kwargs) for reward in task.rewards}
    summed = sorted([x.name, x.weight, scores[f"reward_{x.name}"]] for x in task.rewards if x.weight)
    flat = resume.flattened(config.model_dump(mode="json", exclude={"rewards"}))
    settings = {key: flat[key] for key in flat if key.startswith(NOTED) and not key.endswith(".concurrency")}
    files = best.scoring_files(config).items()
    code = sorted(digests.get(name) or hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files)
    return {"result": result, "scores": scores | {"reward": summed}, "settings": settings, "code": code}


def _portions(source: Prompts, part: int, parts: int, size: int) -> Iterator[list[Prompt]]:
    """One part's prompts, at most `size` at a time. Images are read only when their turn comes."""
    rows = range(len(source.dataset))
    if prompts.has_images(source):
        rows = rows[part::parts]
        return filter(None, (prompts.take(source, rows[first : first + size]) for first in range(0, len(rows), size)))
    mine = sorted(prompts.take(source, rows), key=lambda prompt: -len(prompt.ids))[part::parts]  # about equal work
    return (mine[first : first + size] for first in range(0, len(mine), size))


def summarise(scores: list[dict[str, Any]], task: Task, config: Config) -> dict[str, Any]:
    """The result, from the prompts of all parts. With `eval.sets`, each set counts the same, whatever its size."""
    if not task.sets:
        return _summarise_set(scores, task, config)
    sets = {name: _summarise_set([x for x in scores if x["set"] == name], task, config) for name in task.sets}
    result: dict[str, Any] = {}
    for key in dict.fromkeys(key for own in sets.values() for key in own):
        having = [own for own in sets.values() if own.get(key.removeprefix("stderr_")) is not None]
        values = [own[key] for own in having]
        # A mean of only some sets would pass for that of all, and eval.keep_best would be blind to the others.
        of_all = key.removeprefix("stderr_") in ("accuracy", "reward") or key.startswith(("pass@", "stderr_pass@"))
        if not values or None in values or (of_all and len(having) < len(sets)):
            result[key] = None
        elif key.startswith("stderr_"):  # the variances of independent means add up
            result[key] = math.sqrt(math.fsum(value**2 for value in values)) / len(values)
        else:
            result[key] = sum(values) if key in ("prompts", "scored") else fmean(values)
    return result | {"samples": config.eval.samples, "sets": sets}


def _summarise_set(scores: list[dict[str, Any]], task: Task, config: Config) -> dict[str, Any]:
    """Means over the prompts, and their standard errors. A prompt's samples count as one observation."""

    def given(name: str) -> list[list[float]]:  # for each prompt that has any, its values
        found = ([sample[name] for sample in prompt["samples"] if sample[name] is not None] for prompt in scores)
        return [values for values in found if values]

    names = [f"reward_{reward.name}" for reward in task.rewards]
    verdicts = given(names[0])
    if not all(value in (0, 1) for values in verdicts for value in values):
        verdicts = []  # the first reward does not say right or wrong
    by_prompt = {"accuracy": [fmean(values) for values in verdicts]}
    by_prompt |= {name: [fmean(values) for values in given(name)] for name in ("reward", *names)}
    for k in sorted(config.eval.pass_at or {1, config.eval.samples}):
        by_prompt[f"pass@{k}"] = [pass_at(k, len(values), values.count(1)) for values in verdicts if len(values) >= k]

    result: dict[str, float | None] = {}
    for name, values in by_prompt.items():
        result[name] = fmean(values) if values else None
        result[f"stderr_{name}"] = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    if config.infer.on_reward_error == "invalid":
        failed = ["scoring_error" in sample for prompt in scores for sample in prompt["samples"]]
        result["reward_error_frac"] = fmean(failed) if failed else None
    samples = [sample for prompt in scores for sample in prompt["samples"]]
    for name in sorted(filter(rollouts.is_figure, {name for sample in samples for name in sample})):
        result[name] = fmean(sample[name] for sample in samples if name in sample)
    return result | {"prompts": len(scores), "scored": len(by_prompt["reward"]), "samples": config.eval.samples}


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one (arXiv:2107.03374)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def is_due(config: Config, step: int) -> bool:
    return config.eval.on and (step == config.steps or step % (config.eval.every or config.steps) == 0)


def needs(config: Config, version: Version, worker: int) -> bool:
    """Whether this sampler has a part to score, or finds parts that nobody lived to join."""
    if not is_due(config, version.number):
        return False
    written = [path.exists() for path in _parts(config, version)]  # first: they go once the result is there
    return (not written[worker] or all(written)) and not _is_recorded(config, version)


@nfs.retried
def evaluate(model: sampling.Model, task: Task, config: Config, version: Version, worker: int) -> None:
    out, parts, step, measure = config.output_dir, _parts(config, version), version.number, _measure(task, config)
    if config.eval.keep_best:  # the trainer does not prune a version that has this folder
        with best.lock(out, "sampler"), writing(parts[worker].parent):
            if _is_recorded(config, version):
                return
            parts[worker].parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:

        def score(part: int) -> tuple[list[dict[str, Any]], IO[bytes]]:
            file = stack.enter_context(tempfile.TemporaryFile())
            return score_part(model, task, config, part, len(parts), file), file

        def stored_or_scored(part: int) -> tuple[list[dict[str, Any]], IO[bytes]]:
            # One from before a resume may be of other sets. Its sampler takes it for done, so it falls to us.
            stored, records = json.loads(parts[part].read_text()), parts[part].with_suffix(".parquet")
            fits = isinstance(stored, dict) and stored["measure"] == measure and records.exists()
            return (stored["scores"], stack.enter_context(records.open("rb"))) if fits else score(part)

        named, mine = name_model(config, version), None if parts[worker].exists() else score(worker)
        stack.enter_context(best.lock(out, "sampler"))
        if _is_recorded(config, version) or not _newest_from(config, version):
            return
        if mine is not None:  # here and below, the JSON comes last and says that the records are there
            with atomic(parts[worker].with_suffix(".parquet")) as temporary, temporary.open("wb") as copy:
                mine[1].seek(0)
                shutil.copyfileobj(mine[1], copy)
            write_json(parts[worker], {"measure": measure, "scores": mine[0]})
        if not all(path.exists() for path in parts):
            return
        scores, files = zip(*map(stored_or_scored, range(len(parts))), strict=True)
        result = summarise([prompt for part in scores for prompt in part], task, config)
        record = named | result
        if not (newest := _newest_from(config, version)):
            return
        if config.eval.keep_best and not best.offer(config, record, measure, newest):
            log(f"sampler: the weights after {step} steps are gone, so their held-out result is not recorded.")
            return
        evaluated.join(files, evaluated.path(out, step), describe(task, config, record, history.last_digests(out)))
        write_json(_result(config, version), record)
        for file in files:  # NFS keeps a deleted file that is open, and so its folder
            file.close()
        for folder in (out / "evals").glob(".shares-*"):  # also those that a killed sampler left
            remove(folder)
    if step >= config.steps:
        card.write(out)
    sets = result.pop("sets", {})
    with SummaryWriter(out / "tensorboard" / "eval", purge_step=step) as writer:
        metrics.to_tensorboard(writer, step, result, prefix="eval/")
        for name, own in sets.items():
            metrics.to_tensorboard(writer, step, own, prefix=f"eval/{name}/")
    each = "".join(f"  |  {name}: {_shown(own)}" for name, own in sets.items())
    log(f"held-out after {step} steps: {_shown(result)}{each}")


def _shown(result: dict[str, Any]) -> str:
    means = "".join(f"{name} {result[name]:.3f}  " for name in ("accuracy", "reward") if result[name] is not None)
    return f"{means}({result['scored']} of {result['prompts']} prompts scored)"


def _measure(task: Task, config: Config) -> str:
    """Equal for results that can be joined or compared, in whatever order the sets come and wherever they lie."""
    asked = {x.label: [tables.digest(x.dataset), x.config.data.model_dump(include=ASKING)] for x in _sources(task)}
    return best.measure_of(config, asked)


def _newest_from(config: Config, version: Version) -> Version | None:
    """The newest weights, unless a resume has abandoned `version`."""
    newest = versions.newest(config.output_dir)
    return newest if newest and newest.descends_from(version.id) else None


def _result(config: Config, version: Version) -> Path:
    return config.output_dir / "evals" / f"{step_name(version.number)}.json"


@nfs.retried
def _is_recorded(config: Config, version: Version) -> bool:
    try:
        return json.loads(_result(config, version).read_text())["weights_id"] == version.id
    except FileNotFoundError:
        return False


def _parts(config: Config, version: Version) -> list[Path]:
    folder, workers = versions.shares_folder(config.output_dir, version), config.infer.workers
    return [folder / f"part-{worker}-of-{workers}.json" for worker in range(workers)]
