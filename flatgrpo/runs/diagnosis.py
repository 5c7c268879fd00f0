"""Why a run does not learn: from its metrics and samples to findings in words. docs/learning.md is the user's page.

`sample_metrics` measures a step's samples. A `Diagnosis` is given the steps and the held-out results in order, and has
one check for each kind of finding. A check looks only back, so a stored run gets the findings that it got live.

benchmarks/diagnosis.py plants each fault in real runs. Run it after you change a threshold.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean, median, pstdev

import numpy as np
from numpy.typing import NDArray

from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.files import Metrics, numbered
from flatgrpo.rollouts import Sample, complete_parts
from flatgrpo.runs.evaluation import Result, headline, is_number, read_records
from flatgrpo.runs.run_dir import RunDir

FEW, SOME, MANY = 3, 5, 10  # the steps that a check looks back over
DEAD_STEPS = 20  # with no signal after a collapse, until `train.stop_on_collapse` stops the run
FAILING, LEARNT, SOLVED = 0.15, 0.7, 0.9  # on the scale of `Diagnosis.level`
ALIKE = 0.1  # variety
JUMP = 3.0  # update_kl. The first update of a healthy run may reach 1.
# k3 is half the squared gap, so these stand for log-probabilities that typically differ by 0.0045 and by 0.14.
MISMATCH_LIMIT = {"torch.float32": 1e-5, "torch.bfloat16": 1e-2, "torch.float16": 1e-2}
NOT_FUNCTIONS = ("reward_error_frac", "reward_before_resampling")  # metrics that are named like a reward function's
HACKING_ADVICE = "Read the samples with report.py, and close the gap in the reward that they use, or lower its weight."


@dataclass(frozen=True)
class Finding:
    kind: str
    step: int  # from which it holds, counted from 0 as in metrics.jsonl
    what: str  # what happened, with the figures that show it
    advice: str
    curve: str  # the metric that shows it best
    solved: bool = False  # it only says that the task is learnt
    seen_at: int = 0  # the step at which it was found

    def __str__(self) -> str:
        return f"{self.kind}, from step {self.step}: {self.what} {self.advice}"


def sample_metrics(samples: Sequence[Sample]) -> Metrics:
    """Those that only the checks need. Tokens and rewards are enough, so any program's rollouts have them."""
    scored = {sample.episode: sample for sample in samples if sample.has_reward}.values()  # each episode's last row
    rewards = [float(sample.reward) for sample in scored]
    truncated = [sample.reward for sample in scored if sample.finish_reason == "length"]
    groups: dict[Hashable, dict[Hashable, list[NDArray]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        if sample.loss_mask.any():
            group = (sample.prompt_ids.tobytes(), sample.image_files) if sample.group_id is None else sample.group
            groups[group][sample.episode].append(sample.input_ids[sample.loss_mask])
    varieties = [variety(list(map(np.concatenate, group.values()))) for group in groups.values() if len(group) > 1]
    return {
        "min_reward": min(rewards, default=None),
        "max_reward": max(rewards, default=None),
        "std_reward": pstdev(rewards) if rewards else None,
        "truncated_reward": fmean(truncated) if truncated else None,
        "variety": fmean(varieties) if varieties else None,
    }


def variety(completions: list[NDArray]) -> float:
    """Of a completion's distinct pairs of neighbouring tokens, the share that another completion of the group lacks.

    The start counts as a token, so that a completion of one token has a pair.
    """
    # With return_counts, numpy sorts, which is several times faster than the hashing that it does without.
    pairs = [np.unique(np.append(-1, tokens[:-1]) * 2**32 + tokens, return_counts=True)[0] for tokens in completions]
    having = np.unique(np.concatenate(pairs), return_counts=True)[1]  # how many completions have each pair
    return float(1 - (having * (having - 1)).sum() / (having.sum() * (len(completions) - 1)))


def values(steps: Sequence[Metrics], name: str) -> list[float]:
    return [value for step in steps if (value := step.get(name)) is not None and is_number(value)]


def mean(steps: Sequence[Metrics], name: str) -> float:
    """NaN if no step has the metric. Every comparison with NaN is false, so a check that lacks it finds nothing."""
    return fmean(values(steps, name) or [math.nan])


def full_reward(config: Config) -> float:
    """What a reply earns if every reward function gives it 1."""
    return sum(reward.weight for reward in config.rewards if reward.weight > 0) or 1.0


class Diagnosis:
    """Each kind is found once. What may be a mere result of a collapse is not looked for after one."""

    def __init__(self, config: Config, dtype: object) -> None:
        self.config, self.run = config, RunDir(config)
        self.mismatch_limit = MISMATCH_LIMIT.get(str(dtype), max(MISMATCH_LIMIT.values()))
        self.steps: list[Metrics] = []
        self.results: list[Result] = []
        self.findings: dict[str, Finding] = {}  # by kind
        self.lowest, self.highest = math.inf, -math.inf  # of any episode's reward
        self.best: list[Metrics] = []  # the few steps in a row with the highest reward
        self.rounding = 0.0  # the latest mismatch on rows with no lag
        self.last_good_step: int | None = None  # after a collapse
        # A ranking and a game against itself have the same mean reward however good the policy is.
        self.is_relative = any(reward.per_group for reward in config.rewards)

    def replay(self, steps: dict[int, Metrics], results: dict[int, Result]) -> list[Finding]:
        """Go through a stored run."""
        for number in sorted(steps.keys() | results.keys()):
            if number in steps:
                self.add_step(steps[number] | {"step": number})
            if results.get(number):
                self.add_result(results[number] | {"step": number})
        return list(self.findings.values())

    def add_step(self, metrics: Metrics) -> list[Finding]:
        """Returns the new findings."""
        self.steps.append(metrics)
        self.lowest = min([self.lowest, *values([metrics], "min_reward"), *values([metrics], "reward")])
        self.highest = max([self.highest, *values([metrics], "max_reward"), *values([metrics], "reward")])
        self.rounding = metrics.get("mismatch_kl_no_lag") or self.rounding
        self.is_relative |= any(name.startswith("role/") for name in metrics)
        if not mean(self.steps[-FEW:], "reward") <= mean(self.best, "reward"):
            self.best = self.steps[-FEW:]
        if self.config.loss.primary.function in ("sft", "opd"):  # these learn with no reward
            return self._check(self.mismatch)
        found = self._check(self.collapse, self.entropy)
        if "collapse" not in self.findings:
            found += self._check(self.mismatch, self.truncation, self.hacking, self.no_signal, self.stalled)
        return found

    def add_result(self, result: Result) -> list[Finding]:
        """Returns the new findings."""
        if not is_number(result.get(headline([result]))):
            return []
        self.results = [x for x in self.results if x.get("eval_hash") == result.get("eval_hash")] + [result]
        return [] if "collapse" in self.findings else self._check(self.hacking_held_out)

    def _check(self, *checks: Callable[[], Finding | None]) -> list[Finding]:
        new = []
        for check in checks:
            if not check.__name__.startswith(tuple(self.findings)) and (finding := check()):
                self.findings[finding.kind] = finding
                new.append(finding)
        return new

    def reason_to_stop(self) -> str:
        """Empty unless the run has collapsed, and is as low as then with no signal to bring it back."""
        recent = self.steps[-DEAD_STEPS:]
        is_dead = values(recent, "no_signal_frac").count(1) == DEAD_STEPS and self._has_fallen(recent)
        if "collapse" not in self.findings or not is_dead:
            return ""
        return (
            f"The run has collapsed, and its rewards have given no gradient for {DEAD_STEPS} steps. The last good step "
            f"is {self.last_good_step}. {self._way_back()} To go on regardless, set train.stop_on_collapse = false."
        )

    # The checks. The name of each begins with its kind.

    def collapse(self) -> Finding | None:
        recent, best = self.steps[-FEW:], self.best
        if len(self.steps) <= FEW or not self._has_fallen(recent):
            return None
        first = len(self.steps) - 1
        while first > 1 and self._has_fallen([self.steps[first - 1]]):
            first -= 1
        good, lr = self.steps[first - 1], self.config.train.lr
        before, now = mean(best, "reward"), mean(recent, "reward")
        # A run that dies at its first update may never have had a reward above the noise.
        is_certain = before - now > 2 * self._error(best, recent) or mean(recent, "no_signal_frac") >= 0.9
        signs = _degeneration(best, recent) or _degeneration(self.steps[:1], recent)
        jump = max(values(self.steps[max(0, first - FEW) : first + 1], "update_kl"), default=0)
        if not is_certain or not (signs or jump > JUMP):
            return None
        self.last_good_step = max(0, _number(good) - math.ceil(good.get("policy_lag") or 0))
        what = f"The reward fell from {before:.3g} to {now:.3g}{signs and ', and '}{signs}."
        if jump > JUMP:
            what += f" One update moved the policy by a KL of {jump:.2g}."
        what += f" The last good step is {self.last_good_step}.{self._example()}"
        advice = f"Lower train.lr from {lr:g} to {lr / 10:g}, in a new output_dir."
        return self._found("collapse", self.steps[first], what, advice, "reward")

    def mismatch(self) -> Finding | None:
        mismatch = mean(self.steps[-1:], "mismatch_kl_no_lag")
        if not mismatch > self.mismatch_limit:
            return None
        what = (
            f"The sampler and the trainer disagree: on rows with no policy lag, mismatch_kl is {mismatch:.2g}, where "
            f"rounding gives under {self.mismatch_limit:g}."
        )
        advice = (
            "Check that the sampler has the trainer's weights, type and temperature, and records every eviction. "
            'If the cause is rounding in 16 bits, set model.dtype = "float32", or loss.importance_cap = 2.'
        )
        return self._found("mismatch", self.steps[-1], what, advice, "mismatch_kl_no_lag")

    def truncation(self) -> Finding | None:
        """A model that is learning to stop passes, and so does open-ended text that is always cut off."""
        recent = self.steps[-8:]
        share, cut, overall = (mean(recent, name) for name in ("truncated_frac", "truncated_reward", "reward"))
        lasts = mean(recent[-FEW:], "truncated_frac") >= max(0.3, 0.7 * mean(recent[:FEW], "truncated_frac"))
        earn_little = cut - self.lowest <= 0.25 * (overall - self.lowest) and self.level(cut) < 0.25
        others_earn_more = overall > cut or share > 0.9  # for all that we know
        if len(recent) < 8 or not (lasts and earn_little and others_earn_more):
            return None
        limit = self.config.infer.max_new_tokens
        what = f"{share:.0%} of the completions reach the limit of {limit} tokens, and those earn {cut:.3g}"
        if share < 0.98:
            what += f", where the others earn {max(self.lowest, (overall - share * cut) / (1 - share)):.3g}"
        what += f".{self._example()}"
        advice = f"Raise infer.max_new_tokens to {2 * limit}. If the text runs on after the answer, set infer.stop."
        return self._found("truncation", recent[0], what, advice, "truncated_frac")

    def entropy(self) -> Finding | None:
        recent, start = self.steps[-SOME:], self.steps[:1]
        before, now = mean(start, "variety"), mean(recent, "variety")
        if len(self.steps) <= SOME or not now < min(ALIKE, before / 3) or not self._progress() < LEARNT:
            return None
        what = (
            f"The samples of a group have grown alike while the reward is only {mean(recent, 'reward'):.3g}: variety "
            f"fell from {before:.2f} to {now:.2f}, and entropy from {mean(start, 'entropy'):.2f} to "
            f"{mean(recent, 'entropy'):.2f}.{self._example()}"
        )
        lr = self.config.train.lr
        advice = f"Lower train.lr from {lr:g} to {lr / 3:g}, or raise loss.entropy_coef by 0.01."
        return self._found("entropy", recent[0], what, advice, "variety")

    def no_signal(self) -> Finding | None:
        recent, infer = self.steps[-SOME:], self.config.infer
        share, reward = mean(recent, "no_signal_frac"), mean(recent, "reward")
        if len(recent) < SOME or not share >= 0.95:
            return None
        what = f"In {share:.0%} of the groups all rewards are equal, which gives the loss no gradient."
        progress, solved = self._progress(), False
        is_unearned = "hacking" in self.findings or self.level(mean(self.steps[:1], "reward")) >= SOLVED
        if math.isnan(reward):
            what += " No sample has a valid reward."
            advice = "See what the reward functions return, with run.py CONFIG --check."
        elif infer.group_size == 1:
            what += " A group has one sample."
            advice = "Raise infer.group_size to 8 or more."
        elif self.level(reward) >= SOLVED and is_unearned:
            what += f" Nearly all pass, with a reward of {reward:.3g}, without having learnt the task.{self._example()}"
            advice = "Check that a wrong answer gets less. If it does, use harder prompts."
        elif progress >= SOLVED:
            passing = "Nearly all pass" if self.level(reward) >= SOLVED else "Nearly all held-out prompts pass"
            what, solved = f"{what} {passing}, and the reward is {reward:.3g}: the task is solved.", True
            advice = "Stop here, or add harder prompts. Read some samples, to be sure that they earn their reward."
        elif self.level(reward) < FAILING:
            what += f" Nearly all fail, with a reward of {reward:.3g}.{self._example()}"
            advice = (
                "See with run.py CONFIG --check that a right answer is rewarded. If it is, use easier prompts, a "
                "stronger model or a supervised warm-up, or raise infer.group_size."
            )
        elif progress >= LEARNT or "entropy" in self.findings or self._is_growing_alike():
            return None
        else:
            what += f" The mean reward is {reward:.3g}, so a prompt passes always or never, or all get the same."
            advice = (
                "Check that the reward depends on the reply. Raise infer.temperature, or set infer.resample_rounds."
            )
        return self._found("no_signal", recent[0], what, advice, "no_signal_frac", solved)

    def hacking(self) -> Finding | None:
        """One reward function has risen, and another that had room to has not."""
        recent = self.steps[-SOME:]
        start = self._start_of_rise(self.steps[:FEW], recent)
        parts = [name for name in recent[-1] if name.startswith("reward_") and name not in NOT_FUNCTIONS]
        if len(self.steps) < MANY or len(parts) < 2 or not start:
            return None
        weights = {f"reward_{reward.name.rpartition(':')[2]}": reward.weight for reward in self.config.rewards}
        for name in parts:
            before, now, weight = mean(start, name), mean(recent, name), weights.get(name, 1.0)
            # Scores from 0 to 1 have a known best. Of others we can only tell that one which counts has fallen.
            if 0 <= before <= 1 and 0 <= now <= 1:
                is_left_behind = weight >= 0 and now < min(before + 0.05, LEARNT)
            else:
                is_left_behind = weight * (now - before) < -0.2 * abs(weight * before)
            if is_left_behind:
                what = f"{self._rise(start, recent)}, but {name} went from {before:.3g} to {now:.3g}.{self._example()}"
                return self._found("hacking", recent[0], what, HACKING_ADVICE, name)
        return None

    def hacking_held_out(self) -> Finding | None:
        """Against the first result and the latest ones: a run may learn at first, and only then find a cheat."""
        last, name = self.results[-1], headline(self.results)
        end = bisect_left(self.steps, last["step"], key=_number)
        recent = self.steps[max(0, end - FEW) : end]
        for earlier in self.results[:1] + self.results[-MANY:-1]:
            first = bisect_left(self.steps, earlier["step"], key=_number)
            start = self._start_of_rise(self.steps[first : min(first + FEW, max(0, end - FEW))], recent)
            before, now = earlier.get(name), last[name]
            if not is_number(before) or not start or LEARNT <= now <= 1:
                continue
            error = math.hypot(*(result.get(f"stderr_{name}") or 0 for result in (earlier, last)))
            # Samples that only catch up with a greedy evaluation are no sign.
            catches_up = 0 <= now <= 1 and self.level(mean(recent, "reward")) < now + 0.25
            if now - before <= max(2 * error, 0.05 * abs(before)) and not catches_up:
                what = f"{self._rise(start, recent)}, but held-out {name} went from {before:.3g} to {now:.3g}."
                advice = HACKING_ADVICE + " If the model has learnt the prompts by heart, add more."
                return self._found("hacking", recent[0], what + self._example(), advice, "reward")
        return None

    def stalled(self) -> Finding | None:
        recent, config = self.steps[-MANY:], self.config
        moves = values(recent, "update_kl")
        if len(moves) < MANY or _number(recent[-1]) < config.train.warmup_steps + MANY - 1:
            return None
        start, end = self.steps[:SOME], recent[-SOME:]
        gain = mean(end, "reward") - mean(start, "reward")
        if not mean(recent, "no_signal_frac") < 0.9 or gain > 2 * self._error(start, end):
            return None
        kl = median(moves)
        # How far a typical log-probability would move over the run, if all updates pulled the same way.
        reach = math.sqrt(2 * kl) * max(config.steps, 50)
        # In 16 bits, rounding hides small updates. A long run may need no more, so it gets a fifth of its steps.
        is_hidden = kl < 2 * self.rounding and len(self.steps) >= config.steps / 5
        if not (reach < 1 or is_hidden) or self._progress() >= LEARNT:
            return None
        what = (
            f"Groups have rewards that differ, but an update moves the policy by a KL of only {kl:.1g}, and the reward "
            f"stays at {mean(recent, 'reward'):.3g}."
        )
        advice = f"Raise train.lr from {config.train.lr:g} to {10 * config.train.lr or 1e-5:g}."
        return self._found("stalled", recent[0], what, advice, "update_kl")

    # What the checks share

    def level(self, reward: float) -> float:
        """0 is the worst reward and 1 the best: those seen so far, or 0 and `full_reward` if these lie between."""
        low, high = self.lowest, self.highest
        if low >= 0 or low == high:
            low, high = min(low, 0), max(high, full_reward(self.config))
        return (reward - low) / (high - low)

    def _progress(self) -> float:
        """The better of the training reward's level and a held-out score from 0 to 1. NaN if neither tells."""
        known = [] if self.is_relative else [self.level(mean(self.steps[-SOME:], "reward"))]
        for result in [x for x in self.results[-2:] if x["step"] < _number(self.steps[-1])][-1:]:
            if 0 <= result[headline([result])] <= 1:
                known.append(result[headline([result])])
        return max(known, default=math.nan)

    def _error(self, one: list[Metrics], other: list[Metrics]) -> float:
        """The standard error of the difference in mean reward. It takes a group for one observation."""
        groups = self.config.infer.prompts_per_step
        return math.hypot(*(mean(steps, "std_reward") / math.sqrt(groups * len(steps) or 1) for steps in (one, other)))

    def _has_fallen(self, steps: list[Metrics]) -> bool:
        """By over half of the way from the best steps to the lowest reward."""
        return not self.is_relative and mean(steps, "reward") < (mean(self.best, "reward") + self.lowest) / 2

    def _start_of_rise(self, steps: list[Metrics], end: list[Metrics]) -> list[Metrics]:
        """Those of the first `steps` that `end` is well above, if any. A fast rise leaves only the very first low."""
        for start in (steps, steps[:1]):
            before, now = mean(start, "reward"), mean(end, "reward")
            if self.level(now) - self.level(before) >= 0.3 and now - before > 2 * self._error(start, end):
                return start
        return []

    def _is_growing_alike(self) -> bool:
        return mean(self.steps[-1:], "variety") < min(ALIKE, mean(self.steps[:1], "variety") / 3)

    def _rise(self, start: list[Metrics], end: list[Metrics]) -> str:
        return f"The training reward rose from {mean(start, 'reward'):.3g} to {mean(end, 'reward'):.3g}"

    def _example(self) -> str:
        """A completion of the latest step, unless its rollouts are gone."""
        with suppress(UserError, OSError):
            for part in complete_parts(self.run.rollouts(_number(self.steps[-1]))) or ():
                for row in read_records(part, ["completion"]):
                    if isinstance(row.get("completion"), str):
                        return f" A sample: {row['completion'][:80]!r}."
        return ""

    def _way_back(self) -> str:
        kept = [step for step in numbered(self.run.path / "weights") if step <= (self.last_good_step or 0)]
        start = f", with model.name = {self.run.weights(kept[-1])}" if kept else ""
        return f"Start anew in another output_dir with a lower train.lr{start}."

    def _found(self, kind: str, first: Metrics, what: str, advice: str, curve: str, solved: bool = False) -> Finding:
        return Finding(kind, _number(first), what, advice, curve, solved, _number(self.steps[-1]))


def _number(step: Metrics) -> int:
    return int(step["step"] or 0)


def _degeneration(before: list[Metrics], after: list[Metrics]) -> str:
    """In words, how the text has changed. Empty if it is much the same."""

    def change(name: str) -> tuple[float, float]:
        return mean(before, name), mean(after, name)

    old, new = change("entropy")
    if new > old + 1.5:
        return f"the text turned to noise: entropy rose from {old:.2f} to {new:.2f}"
    old, new = change("variety")
    if new < old / 3:
        return f"the samples grew alike: variety fell from {old:.2f} to {new:.2f}"
    old, new = change("repetition_frac")
    if new > old + 0.3:
        return f"the text began to loop: repetition_frac rose from {old:.2f} to {new:.2f}"
    old, new = change("truncated_frac")
    if new > old + 0.3 or (new > 0.98 and old < 0.9):
        return f"the text ceased to end: truncated_frac rose from {old:.2f} to {new:.2f}"
    old, new = change("completion_len")
    if new < old / 2:
        return f"the text shrank from {old:.1f} to {new:.1f} tokens"
    return ""
