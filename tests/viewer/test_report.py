import itertools
import json
import re
import shutil
import statistics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flatgrpo.errors import UserError
from flatgrpo.files import write_json
from flatgrpo.runs import evaluation, history
from flatgrpo.viewer.compare import compare
from flatgrpo.viewer.runs import Run, side_by_side

import browser
import pictured
import stepping
import tiny

HOSTILE = '</script><img src=x onerror="window.hacked=1"><!-- <b>bold</b> &amp; \u2028'
FIRST_PART = "rollouts/step_000000/part-000-of-001.parquet"


@pytest.fixture(scope="module")
def tab():
    if browser.CHROMIUM is None:
        pytest.skip("no chromium, chromium-browser or google-chrome on the PATH")
    with browser.start() as tab:
        yield tab


def report(run, *flags):
    tiny.script("report.py", run, *flags)
    return run / "report.html"


def embedded(page):
    found = re.findall(r'<script type="application/json" id="(.*?)">(.*?)</script>', page.read_text())
    return {name: json.loads(text) for name, text in found}


def go(tab, step):
    tab.evaluate(f"n = document.querySelector('#number'), n.value = {step}, n.dispatchEvent(new Event('change'))")


def row(reward, group=0, **more):
    return {"input_ids": [1, 3, 4, 5], "reward": reward, "group_id": group} | more


def test_a_real_run_shows_its_curves_advantages_and_evicted_text(tab, model_folder, tmp_path):
    flags = ["--steps", 2, "--loss.baseline", "leave_one_out", "--loss.scale", "none", "--infer.max_new_tokens", 12]
    flags += ["--compaction.window_size", 4, "--compaction.stride", 2, "--eval.path", tmp_path / "prompts.jsonl"]
    tiny.run(tiny.write_config(tmp_path, model_folder()), *flags)
    tab.open(report(tmp_path / "out"))
    assert "2 of 2 steps trained · finished" in tab.texts("#facts")[0]
    assert {"training prompts' reward", "reward", "variety", "kl", "mismatch_kl"} <= set(tab.texts(".chart b"))
    assert [e["params"]["request"]["url"][:5] for e in tab.events if e["method"].endswith("WillBeSent")] == ["file:"]

    tab.click("#previous")
    charts = dict(zip(tab.texts(".chart b"), tab.texts(".chart .right"), strict=True))
    assert charts["entropy"] == f"{tiny.read_metrics(tmp_path / 'out')[0]['entropy']:.3g} at 0"
    rows = pq.read_table(tmp_path / "out/rollouts/step_000000").to_pylist()
    expected = []
    for group in range(3):
        rewards = [r["reward"] for r in rows if r["group_id"] == group]
        expected += sorted((mine - (sum(rewards) - mine) / 3 for mine in rewards), reverse=True)
    assert any(expected)
    assert [float(text.split()[1]) for text in tab.texts(".advantage")] == pytest.approx(expected, abs=1e-3)
    assert tab.texts(".gold pre") == ["a"] * 12
    gone = [r["input_ids"][r["prompt_len"] :][: 2 * len(r["evictions"])] for r in rows]
    gone = ["".join(tiny.PIECES[token] for token in ids if token > tiny.EOS) for ids in gone]
    assert sorted(tab.texts("pre .evicted")) == sorted(filter(None, gone)) and any(gone)


def test_model_output_stays_text_and_an_episode_is_one_card_with_its_turns(tab, tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "name": "add", "content": HOSTILE}]
    messages = json.dumps([*turns, {"role": "assistant", "content": "half a pair \ud83d"}])
    loop = "A fine start. " + "again " * 500
    records = [row(1.0, episode_id=7, messages=messages, prompt=HOSTILE, finish_reason="turns")] * 2
    records += [row(0.0, episode_id=8, completion=HOSTILE, finish_reason=HOSTILE, **{f"reward_{HOSTILE}": 0.25})]
    records += [row(None, episode_id=9, completion=loop), *[row(1.0, group=1, completion="same")] * 2]
    tiny.write_rollouts(tmp_path, records)
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 0, HOSTILE: 1}) + "\n")
    tab.open(report(tmp_path))

    assert tab.evaluate("[window.hacked, document.querySelectorAll('img').length]") == [None, 0]
    assert tab.texts(".chart b") == ["variety", HOSTILE] and tab.texts(".prompt")[0] == HOSTILE
    assert tab.texts(".role") == ["assistant calls", "tool add", "assistant"]
    assert tab.texts(".turn pre") == ['add({"a": 1})', HOSTILE, "half a pair \ud83d", HOSTILE, loop, "same"]
    assert tab.texts(".finish") == ["turns", HOSTILE, "stop", "stop"] and tab.texts(".part") == [f"{HOSTILE} 0.25"]
    # Two valid episodes, however many rows they have: 0.5 / sqrt(0.5).
    assert tab.texts(".advantage") == ["advantage +0.707", "advantage -0.707", "invalid", "advantage 0"]
    assert tab.texts("pre .repeats") == [loop] and tab.texts(".count") == ["\N{MULTIPLICATION SIGN} 2"]
    tab.click("#signal")
    assert tab.texts(".group h2") == ["Group 0"]


def test_a_live_run_from_another_writer_says_what_is_wrong_with_each_step(tab, tmp_path):
    given = [{"input_ids": [1, 3, 4], "advantages": values} for values in ([9.0, 1.0, 2.0], [9.0, -1.0, -1.0])]
    tiny.write_rollouts(tmp_path, given, step=1, parts=3)
    tiny.write_rollouts(tmp_path, [row(1.0)], step=2)[0].write_bytes(b"PAR1")
    tiny.write_rollouts(tmp_path, [row(1.0)], step=3, parts=2)[1].unlink()
    tiny.write_rollouts(tmp_path / "abandoned", [row(1.0)], step=0)
    lines = ['{"step": 0, "reward": 0.5, "kl": null, "loss": NaN}', "junk", '{"step": 1, "loss": 2}', '{"step": 2, "r']
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    tab.open(report(tmp_path))

    assert tab.texts(".chart .row") == ["reward0.5 at 0", "variety0 at 1", "loss2 at 1"]
    assert "2 steps trained · not finished" in tab.texts("#facts")[0]
    no_config, bad_line = tab.texts("#notes .note")
    assert "no config.json" in no_config and bad_line.endswith("1, from line 2.")
    assert tab.texts(".advantage") == ["advantage +1.5", "advantage -1"] and tab.texts(".turn pre") == ["[3][4]"] * 2
    for step, words in {0: "pruned", 2: "part-000-of-001.parquet", 3: "Not all of this step's parts"}.items():
        go(tab, step)
        assert words in tab.texts("#view")[0] and not tab.texts(".episode")


def test_a_long_run_keeps_to_its_size_and_names_the_flags_that_show_the_rest(tab, tmp_path):
    random = np.random.default_rng(0)
    records = [row(index % 2, index // 2, completion=random.bytes(1500).hex()) for index in range(8)]
    first = tiny.write_rollouts(tmp_path, records)[0].parent
    for step in range(1, 1000):
        shutil.copytree(first, first.with_name(f"step_{step:06d}"))
    (tmp_path / "metrics.jsonl").write_text("".join(f'{{"step": {step}, "reward": {step}}}\n' for step in range(1000)))
    page = report(tmp_path, "--megabytes", 0.3)
    assert page.stat().st_size < 0.35e6
    tab.open(page)
    assert "100 of the 1000 steps" in tab.texts("body > .note")[0]
    assert "3 of this step's 4 groups, and the middle of long texts" in tab.texts("#view .note")[0]
    tab.click(".chart svg", across=(44 + 274) / 2 / 280)
    assert abs(int(tab.evaluate("location.hash").removeprefix("#step=")) - 500) < 12

    go(tab, 5)
    assert tab.texts("#view code") == [f"python report.py {tmp_path} --steps 5"]
    tab.open(report(tmp_path, "--steps", 5))
    assert sorted(tab.texts(".turn pre")) == sorted(r["completion"] for r in records) and not tab.texts("#view .note")


def test_advantages_follow_the_runs_settings_over_all_parts_even_where_groups_are_left_out(tmp_path):
    rewards = [0.0, 1.0, 5.0, 9.0]
    tiny.write_rollouts(tmp_path, [row(reward, index // 2) for index, reward in enumerate(rewards)], parts=2)
    (tmp_path / "config.json").write_text('{"model": {"name": "m"}, "loss": {"scale": "batch"}, "versions": {}}')
    step = embedded(report(tmp_path, "--megabytes", 1e-6))["step-0"]
    (group,) = step["groups"]
    expected = [-0.5 / statistics.stdev(rewards), 0.5 / statistics.stdev(rewards)]
    assert step["total"] == 2 and [e["advantage"] for e in group["episodes"]] == pytest.approx(expected, rel=1e-4)


def test_advantages_include_the_overlong_penalty(tmp_path):
    tiny.write_rollouts(tmp_path, [row(1.0), row(1.0, input_ids=[1, 3])])
    loss = {"scale": "none", "overlong_buffer": 2, "overlong_penalty": 0.5}
    write_json(tmp_path / "config.json", {"model": {"name": "m"}, "infer": {"max_new_tokens": 3}, "loss": loss})
    episodes = embedded(report(tmp_path))["step-0"]["groups"][0]["episodes"]
    assert [(e["reward"], e["advantage"]) for e in episodes] == [(1, -0.25), (1, 0.25)]


def test_a_step_that_vanished_after_it_was_listed_is_called_pruned(tmp_path):
    with pytest.raises(UserError, match="pruned"):
        Run(tmp_path).samples(3)


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        ("{}", ["nowhere"], "nowhere has no config.json"),
        ('{"model": {"name": "m"}, "loss": {"scale": 3}}', ["."], "config.json (loss.scale"),
        (None, [".", "--steps", "1..3"], "120,300-310"),
        (None, [".", "--steps", "7"], "from 0 to 0"),
        (None, [".", "."], "named twice"),
        (None, ["--compare", ".", "."], "has no records"),
        (None, [".", "--output", "metrics.jsonl"], "ends in .html"),
        (None, [".", "--output", "mine.html"], "is no report"),
    ],
)
def test_bad_input_gets_one_clear_line(tmp_path, config, words, message):
    tiny.write_rollouts(tmp_path, [row(1.0)])
    (tmp_path / "mine.html").write_text("<p>mine")
    if config:
        (tmp_path / "config.json").write_text(config)
    result = tiny.script("report.py", *words, cwd=tmp_path, check=False)
    assert result.returncode == 1 and message in result.stdout and result.stdout.count("\n") == 1


def test_only_json_files_count_as_evaluations(tmp_path):
    for name in ("step_000001", "step_000002"):  # as a user may keep results of their own
        (tmp_path / "evals" / name).mkdir(parents=True)
    (tmp_path / "evals" / "step_000002.json").write_text('{"reward": 1}')
    run = Run(write_run(tmp_path, []))
    assert run.curves([])["evals"] == {"reward": [(2, 1)]} and not run.notes


def test_images_are_shown_small_and_encoded_anew(tab, tmp_path):
    files = (pictured.picture(0, (640, 320)) + HOSTILE.encode(), b"<svg onload='window.hacked=1'/>")
    stepping.write_records(tmp_path / FIRST_PART, [row(0.0, image_files=files), row(1.0, image_files=files)])
    tab.open(report(tmp_path))
    sizes = "[...document.images].map(image => [image.naturalWidth, image.naturalHeight])"
    tiny.until(lambda: tab.evaluate(sizes) == [[320, 160]], seconds=10)
    assert "an image that is broken" in tab.texts(".images .note")[0]
    assert tab.evaluate("'hacked' in window") is False
    (small,) = embedded(report(tmp_path, "--megabytes", 0.005))["step-0"]["groups"]
    assert len(json.dumps(small)) < 5000 and small["images"][0]["jpeg"]


def test_figures_sources_and_held_out_sets_are_shown_as_text(tab, tmp_path):
    own = {f"extra/f/{HOSTILE}": 0.5, f"text/f/{HOSTILE}": HOSTILE, "metric/f/m": 2.0, "turns": 2, "source": HOSTILE}
    mask = {"loss_mask": [False, True, False, True]}
    records = [row(1.0, scores_by_token=[0, 1, 0, 0], **mask, **own), row(3.0, scores_by_token=[0, 0, 0, 3], **mask)]
    stepping.write_records(tmp_path / FIRST_PART, records)
    metrics = {"step": 0, "reward": 2, "reward/a": 1, "share/a": 1, "turns": 2, "metric/f/m": 2}
    (tmp_path / "metrics.jsonl").write_text(json.dumps(metrics) + "\n")
    (tmp_path / "evals").mkdir()
    sets = {"easy": {"accuracy": 0.75}, HOSTILE: {"accuracy": None, "reward": 0.25}, "junk": 3}
    (tmp_path / "evals/step_000000.json").write_text(json.dumps({"accuracy": 0.5, "sets": sets}))
    tab.open(report(tmp_path))

    assert tab.evaluate("[window.hacked, document.querySelectorAll('img').length]") == [None, 0]
    held_out = ["held-out accuracy", "held-out accuracy on easy", f"held-out reward on {HOSTILE}"]
    assert tab.texts("#curves .chart b") == [*held_out, "reward", "reward/a", "variety", "turns", "metric/f/m"]
    assert tab.texts("#curves .chart .right")[:3] == ["0.5 at 0", "0.75 at 0", "0.25 at 0"]
    assert tab.texts("#more .chart b") == ["share/a"] and tab.texts(".group > .row .dim")[0].startswith(HOSTILE)
    assert tab.texts(".figure") == [f"f/{HOSTILE} 0.5", "turns 2"] and tab.texts(".logged") == [f"f/{HOSTILE}{HOSTILE}"]
    assert tab.texts(".by-turn")[1] == "score (advantage) by turn: 1 (-0.707), 0 (-0.707)"


def test_a_finding_leads_the_page_beside_its_curve_and_leads_to_its_samples(tab, tmp_path):
    lines = []
    for step in range(8):  # as an earlier release logged it, so that variety comes from the rollouts
        alive = step < 4
        rows = [row(float(alive and n % 2), input_ids=[1, 3 + n * alive], completion=HOSTILE) for n in range(4)]
        tiny.write_rollouts(tmp_path, rows, step)
        lines.append(json.dumps({"step": step, "reward": alive / 2, "no_signal_frac": 1 - alive}) + "\n")
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    tab.open(report(tmp_path))
    assert tab.texts("#top .finding h2") == ["collapse, from step 4"] and tab.texts(".finding .chart b") == ["reward"]
    assert HOSTILE[:40] in tab.texts(".finding .what")[0] and "train.lr" in tab.texts(".finding .advice")[0]
    assert tab.evaluate("window.hacked") is None
    words, curve, shaded, others = (
        tab.evaluate(f"document.querySelector('{selector}').getBoundingClientRect().toJSON()")
        for selector in (".finding .what", ".finding svg", ".finding .onset", "#curves")
    )
    assert words["right"] <= curve["left"] and curve["bottom"] <= others["top"]
    assert shaded["width"] / curve["width"] == pytest.approx(3 / 7 * 230 / 280, abs=0.01)
    tab.click(".finding button")
    assert tab.evaluate("document.querySelector('#number').value") == "4"


def test_variety_is_the_share_of_a_completions_token_pairs_that_another_lacks(tmp_path):
    def slowly(group):
        sets = [set(itertools.pairwise([None, *tokens])) for tokens in group]
        both = list(itertools.permutations(sets, 2))
        return sum(len(one - other) for one, other in both) / sum(len(one) for one, _ in both)

    random = np.random.default_rng(0)
    groups = [[random.integers(4, size=random.integers(1, 9)).tolist() for _ in range(size)] for size in (2, 5)]
    records = [row(0.0, i, input_ids=[1, *x]) for i, group in enumerate([*groups, [[3]]]) for x in group]
    tiny.write_rollouts(tmp_path, records, parts=2)
    tiny.write_rollouts(tmp_path, [row(0.0, input_ids=[1, 5, 6])] * 2, step=1)
    tiny.write_rollouts(tmp_path, [row(0.0, input_ids=[1, token]) for token in (5, 6)], step=2)
    found = dict(Run(tmp_path).curves(range(4))["metrics"]["variety"])
    assert found == pytest.approx({0: statistics.fmean(map(slowly, groups)), 1: 0, 2: 1}, rel=1e-5)


def test_the_search_finds_plain_text_in_every_step_and_says_what_it_covers(tab, tmp_path):
    def search(words):
        tab.evaluate(f"search({json.dumps(words)})")

    honest = row(0.0, prompt="Add.", completion="It is 4.", answer=HOSTILE)
    hack = honest | {"completion": "EXIT(0) and exit(0)"}
    for step, records in enumerate([[honest] * 4, [honest] * 3 + [hack], [honest, hack, hack, hack], [hack]]):
        tiny.write_rollouts(tmp_path, [*records, row(0.0, 1, prompt="Sort.", completion="x" * 9000)], step)
    tab.open(report(tmp_path, "--steps", "0-2", "--megabytes", 0.015))
    assert tab.texts(".gold pre") == [HOSTILE] * 2 and not tab.evaluate("document.images.length")

    tab.click("#search")
    tab.call("Input.insertText", text="exit(0")
    tiny.until(lambda: tab.texts(".covered"), seconds=10)
    assert tab.texts(".covered") == [
        "4 of 15 samples match, in 2 steps. The search covers only this page: 3 of the 4 steps on disk, and 6 of their "
        "6 groups. In 3 groups it misses the middle of long texts."
    ]
    assert tab.texts("#found button") == ["1 (1)", "2 (3)"] and tab.texts("#found .right") == ["0.6 at 2"]
    assert tab.texts(".turn pre") == [hack["completion"]] and tab.texts("mark") == ["EXIT(0", "exit(0"]
    search("sort.")
    assert tab.texts(".group h2") == ["Group 1"] and tab.texts(".prompt mark") == ["Sort."]
    go(tab, 0)
    search("and exit")
    assert tab.evaluate("location.hash") == "#step=1&search=and+exit"  # the nearest that has it
    search("left out")
    assert tab.texts(".covered")[0].startswith("0 of 15") and not tab.texts(".group")
    search("")
    assert len(tab.texts(".group")) == 2 and not tab.texts(".covered")


def write_evaluation(path, scores, weight=1.0, name="right", temperature="0.0"):
    """`scores` has each prompt's, by (set, prompt). The first function is `name`."""
    records = [
        {"set": label, "prompt_id": place, "prompt_key": prompt, "sample": sample, "prompt": prompt, "answer": HOSTILE}
        | {"completion": f"{HOSTILE} {x}", f"reward_{name}": x, "reward": x and weight * x}
        | dict.fromkeys(["messages", "scoring_error", "finish_reason", "tokens", "logged"])
        for place, ((label, prompt), own) in enumerate(scores.items())
        for sample, x in enumerate(own)
    ]
    about = {"result": {"model": HOSTILE, "model_revision": "r", "step": 2, "weights_id": "w-2", "accuracy": 0.5}}
    about["scores"] = {f"reward_{name}": "{}", "reward": [[name, weight, "{}"]]}
    about |= {"settings": {"eval.temperature": temperature}, "code": [], "format_version": 1}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(records, metadata={k: json.dumps(v) for k, v in about.items()}), path)
    return path


def test_evaluations_are_paired_by_prompt_and_say_how_else_they_differ(tmp_path):
    before = {"a": [0, 0], "b": [1, 0], "c": [1, 1], "d\x1b[2J": [1, None], "unscored": [1], "only in A": [0]}
    after = {"unscored": [None], "d\x1b[2J": [0, 1], "c": [1, 1], "b": [1, 1], "a": [1, 1]}
    one = write_evaluation(tmp_path / "a.parquet", {("", prompt): x for prompt, x in before.items()})
    two = write_evaluation(tmp_path / "b.parquet", {("", prompt): x for prompt, x in after.items()}, 2.0, "right", "1")
    *notes, result, won, also_won, lost = tiny.script("report.py", "--compare", one, two).stdout.split("\n")[2:-1]
    stderr = statistics.stdev([1, 0.5, 0, -0.5]) / 2
    assert result == (
        f"accuracy on all: A 0.625, B 0.875, B - A +0.25 (paired standard error {stderr:.4g}). "
        "B won 2, lost 1 and tied 1."
    )
    assert (won, also_won) == ("won   prompt 0  0 -> 1  a", "won   prompt 1  0.5 -> 1  b")
    assert lost == "lost  prompt 3  1 -> 0.5  d\\x1b[2J"
    for words, note in zip(("rewards differ", "5 in both", ": 1 of", "0.0 in A and 1 in B"), notes, strict=True):
        assert words in note

    other = write_evaluation(tmp_path / "c.parquet", {("", "a"): [1]}, name="other")
    strange, (rollout,) = (
        write_evaluation(tmp_path / "d.parquet", {("", "z"): [1]}),
        tiny.write_rollouts(tmp_path, [row(1)]),
    )
    for arguments, message in {
        (two, "reward"): "mean the same.*: accuracy, reward_right",
        (other,): "other rewards",
        (strange,): "no prompt in common",
        (rollout,): "not from an evaluation",
    }.items():
        with pytest.raises(UserError, match=message):
            compare(one, *arguments)


def test_each_set_counts_the_same_in_a_comparison(tmp_path):
    places = [("small", "a"), ("small", "b"), *(("large", prompt) for prompt in "acde")]  # one prompt is in both
    one = write_evaluation(tmp_path / "a.parquet", {place: [0] for place in places})
    two = write_evaluation(tmp_path / "b.parquet", {x: [int(i in (0, 3))] for i, x in enumerate(places)})
    rows = dict(compare(one, two)["rows"])
    assert [rows[name]["difference"] for name in ("small", "large", "all")] == [0.5, 0.25, 0.375]
    assert rows["all"]["stderr"] == pytest.approx(5**0.5 / 8)


def write_run(folder, rewards, **settings):
    write_json(folder / "config.json", {"model": {"name": "m"}} | settings)
    lines = [json.dumps({"step": step, "reward": reward}) + "\n" for step, reward in enumerate(rewards)]
    (folder / "metrics.jsonl").write_text("".join(lines))
    return folder


def test_seeds_form_one_line_with_a_band_beside_other_runs_of_any_age(tab, tmp_path):
    old = shutil.copytree(tiny.ROOT / "tests/format1/out", tmp_path / "old", symlinks=True)
    folders = [write_run(tmp_path / "a/out", [0, 1, 2, 4]), write_run(tmp_path / "b/out", [9], data={"path": HOSTILE})]
    folders += [write_run(tmp_path / "c/out", [2, 5], seed=1, steps=2, train={"ranks": 2}), old]
    for folder, scores in zip(folders, ([0, 1], [1, 1]), strict=False):
        write_json(folder / "evals/step_000002.json", dict.fromkeys(["accuracy", "reward"], sum(scores) / 2))
        write_evaluation(evaluation.records_path(folder, 2), {("", HOSTILE): scores[:1], ("", "b"): scores[1:]})
    tiny.script("report.py", *folders, cwd=tmp_path)
    tab.open(tmp_path / "comparison.html")

    assert tab.texts(".differences th")[1:] == ["● a/out", "● c/out", "● b/out", f"● {tmp_path.name}/old"]
    cells = tab.texts(".differences td")
    table = {cells[at]: cells[at + 1 : at + 5] for at in range(0, len(cells), 5)}
    assert table["seed"] == ["0", "1", "0", "0"] and json.loads(table["data.path"][2]) == HOSTILE
    assert "loss.kl_coef" not in table and "seed" in tab.texts(".differences .dim td")
    assert tab.texts("#curves .chart b")[:3] == ["held-out reward", "reward", "variety"]  # all have that one
    assert tab.texts(".results td")[:10] == ["a/out", "none", "0.5", "none", "2", "b/out", "none", "1", "none", "2"]
    assert tab.texts(".pair th")[:4] == ["reward", "a/out", "b/out", "b/out \N{MINUS SIGN} a/out"]
    assert table["data.path"][2] in tab.texts(".differences .changed")
    reward = "#curves .chart:nth-child(2)"
    assert tab.texts(f"{reward} .value")[:2] == ["a/out, c/out: 4 at 3 (1 of 2 runs)", "b/out: 9 at 0"]
    assert [len(tab.texts(f"{reward} {part}")) for part in ("g", "polygon", ".partial")] == [3, 1, 1]
    tab.evaluate("mark(1)")
    assert tab.texts(f"{reward} .value")[0] == "a/out, c/out: 3 at 1 (1 to 5)"

    assert tab.texts(".pair td") == ["all", "0.5", "1", "+0.5", "0.5", "1", "0", "1"]
    assert tab.texts(".won .prompt") == [HOSTILE] and tab.texts(".won .turn") == [f"{HOSTILE} 0", f"{HOSTILE} 1"]
    assert ["has no records" in note for note in tab.texts(".pair .note")] == [True, True]
    assert tab.evaluate("[window.hacked, document.querySelectorAll('img').length]") == [None, 0]


def test_runs_with_other_code_or_another_schedule_are_no_seeds_of_one(tmp_path):
    def lines(*folders):
        return ["".join(line["runs"]) for line in side_by_side([*map(Run, folders)], [], None, 0)["lines"]]

    a, b, c, d = (write_run(tmp_path / name, [], seed=seed) for seed, name in enumerate("abcd"))
    for folder, loss in {b: "1", c: "2", d: "1"}.items():  # a is from before code was kept
        write_json(folder / "code/0/digests.json", {"scripts/loss.py": loss, "scripts/report.py": folder.name})
    assert lines(a, b, c, d) == ["abd", "c"]
    e, f = (write_run(tmp_path / name, [], steps=ord(name), train={"schedule": "cosine"}) for name in "ef")
    assert lines(e, f, tmp_path / "x", tmp_path / "y") == ["e", "f", "x", "y"]


def in_window(tab, selector):
    """Whether the element is what shows at its own middle."""
    return tab.evaluate(
        f"node = document.querySelector({json.dumps(selector)}), box = node.getBoundingClientRect(),"
        "node.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2))"
    )


def test_a_link_keeps_the_filter_and_enter_brings_the_next_match_into_view(tab, tmp_path):
    for step in range(16):
        ending = "the end" if step in (1, 9, 15) else "more"
        lines = "".join(f"line {number * number}\n" for number in range(80))
        tiny.write_rollouts(tmp_path, [row(1.0, completion=lines + ending), row(0.0, completion="no")], step)
    metrics = [{"step": step} | {f"metric/f/{n}": step for n in range(30)} for step in range(16)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in metrics))
    page = report(tmp_path)

    tab.open(page, "#step=7")
    assert in_window(tab, ".group h2")
    tab.open(page)
    assert not in_window(tab, ".group h2")
    tab.click(".chart svg")
    assert in_window(tab, ".group h2")

    tab.open(page, "#step=1&search=the+end&signal=1")
    assert len(tab.texts(".episode")) == 1 and in_window(tab, "#view mark")
    assert tab.evaluate("[$('#search').value, $('#signal').checked]") == ["the end", True]
    tab.evaluate("$('#search').focus()")
    for step in (9, 15, 1):
        tab.call("Input.dispatchKeyEvent", type="keyDown", key="Enter")
        assert tab.evaluate("location.hash") == f"#step={step}&search=the+end&signal=1" and in_window(tab, "#view mark")
    go(tab, 999)
    assert tab.texts("#view") == ["This run has no step 999. Its steps go from 0 to 15."]


def test_a_graded_reward_leads_the_page_and_a_narrow_window_stays_legible(tab, tmp_path):
    messages = json.dumps([{"role": "tool", "content": text} for text in ("Error: no", "fine")])
    tiny.write_rollouts(tmp_path, [row(-0.0625, messages=messages, **{"reward_" + "long" * 9: -0.0625}), row(1.0)])
    write_run(tmp_path, [0.5] * 20, environment={"kwargs": {"judge": "hunter2"}})
    history.note(tmp_path, 10, settings={"environment.kwargs": [{"api_key": "hunter2"}, {}]})
    for step, (accuracy, reward) in enumerate([(None, 0.2), (None, 0.7), (1.0, 1.0)]):
        write_json(tmp_path / f"evals/step_{step:06d}.json", {"accuracy": accuracy, "reward": reward})
    page = report(tmp_path)
    tab.call("Emulation.setDeviceMetricsOverride", width=640, height=900, deviceScaleFactor=1, mobile=False)
    try:
        tab.open(page)
        assert tab.texts("#curves .chart b")[:2] == ["held-out reward", "reward"] and "hunter2" not in page.read_text()
        first = "#curves .chart:first-child"
        assert tab.texts(f"{first} .tick") == ["0", "5", "10", "15"] and tab.texts(f"{first} .axis") == ["step"]
        assert tab.texts(f"{first} .change") == ["changed after 10 steps"] and tab.texts(".error pre") == ["Error: no"]
        assert tab.evaluate("[...document.querySelectorAll('.reward, .part')].every(x => x.offsetHeight < 25)")
    finally:
        tab.call("Emulation.setDeviceMetricsOverride", width=1280, height=900, deviceScaleFactor=1, mobile=False)
