"""Score a batch with all the rewards: call each until it answers, deal with those that never do, and add up.

Everything here runs on the main thread, async functions too, so that a function's own time limits by signal work.
Functions in verl's shape run in worker processes instead, unless they need something of this process.

An attempt that is stuck in C code costs this process its life. The watchdog first notes the attempt's number in a file,
and the sampler that run.py starts next counts on from there.
"""

import asyncio
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

from flatgrpo import workers
from flatgrpo.config import InferConfig
from flatgrpo.errors import UserError, log, printable
from flatgrpo.files import remove
from flatgrpo.launch import restart_request
from flatgrpo.rewards import last_text
from flatgrpo.rewards.reward import BadResult, Columns, Reward, Score, Turns
from flatgrpo.workers import Failure, Overdue

HOPELESS = 16  # samples that time out alone, with nothing scored yet, before the rest of their batch is given up


@dataclass
class Scorer:
    """A run's rewards, with the [infer] settings for their time limit, retries and failures."""

    rewards: list[Reward]
    infer: InferConfig
    notes: Path | None = None  # a folder for the count of fatal attempts, if this process will be started again

    def score(
        self,
        columns: Columns,
        turns: Turns | None = None,
        environments: Sequence[Any] | None = None,
        **trainer_state: int,
    ) -> list[dict[str, Any]]:
        """For each sample, `reward_<name>` of each function and their weighted sum `reward`: None if none applies.

        A sample also has what the functions logged, `scores_by_token` if one gave it a list, and `scoring_error` if
        one failed. Without `turns`, each sample is one turn.
        """
        if not columns["completions"]:
            return []
        turns = turns or [[len(ids)] for ids in columns["completion_ids"]]
        batch = BatchScoring(self.infer, self.notes, columns, turns, environments or [], trainer_state)
        outcomes = workers.run(batch.outcomes(self.rewards))
        return [self._combined([by_row[row] for by_row in outcomes]) for row in range(len(turns))]

    def _combined(self, outcomes: list[Score | str]) -> dict[str, Any]:
        """One sample's columns. A function of weight 0 is only watched: it makes no sample valid, and none invalid."""
        sample: dict[str, Any] = {"reward": None}
        counted, errors, complete = [], [], True
        for reward, outcome in zip(self.rewards, outcomes, strict=True):
            if isinstance(outcome, str):
                sample[f"reward_{reward.name}"] = None
                errors.append(printable(outcome[:1000]))
                complete = complete and not reward.weight  # a sum with a part missing would be another reward
            else:
                sample |= {f"reward_{reward.name}": outcome.total} | outcome.logged
                if reward.weight and outcome.total is not None:
                    counted.append((reward.weight, outcome.total, outcome.by_token))
        if errors:
            sample["scoring_error"] = "\n".join(errors)
        if self.rewards and not any(reward.weight for reward in self.rewards):
            sample["reward"] = 0.0
        elif counted and complete:
            sample["reward"] = sum(weight * total for weight, total, _ in counted)
            if length := max(len(by_token) for _, _, by_token in counted):
                sums = sample["scores_by_token"] = [0.0] * length
                for weight, total, by_token in counted:
                    values = by_token or [total]  # a single score lies on the last token
                    for position, value in enumerate(values, length - len(values)):
                        sums[position] += weight * value
        return sample


@dataclass
class Call:
    """One function on some rows of the batch, and how far it has got."""

    reward: Reward
    rows: Sequence[int]
    attempts: int = 0  # made in this process
    scores: Sequence[Score] = ()  # once an attempt has succeeded
    failure: Failure | None = None  # of the last attempt
    variables: Sequence[Any] = ()  # what the function held, if it had to be interrupted

    @property
    def error(self) -> BaseException | None:
        return self.failure.error if self.failure else None

    @property
    def timed_out(self) -> bool:
        return isinstance(self.error, Overdue)

    def by_sample(self) -> list["Call"]:
        return [Call(self.reward, [row]) for row in self.rows]

    def record(self, result: list[Score] | Failure | None) -> None:
        self.scores, self.failure = ((), result) if isinstance(result, Failure) else (result or (), None)


@dataclass
class BatchScoring:
    """The attempts at scoring one batch."""

    infer: InferConfig
    notes: Path | None
    columns: Columns
    turns: Turns
    environments: Sequence[Any]
    trainer_state: dict[str, int]

    async def outcomes(self, rewards: list[Reward]) -> list[dict[int, Score | str]]:
        """For each function, and by row: the score, or as text why there is none."""
        calls = [Call(reward, range(len(self.turns))) for reward in rewards]
        # First attempts are made together, so that async functions overlap. Retries are made alone.
        await asyncio.gather(*(self._attempt_here(call, 1) for call in calls if not call.reward.per_sample))
        if any(call.variables for call in calls):
            for call in calls:
                if call.timed_out and not call.variables:
                    call.attempts = 0  # it may have been held up by the one that had to be interrupted
        return [await self._finish(call) for call in calls]

    async def _finish(self, whole: Call) -> dict[int, Score | str]:
        reward = whole.reward
        calls = whole.by_sample() if reward.per_sample else [whole]
        if reward.per_sample and self.infer.reward_concurrency > 1 and not self._gets_instances(reward):
            await self._retry(calls, in_workers=True)
        else:
            for call in calls:
                await self._retry([call], in_workers=False)
        if whole.failure and len(whole.rows) > 1:
            calls = await self._salvage(whole)

        outcomes: dict[int, Score | str] = {}
        for call in calls:
            if call.scores:
                outcomes |= zip(call.rows, call.scores, strict=True)
            else:
                outcomes[call.rows[0]] = self._report(call)
        if causes := [outcome for outcome in outcomes.values() if isinstance(outcome, str)]:
            log(f"warning: {len(causes)} of {len(outcomes)} samples could not be scored. {causes[0]:.1000}")
        return outcomes

    async def _retry(self, calls: list[Call], in_workers: bool) -> None:
        """Repeat the calls that fail. After the last retry, stop the run or leave them without scores."""
        retries, stop = self.infer.reward_retries, self.infer.on_reward_error == "stop"

        async def attempt(number: int) -> None:
            last = number > retries
            await self._attempt([call for call in calls if not call.scores], number, in_workers, not (last and stop))
            for call in calls:
                if call.failure and not last and not isinstance(call.error, UserError):
                    raise RuntimeError(f"The reward {call.reward.name} {call.failure.what}")

        await workers.retry(attempt, retries, self.infer.reward_pause)
        for call in calls:
            if call.failure and stop:
                await self._stop(call, call.failure)

    async def _salvage(self, whole: Call) -> list[Call]:
        """Score what can be scored of a batch that fails: by group, as a function may compare those, then by sample.

        Once the function has cost a sampler its life, this happens in worker processes, which can be killed. If it
        gets instances it has to stay here, and each piece on which it is stuck costs one more life.
        """
        reward = whole.reward
        was_fatal = self.notes is not None and (self.notes / reward.name).exists()
        in_workers = was_fatal and not self._gets_instances(reward)
        groups = [Call(reward, list(rows)) for _, rows in groupby(whole.rows, self.columns["prompts"].__getitem__)]
        await self._attempt([group for group in groups if 1 < len(group.rows) < len(whole.rows)], 1, in_workers)
        scored = [group for group in groups if group.scores]
        singles = [single for group in groups if not group.scores for single in group.by_sample()]
        await self._attempt(singles[:HOPELESS], 1, in_workers)
        if scored or not all(single.timed_out for single in singles[:HOPELESS]):
            await self._attempt(singles[HOPELESS:], 1, in_workers)
        return scored + singles

    async def _attempt(self, calls: list[Call], number: int, in_workers: bool, keep_going: bool = True) -> None:
        """Make attempt `number` at calls of one function, and record in each what came of it."""
        if in_workers and calls:
            limits = self.infer.reward_concurrency, self.infer.reward_timeout
            results = calls[0].reward.pool.map([self._inputs(call) for call in calls], *limits, keep_going)
            for call, result in zip(calls, results, strict=True):
                call.record(result)
        for call in calls:
            if not in_workers:
                await self._attempt_here(call, number)
            if isinstance(call.error, BadResult):
                what, index = call.error.args
                raise UserError(self._report(call, None if index is None else call.rows[index], what))

    async def _attempt_here(self, call: Call, number: int) -> None:
        """In this process, unless it has been made already, by us or by a sampler that it killed."""
        if number <= call.attempts:
            return
        call.attempts, timeout = number, self.infer.reward_timeout
        call.record(Failure.late(timeout))
        notes = []
        if self.notes:
            file = self.notes.absolute() / self._note_name(call)
            if file.exists() and number <= max(map(int, file.read_text().split()), default=0):
                return
            notes = [(str(file), str(number)), *restart_request()]
        try:
            call.record(
                await call.reward.call(*self._inputs(call), timeout=timeout, what=self._report(call), notes=notes)
            )
        except Overdue as overdue:
            call.variables = overdue.variables
        except Exception as error:
            call.record(Failure(f"raised {type(error).__name__}: {error}", error))

    def _note_name(self, call: Call) -> str:
        """Not from the completions: the next sampler may have newer weights, and must not start counting again.

        Nor from prompts that an environment has written, which may be others each time.
        """
        prompts = [] if self.environments else [self.columns["prompts"][row] for row in call.rows]
        digest = hashlib.sha256(ascii((self.trainer_state, call.rows, prompts)).encode()).hexdigest()
        return f"{call.reward.name}/{digest}"

    def _gets_instances(self, reward: Reward) -> bool:
        """Those cannot go to a worker process."""
        return bool(self.environments and reward.instance_arguments)

    def _inputs(self, call: Call) -> tuple[dict[str, Any], Turns]:
        rows = slice(call.rows[0], call.rows[-1] + 1)
        columns = {name: values[rows] for name, values in self.columns.items()}
        return call.reward.arguments(columns, self.environments[rows], self.trainer_state), self.turns[rows]

    async def _stop(self, call: Call, failure: Failure) -> NoReturn:
        """End the run with a message that shows the sample to blame, if that can be found."""
        if self.notes:
            remove(self.notes)  # the same command gets all its attempts again
            self.notes = None
        if isinstance(failure.error, UserError):
            raise failure.error
        if self.infer.reward_retries:
            log('No retry is left. To go on without the samples that fail, set infer.on_reward_error = "invalid".')
        if failure.error is None or call.timed_out:
            raise UserError(failure.trace + self._report(call, self._row_held(call)))
        raise RuntimeError(self._report(call, await self._row_that_raises(call))) from failure.error

    def _row_held(self, call: Call) -> int | None:
        """The sample whose text the interrupted function had in a variable. Copies share their strings."""
        rows = {id(last_text(self.columns["completions"][row])): row for row in call.rows}
        # All of Python shares the strings of one character or none.
        return next((rows[id(value)] for value in call.variables if id(value) in rows and len(value) > 1), None)

    async def _row_that_raises(self, call: Call) -> int | None:
        """The first sample that gives the same error alone, if it is found within one time limit."""
        if len(call.rows) > 1:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.infer.reward_timeout):
                    for single in call.by_sample():
                        await self._attempt_here(single, 1)
                        if repr(single.error) == repr(call.error):
                            return single.rows[0]
        return None

    def _report(self, call: Call, row: int | None = None, what: str = "") -> str:
        """A sentence on the call's failure, with the sample to blame. A call that was given up counts as late."""
        what = what or (call.failure or Failure.late(self.infer.reward_timeout)).what
        if call.timed_out:
            what += ". Fix it, or raise infer.reward_timeout."
        batch = "a batch that starts with " if row is None and len(call.rows) > 1 else ""
        row = call.rows[0] if row is None else row
        completion, prompt = last_text(self.columns["completions"][row]), self.columns["prompts"][row]
        if not isinstance(prompt, str):
            prompt = prompt[-1].get("content")
        sample = f"the completion {completion!r:.200} of the prompt {prompt!r:.200}"
        return f"On {batch}{sample}, the reward {call.reward.name} {what}"
