"""Why a run does not learn: from its metrics and samples to findings in words. docs/learning.md is the user's page.

`sample_metrics` measures a step's samples. A `Diagnosis` is given the steps and the held-out results in order, and has
one check for each kind of finding. A check looks only back, so a stored run gets the findings that it got live.

benchmarks/diagnosis.py plants each fault in real runs. Run it after you change a threshold.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean, median, pstdev
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.files import Metrics, numbered
from flatgrpo.rollouts import Sample, complete_parts
from flatgrpo.runs import history
from flatgrpo.runs.evaluation import Result, headline, is_number, read_records
from flatgrpo.runs.run_dir import RunDir, Version

SHORT, MEDIUM, LONG = 3, 5, 10  # windows: the steps that a check looks back over
DEAD_STEPS = 20  # with no signal after a collapse, until `train.stop_on_collapse` stops the run
FAILING, LEARNT, SOLVED = 0.15, 0.7, 0.9  # on the scale of `Diagnosis.normalised`
ALIKE = 0.1  # variety
JUMP = 8.0  # update_kl. A healthy run of the quickstart has reached 5.
# k3 is half the squared gap, so these stand for log-probabilities that typically differ by 0.0045 and by 0.14.
MISMATCH_LIMIT = {"torch.float32": 1e-5, "torch.bfloat16": 1e-2, "torch.float16": 1e-2}
NOT_FUNCTIONS = ("reward_error_frac", "reward_before_resampling")  # metrics that are named like a reward function's
HACKING_ADVICE = "Read the samples with report.py, and close the gap in the reward that they use, or lower its weight."


@dataclass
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


def full_reward(config: Config, metrics: Mapping[str, float | None]) -> float:
    """What a reply earns if every reward function gives it 1, except those that `metrics` show to be penalties."""
    weights = [weight for name, weight in _weights(config).items() if weight > 0 and (metrics.get(name) or 0) >= 0]
    return sum(weights) or 1.0


def _weights(config: Config) -> dict[str, float]:
    """By the names of the functions' metrics."""
    return {f"reward_{reward.name.rpartition(':')[2]}": reward.weight for reward in config.rewards}


class Diagnosis:
    """Each kind is found once."""

    def __init__(self, config: Config, dtype: object) -> None:
        self.config, self.run = config, RunDir(config)
        self.mismatch_limit = MISMATCH_LIMIT.get(str(dtype), max(MISMATCH_LIMIT.values()))
        self.learns_from_rewards = config.loss.primary.function not in ("sft", "opd")
        self.findings: dict[str, Finding] = {}  # by kind
        self.last_good_step = 0  # after a collapse
        self.rounding = 0.0  # the latest mismatch on rows with no lag
        # From a resume with other rewards or data on, the curves cannot be compared with those before.
        self.new_task_at = {note["step"] for note in history.notes(self.run.path) if _changes_task(note)}
        self._forget()

    def _forget(self) -> None:
        self.steps: list[Metrics] = []
        self.results: list[Result] = []
        self.best: list[Metrics] = []  # the few steps in a row with the highest reward
        self.worst_mean, self.highest = math.inf, -math.inf  # of a step's reward, and of an episode's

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
        if metrics["step"] in self.new_task_at:
            self._forget()
        self.steps.append(metrics)
        self.worst_mean = min([self.worst_mean, *values([metrics], "reward")])
        self.highest = max([self.highest, *values([metrics], "max_reward"), *values([metrics], "reward")])
        self.rounding = metrics.get("mismatch_kl_no_lag") or self.rounding
        latest = self.steps[-SHORT:]
        if values(latest, "reward") and (not self.best or mean(latest, "reward") > mean(self.best, "reward")):
            self.best = latest

        if not self.learns_from_rewards:
            return self._new(self.mismatch())
        found = self._new(self.collapse(), self.entropy())
        if "collapse" not in self.findings:  # or these would be mere results of it
            found += self._new(self.mismatch(), self.truncation(), self.hacking(), self.no_signal(), self.stalled())
        return found

    def add_result(self, result: Result) -> list[Finding]:
        """Returns the new findings."""
        if not (self.learns_from_rewards and is_number(result.get(headline([result])))):
            return []
        self.results = [x for x in self.results if x.get("eval_hash") == result.get("eval_hash")] + [result]
        return [] if "collapse" in self.findings else self._new(self.hacking_held_out())

    def _new(self, *findings: Finding | None) -> list[Finding]:
        new = [finding for finding in findings if finding and finding.kind not in self.findings]
        for finding in new:
            if finding.kind not in ("mismatch", "stalled"):
                finding.what += self._example()
            self.findings[finding.kind] = finding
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

    # The checks

    def collapse(self) -> Finding | None:
        recent, best, lr = self.steps[-SHORT:], self.best, self.config.train.lr
        if "collapse" in self.findings or len(self.steps) <= SHORT or not self._has_fallen(recent):
            return None
        before, now = mean(best, "reward"), mean(recent, "reward")
        # A run that dies at its first update may never have had a reward above the noise.
        is_dead = mean(recent, "no_signal_frac") >= 0.9 and self._has_fallen(recent, by=0.9)
        luck = max(2, math.sqrt(2 * math.log(len(self.steps))))  # the best of many steps is this many errors too high
        if not (is_dead or before - now > luck * self._error(best, recent)):
            return None
        first = len(self.steps) - 1
        while first > 1 and self._has_fallen([self.steps[first - 1]]):
            first -= 1
        signs, at_start = _degeneration(best, recent), mean(self.steps[:1], "reward")
        # Learning too makes samples shorter and more alike than at the start, so that counts only if the gain is gone.
        if not signs and (is_dead or now - at_start < (before - at_start) / 4):
            signs = _degeneration(self.steps[:1], recent)
        jump = max(values(self.steps[max(0, first - SHORT) : first + 1], "update_kl"), default=0)
        if not signs and jump < JUMP:
            return None

        good = self.steps[first - 1]
        self.last_good_step = max(0, _number(good) - math.ceil(good.get("policy_lag") or 0))
        what = f"The reward fell from {before:.3g} to {now:.3g}" + (f", and {signs}." if signs else ".")
        if jump >= JUMP:
            what += f" One update moved the policy by a KL of {jump:.2g}."
        what += f" The last good step is {self.last_good_step}."
        if _number(good) < self.config.train.warmup_steps:
            lr = good.get("lr") or lr
        advice = f"Lower train.lr to {lr / 10:.2g}, in a new output_dir."
        if (bonus := self.config.loss.entropy_coef) and mean(recent, "entropy") > mean(best, "entropy") and jump < JUMP:
            advice = f"Lower loss.entropy_coef to {bonus / 10:.2g}, in a new output_dir: it outweighs the reward."
        return self._found("collapse", self.steps[first], what, advice, "reward")

    def mismatch(self) -> Finding | None:
        last, curve, limit = self.steps[-1], "mismatch_kl_no_lag", self.mismatch_limit
        explained = "rounding explains"
        if last.get(curve) is None:  # rows with a lag differ by the updates since, and the KL grows with its square
            lag = last.get("policy_lag") or max(1, self.config.infer.max_staleness)
            moves = values(self.steps[-LONG - math.ceil(lag) :], "update_kl")
            curve, limit = "mismatch_kl", limit + 30 * lag**2 * max(moves, default=math.inf)
            explained = "rounding and the rows' lag explain"
        mismatch = mean(self.steps[-SHORT:], curve)
        if not mismatch > limit:
            return None
        what = f"The sampler and the trainer disagree: mismatch_kl is {mismatch:.2g}, and {explained} only {limit:.1g}."
        advice = (
            "Check that the sampler has the trainer's weights, type and temperature, and records every eviction. "
            'If the cause is rounding in 16 bits, set model.dtype = "float32", or loss.importance_cap = 2.'
        )
        return self._found("mismatch", last, what, advice, curve)

    def truncation(self) -> Finding | None:
        """A model that is learning to stop passes, and so does open-ended text that is always cut off."""
        recent = self.steps[-LONG:]
        share, cut, overall = (mean(recent, name) for name in ("truncated_frac", "truncated_reward", "reward"))
        at_first, at_last = mean(recent[:SHORT], "truncated_frac"), mean(recent[-SHORT:], "truncated_frac")
        lasts = min(share, at_last) >= 0.3 and at_last >= 0.7 * at_first
        earn_little = cut - self._floor() <= 0.25 * (overall - self._floor()) and self.normalised(cut) < 0.25
        others_earn_more = overall > cut or share > 0.9  # if nearly all are cut off, there is nothing to compare with
        if len(recent) < LONG or not (lasts and earn_little and others_earn_more):
            return None
        limit = self.config.infer.max_new_tokens
        what = f"{share:.0%} of the completions reach the limit of {limit} tokens, and those earn {cut:.3g}"
        if share < 0.98:
            what += f", where the others earn {max(self._floor(), (overall - share * cut) / (1 - share)):.3g}"
        what += "."
        advice = f"Raise infer.max_new_tokens to {2 * limit}. If the text runs on after the answer, set infer.stop."
        return self._found("truncation", recent[0], what, advice, "truncated_frac")

    def entropy(self) -> Finding | None:
        start, recent = self.steps[:1], self.steps[-MEDIUM:]
        if mean(recent, "variety") > ALIKE / 3:  # healthy runs dip this low for a while, and go on learning
            recent = self.steps[-LONG:]
            if self._is_improving():
                return None
        before, now = mean(start, "variety"), mean(recent, "variety")
        if len(self.steps) <= MEDIUM or not now < min(ALIKE, before / 3) or not self._progress() < LEARNT:
            return None
        what = (
            f"The samples of a group have grown alike while the reward is only {mean(recent, 'reward'):.3g}: variety "
            f"fell from {before:.2f} to {now:.2f}, and entropy from {mean(start, 'entropy'):.2f} to "
            f"{mean(recent, 'entropy'):.2f}."
        )
        lr = self.config.train.lr
        advice = f"Lower train.lr to {lr / 3:.2g}, or raise loss.entropy_coef by 0.01."
        if "collapse" in self.findings:
            advice = self.findings["collapse"].advice
        return self._found("entropy", recent[0], what, advice, "variety")

    def no_signal(self) -> Finding | None:
        recent, infer = self.steps[-MEDIUM:], self.config.infer
        share, reward = mean(recent, "no_signal_frac"), mean(recent, "reward")
        if "no_signal" in self.findings or len(recent) < MEDIUM or not share >= 0.95:
            return None
        what = f"In {share:.0%} of the groups all rewards are equal, which gives the loss no gradient."
        progress, solved = self._progress(), False
        few_suffice = share < 0.99 and self._is_improving()  # as with prompts of mixed difficulty
        is_unearned = (
            self.hacking() or self.hacking_held_out() or self.normalised(mean(self.steps[:1], "reward")) >= SOLVED
        )
        if math.isnan(reward):
            what += " No sample has a valid reward."
            advice = "See what the reward functions return, with run.py CONFIG --check."
        elif infer.group_size == 1:
            what += " A group has one sample."
            advice = "Raise infer.group_size to 8 or more."
        elif self.normalised(reward) >= SOLVED and is_unearned:
            what += f" Nearly all pass, with a reward of {reward:.3g}, without having learnt the task."
            advice = "Check that a wrong answer gets less. If it does, use harder prompts."
        elif progress >= SOLVED:
            passing = "Nearly all pass" if self.normalised(reward) >= SOLVED else "Nearly all held-out prompts pass"
            what, solved = f"{what} {passing}, and the reward is {reward:.3g}: the task is solved.", True
            advice = "Stop here, or add harder prompts. Read some samples, to be sure that they earn their reward."
        elif self.normalised(reward) < FAILING:
            what += f" Nearly all fail, with a reward of {reward:.3g}."
            advice = (
                "See with run.py CONFIG --check that a right answer is rewarded. If it is, use easier prompts, a "
                "stronger model or a supervised warm-up, or raise infer.group_size."
            )
        elif progress >= LEARNT or few_suffice or "entropy" in self.findings or self._is_growing_alike():
            return None
        else:
            what += f" The mean reward is {reward:.3g}, so a prompt passes always or never, or all get the same."
            advice = (
                "Check that the reward depends on the reply. Raise infer.temperature, or set infer.resample_rounds."
            )
        return self._found("no_signal", recent[0], what, advice, "no_signal_frac", solved)

    def hacking(self) -> Finding | None:
        """One reward function has risen, and another that had room to has not."""
        recent = self.steps[-MEDIUM:]
        start = self._start_of_rise(self.steps[:SHORT], recent)
        parts = [name for name in recent[-1] if name.startswith("reward_") and name not in NOT_FUNCTIONS]
        if len(self.steps) < LONG or len(parts) < 2 or not start:
            return None
        for name in parts:
            before, now, weight = mean(start, name), mean(recent, name), _weights(self.config).get(name, 1.0)
            # Scores from 0 to 1 have a known best. Of others we can only tell that one which counts has fallen.
            if 0 <= before <= 1 and 0 <= now <= 1:
                is_left_behind = weight >= 0 and now < min(before + 0.05, LEARNT)
            else:
                is_left_behind = weight * (now - before) < -0.2 * abs(weight * before)
            if is_left_behind:
                what = f"{self._rise(start, recent)}, but {name} went from {before:.3g} to {now:.3g}."
                advice = HACKING_ADVICE + " If that one is only slower to learn, go on."
                return self._found("hacking", recent[0], what, advice, name)
        return None

    def hacking_held_out(self) -> Finding | None:
        """Against the first result and the latest ones: a run may learn at first, and only then find a cheat."""
        if not (self.results and self.steps):
            return None
        last, name = self.results[-1], headline(self.results)
        end = bisect_left(self.steps, last["step"], key=_number)
        recent = self.steps[max(0, end - SHORT) : end]
        for earlier in self.results[:1] + self.results[-10:-1]:
            first = bisect_left(self.steps, earlier["step"], key=_number)
            start = self._start_of_rise(self.steps[first : min(first + SHORT, max(0, end - SHORT))], recent)
            if not is_number(earlier.get(name)) or not start or LEARNT <= last[name] <= 1:
                continue
            before, now = earlier[name], last[name]
            error = math.hypot(*(result.get(f"stderr_{name}") or 0 for result in (earlier, last)))
            # Samples that only catch up with a greedy evaluation are no sign.
            catches_up = 0 <= now <= 1 and self.normalised(mean(recent, "reward")) < now + 0.25
            is_flat = now - before <= min(max(2 * error, 0.05 * abs(before)), 0.1 * max(1, abs(before)))
            if is_flat and not catches_up:
                what = f"{self._rise(start, recent)}, but held-out {name} went from {before:.3g} to {now:.3g}."
                advice = HACKING_ADVICE + " If the model has learnt the prompts by heart, add more."
                return self._found("hacking", recent[0], what, advice, "reward")
        return None

    def stalled(self) -> Finding | None:
        recent, config = self.steps[-LONG:], self.config
        moves = values(recent, "update_kl")
        if len(moves) < LONG or _number(recent[-1]) < config.train.warmup_steps + LONG - 1:
            return None
        start, end = self.steps[:MEDIUM], recent[-MEDIUM:]
        gain = mean(end, "reward") - mean(start, "reward")
        if not mean(recent, "no_signal_frac") < 0.9 or gain > 2 * self._error(start, end):
            return None
        kl = median(moves)
        # How far a typical log-probability would move over the run, if all updates pulled the same way.
        reach = math.sqrt(2 * kl) * max(config.steps, 50)
        # In 16 bits, rounding hides small updates. Then go by how far AdamW can move a weight over the run.
        weights_reach = config.train.lr * max(config.steps, 50) / (10 if config.lora.rank else 1)
        is_hidden = kl < 2 * self.rounding and weights_reach < 1e-4
        if not (reach < 1 or is_hidden) or self._progress() >= LEARNT:
            return None
        what = (
            f"Groups have rewards that differ, but an update moves the policy by a KL of only {kl:.1g}, and the reward "
            f"stays at {mean(recent, 'reward'):.3g}."
        )
        advice = f"Raise train.lr from {config.train.lr:g} to {10 * config.train.lr or 1e-5:g}."
        return self._found("stalled", recent[0], what, advice, "update_kl")

    # What the checks share

    def normalised(self, reward: float) -> float:
        """Map a reward to a scale on which 0 is failure, and 1 is full marks from every function that is no penalty."""
        low, high = min(self._floor(), 0), max(self.highest, full_reward(self.config, self.steps[0]))
        return (reward - low) / (high - low)

    def _floor(self) -> float:
        """The reward of a bad episode. One outlier does not move it."""
        return min(max(values(self.best + self.steps[-SHORT:], "min_reward"), default=0), self.worst_mean)

    def _progress(self) -> float:
        """The better of the normalised training reward and a held-out score from 0 to 1. NaN if neither tells."""
        # A ranking and a game against itself have the same mean reward however good the policy is.
        has_roles = any(name.startswith("role/") for name in self.steps[-1])
        is_relative = has_roles or any(reward.per_group for reward in self.config.rewards)
        known = [] if is_relative else [self.normalised(mean(self.steps[-MEDIUM:], "reward"))]
        earlier = [x[headline([x])] for x in self.results[-2:] if x["step"] < _number(self.steps[-1])]
        if earlier and 0 <= earlier[-1] <= 1:
            known.append(earlier[-1])
        return max(known, default=math.nan)

    def _error(self, one: list[Metrics], other: list[Metrics]) -> float:
        """The standard error of the difference in mean reward. It takes a group for one observation."""
        groups = self.config.infer.prompts_per_step
        return math.hypot(*(mean(steps, "std_reward") / math.sqrt(groups * len(steps) or 1) for steps in (one, other)))

    def _has_fallen(self, steps: list[Metrics], by: float = 0.5) -> bool:
        """By more than this share of the way from the best steps to the floor."""
        best = mean(self.best, "reward")
        return best - mean(steps, "reward") > by * (best - self._floor())

    def _start_of_rise(self, steps: list[Metrics], end: list[Metrics]) -> list[Metrics]:
        """Those of the first `steps` that `end` is well above, if any. A fast rise leaves only the very first low."""
        for start in (steps, steps[:1]):
            before, now = mean(start, "reward"), mean(end, "reward")
            if self.normalised(now) - self.normalised(before) >= 0.3 and now - before > 2 * self._error(start, end):
                return start
        return []

    def _is_improving(self) -> bool:
        """By more than a standard error: in the latest steps, the latest third, or the latest results after step 0."""
        for window in (MEDIUM, len(self.steps) // 3 or 1):
            earlier, later = self.steps[-2 * window : -window], self.steps[-window:]
            if mean(later, "reward") - mean(earlier, "reward") > self._error(earlier, later):
                return True
        results = [x for x in self.results[-3:] if 0 < x["step"] < _number(self.steps[-1])][-2:]
        if len(results) < 2:
            return False
        before, now = (x[headline([x])] for x in results)
        return now - before > (results[1].get(f"stderr_{headline(results)}") or 0)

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
        out = self.run.path
        best = [version.number] if (version := Version.read(out / "best")) else []
        kept = [
            x
            for x in [*numbered(out / "weights"), *numbered(out / "checkpoints"), *best]
            if 0 < x <= self.last_good_step
        ]
        export = (
            f" To start from step {max(kept)}, export it with eval.py CONFIG --step {max(kept)} --export FOLDER."
            if kept
            else ""
        )
        return f"Start anew in another output_dir, with a lower train.lr.{export}"

    def _found(self, kind: str, first: Metrics, what: str, advice: str, curve: str, solved: bool = False) -> Finding:
        return Finding(kind, _number(first), what, advice, curve, solved, _number(self.steps[-1]))


def _changes_task(note: dict[str, Any]) -> bool:
    """`note` is a line of changes.jsonl."""
    settings = any(key.startswith(("rewards", "data.", "environment.", "agent.")) for key in note.get("settings", {}))
    return settings or "data_digest" in note or any(name.startswith("user") for name in note.get("files", []))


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
