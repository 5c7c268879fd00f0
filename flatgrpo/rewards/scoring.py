"""Score a batch with all the rewards: call each until it answers, deal with those that never do, and add up.

Everything here runs on the main thread, async functions too, so that a function's own time limits by signal work.
Functions in verl's shape run in worker processes instead, unless they need something of this process.

If an attempt is stuck in C code, the watchdog kills this process. It first notes the attempt's number in a file, and
the sampler that run.py starts next counts on from there.
"""

import asyncio
import hashlib
import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from flatgrpo import workers
from flatgrpo.config import InferConfig
from flatgrpo.errors import UserError, log, printable
from flatgrpo.files import remove
from flatgrpo.launch import restart_request
from flatgrpo.rewards import BUILT_IN, last_text
from flatgrpo.rewards.reward import BadResult, Columns, Reward, Score, Turns
from flatgrpo.workers import Overdue, WorkerError

HOPELESS = 16  # parts that time out alone, with nothing scored yet, before the rest of their batch is given up
Rows = list[int]  # the samples of one call: the whole batch, a group, or one sample


@dataclass
class Scorer:
    """A run's rewards, with the [infer] settings for their time limit, retries and failures."""

    rewards: list[Reward]
    infer: InferConfig
    notes: Path | None = None  # a folder for the count of fatal attempts, if this process will be started again

    async def score(
        self, columns: Columns, turns: Turns, environments: Sequence[Any] | None, **trainer_state: int
    ) -> list[dict[str, Any]]:
        """For each sample, `reward_<name>` of each function and their weighted sum `reward`: None if none applies.

        A sample also has what the functions logged, `scores_by_token` if one gave it a list, and `scoring_error` if
        one failed.
        """
        if not turns:
            return []
        jobs = [
            Job(reward, self.infer, self.notes, columns, turns, environments, trainer_state) for reward in self.rewards
        ]
        with workers.no_alarm_left():
            await _run_jobs(jobs)
        return [self._combined([job.scores[row] for job in jobs]) for row in range(len(turns))]

    def _combined(self, scores: list[Score]) -> dict[str, Any]:
        """One sample's columns. A function of weight 0 is only logged: it makes no sample valid, and none invalid."""
        sample: dict[str, Any] = {"reward": None}
        counted, complete = [], True
        for reward, score in zip(self.rewards, scores, strict=True):
            sample |= {f"reward_{reward.name}": score.total, **score.logged}
            if reward.weight and score.error:
                complete = False  # a sum with a part missing would be another reward
            elif reward.weight and score.total is not None:
                counted.append((reward.weight, score.total, score.by_token))
        if errors := [score.error for score in scores if score.error]:
            sample["scoring_error"] = "\n".join(errors)
        if not any(reward.weight for reward in self.rewards):
            sample["reward"] = 0.0
        elif counted and complete:
            sample["reward"] = sum(weight * total for weight, total, _ in counted)
            if length := max(len(by_token) for _, _, by_token in counted):
                sums = sample["scores_by_token"] = [0.0] * length
                for weight, total, by_token in counted:
                    values = by_token or [total]  # a single score lies on the last token
                    for position, value in enumerate(values, -len(values)):
                        sums[position] += weight * value
        return sample


async def _run_jobs(jobs: list["Job"]) -> None:
    """The first attempts on whole batches are made together, so that async functions overlap. All else runs alone."""
    batched = [job for job in jobs if job.is_batched]
    await workers.gather(job.attempt([job.all_rows]) for job in batched)
    # A function that had to be interrupted was blocking the event loop. The others that are late may be innocent.
    late = [(job, error.variables) for job in batched if isinstance(error := job.errors.get(0), Overdue)]
    if any(interrupted for _, interrupted in late):
        for job, interrupted in late:
            if not interrupted:
                await job.attempt([job.all_rows])
    for job in jobs:
        await job.finish()


@dataclass
class Job:
    """The attempts to score one batch with one reward."""

    reward: Reward
    infer: InferConfig
    notes: Path | None
    columns: Columns
    turns: Turns
    environments: Sequence[Any] | None
    trainer_state: dict[str, int]

    def __post_init__(self) -> None:
        self.all_rows = list(range(len(self.turns)))
        self.is_batched = not (self.reward.per_sample or self.reward.per_group)
        self.scores: dict[int, Score] = {}  # by row
        self.errors: dict[int, Exception] = {}  # for each row whose last attempt failed

    async def finish(self) -> None:
        """Give every row a Score, or stop the run. A batched function has had its first attempt."""
        reward = self.reward
        can_use_workers = not (self.environments and reward.instance_arguments)  # instances stay in this process
        groups = [list(rows) for _, rows in groupby(self.all_rows, self.columns["group_ids"].__getitem__)]
        singles = [[row] for row in self.all_rows]
        if self.is_batched:
            await self._retry([self.all_rows])
            # A function that may compare samples is never given less than a group. Ours and an environment's do not.
            parts = singles if reward.spec in BUILT_IN or reward.is_environments else groups
            if self.errors and len(parts) > 1:
                # Once the function has got a sampler killed, go on in workers, which are cheap to kill.
                was_fatal = self.notes is not None and (self.notes / reward.name).exists()
                await self._salvage(parts, can_use_workers and was_fatal)
        elif reward.per_group and inspect.iscoroutinefunction(reward.function):
            await workers.gather(self._retry([group]) for group in groups)
        elif reward.per_sample and can_use_workers and self.infer.reward_concurrency > 1:
            await self._retry(singles, in_workers=True)
        else:
            for rows in groups if reward.per_group else singles:
                await self._retry([rows])

        for row, error in self.errors.items():
            self.scores[row] = Score(None, [], {}, printable(self._report([row], error))[:1000])
        if self.errors:
            cause = self.scores[min(self.errors)].error
            log(f"warning: {len(self.errors)} of {len(self.scores)} samples could not be scored. {cause}")

    async def _retry(self, calls: list[Rows], in_workers: bool = False) -> None:
        """Repeat the calls that fail. After the last retry, stop the run or leave them without scores."""

        async def attempt(number: int) -> None:
            if number > 1 or not self.is_batched:
                await self.attempt(calls, in_workers, number)
            for rows in calls:
                error = self.errors.get(rows[0])
                if error is None:
                    continue
                if number <= self.infer.reward_retries and not isinstance(error, UserError):
                    raise RuntimeError(f"The reward {self.reward.name} {self._describe(error)}")
                if self.infer.on_reward_error == "stop":
                    await self._stop(rows, error)

        await workers.retry(attempt, self.infer.reward_retries, self.infer.reward_pause)

    async def _salvage(self, parts: list[Rows], in_workers: bool) -> None:
        """Score what can be scored of a batch that fails."""
        await self.attempt(parts[:HOPELESS], in_workers)
        if self.scores or not all(isinstance(self.errors[rows[0]], Overdue) for rows in parts[:HOPELESS]):
            await self.attempt(parts[HOPELESS:], in_workers)

    async def attempt(self, calls: list[Rows], in_workers: bool = False, number: int = 1) -> None:
        """Make attempt `number` at those calls that have no scores yet, and record what came of each."""
        calls = [rows for rows in calls if rows[0] not in self.scores]
        if in_workers:
            infer, inputs = self.infer, list(map(self._inputs, calls))
            keep_going = number <= infer.reward_retries or infer.on_reward_error == "invalid"
            limits = infer.reward_concurrency, infer.reward_timeout, keep_going
            results = await workers.call(partial(self.reward.pool.map, inputs, *limits))
        else:
            results = [await self._call_here(rows, number) for rows in calls]
        for rows, result in zip(calls, results, strict=True):
            if isinstance(result, BadResult):
                raise UserError(self._report(rows if result.sample is None else [rows[result.sample]], result))
            for index, row in enumerate(rows):
                if isinstance(result, Exception):
                    self.errors[row] = result
                elif result:
                    self.scores[row] = result[index]
                    self.errors.pop(row, None)

    async def _call_here(self, rows: Rows, number: int) -> list[Score] | Exception:
        """Call the function in this process, unless this very attempt has got an earlier sampler killed."""
        notes = []
        if self.notes:
            # The file is not named by the completions, since the next sampler may have newer weights. Nor by prompts
            # that an environment has written, which may be others each time.
            prompts = [] if self.environments else [self.columns["prompts"][row] for row in rows]
            digest = hashlib.sha256(ascii((self.trainer_state, rows, prompts)).encode()).hexdigest()
            file = self.notes.absolute() / self.reward.name / digest
            if file.exists() and str(number) in file.read_text().split():
                return Overdue()
            notes = [(str(file), str(number)), *restart_request()]
        what = self._report(rows, Overdue())
        try:
            return await self.reward.call(
                *self._inputs(rows), timeout=self.infer.reward_timeout, what=what, notes=notes
            )
        except Exception as error:
            return error

    def _inputs(self, rows: Rows) -> tuple[dict[str, Any], Turns]:
        span = slice(rows[0], rows[-1] + 1)
        columns = {name: values[span] for name, values in self.columns.items()}
        instances = self.environments[span] if self.environments else []
        return self.reward.arguments(columns, instances, self.trainer_state), self.turns[span]

    async def _stop(self, rows: Rows, error: Exception) -> None:
        """End the run with an error that shows the sample to blame, if that can be found."""
        if self.notes:
            remove(self.notes)  # the same command gets all its attempts again
            self.notes = None
        if isinstance(error, UserError):
            raise error
        log('No retry is left. To go on without the samples that fail, set infer.on_reward_error = "invalid".')
        if isinstance(error, WorkerError):
            raise UserError(error.trace + self._report(rows, error))
        if isinstance(error, Overdue):
            # Look for a completion among the function's variables. Copies share their strings, but all of Python
            # shares those of one character or none.
            texts = {id(last_text(self.columns["completions"][row])): row for row in rows}
            held = [texts[id(value)] for value in error.variables if id(value) in texts and len(value) > 1]
            raise UserError(self._report(held[:1] or rows, error))
        raise RuntimeError(self._report(await self._culprit(rows, error), error)) from error

    async def _culprit(self, rows: Rows, error: Exception) -> Rows:
        """The first sample that gives the same error alone, or all of them if none is found within one time limit."""
        if len(rows) > 1 and not self.reward.per_group:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.infer.reward_timeout):
                    for row in rows:
                        if repr(await self._call_here([row], 1)) == repr(error):
                            return [row]
        return rows

    def _describe(self, error: Exception) -> str:
        if isinstance(error, Overdue):
            return f"did not return in {self.infer.reward_timeout:g} s (fix it, or raise infer.reward_timeout)"
        if isinstance(error, WorkerError | BadResult):
            return error.what
        return f"raised {type(error).__name__}: {error}"

    def _report(self, rows: Rows, error: Exception) -> str:
        """A sentence on the failure of a call, with its first sample."""
        completion, prompt = last_text(self.columns["completions"][rows[0]]), self.columns["prompts"][rows[0]]
        if not isinstance(prompt, str):
            prompt = prompt[-1].get("content")
        batch = "a batch that starts with " if len(rows) > 1 else ""
        sample = f"the completion {completion!r:.200} of the prompt {prompt!r:.200}"
        return f"On {batch}{sample}, the reward {self.reward.name} {self._describe(error)}"
