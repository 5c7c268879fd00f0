import json
import os
import random
import zlib

import pytest
import torch
from hypothesis import given, strategies as st

from repetition import analyze_repetition, has_repetition

import tiny

NOISE = random.Random(0).randbytes(20_000).hex()
LOOP = "and so on, " * 1000


def command(source, output, *flags, check=True):
    site = ["-S"] if source.suffix == ".jsonl" else []  # -S hides every installed package
    return tiny.python(*site, "repetition.py", source, "--output", output, *flags, check=check)


@pytest.mark.parametrize(
    ("length", "starts"),
    [(0, []), (1, [0]), (10_000, [0]), (10_001, [0, 1]), (20_000, [0, 5000, 10_000]), (17_000, [0, 5000, 7000])],
)
def test_windows_step_by_the_stride_and_the_last_ends_with_the_text(length, starts):
    analysis = analyze_repetition(NOISE[:length])
    assert [(w.start, w.end) for w in analysis.windows] == [(start, min(start + 10_000, length)) for start in starts]
    assert (analysis.max_ratio is None, analysis.coverage) == (length == 0, 0)


def test_the_ratio_counts_bytes_and_must_be_strictly_above_the_threshold():
    ratio = 600 / len(zlib.compress(("é" * 300).encode(), 9))
    assert analyze_repetition("é" * 300).max_ratio == ratio
    assert not has_repetition("é" * 300, threshold=ratio) and has_repetition("é" * 300, threshold=ratio - 1e-9)
    assert not has_repetition("\ud83d")


def test_loops_are_found_anywhere_and_overlaps_count_once():
    analysis = analyze_repetition("a" * 15_000 + NOISE[:23_000] + "b" * 10_000)
    assert (analysis.intervals, analysis.coverage) == ([(0, 15_000), (38_000, 48_000)], 25 / 48)


@given(st.text("ab", max_size=90), st.integers(1, 30), st.integers(1, 30), st.floats(0.5, 2))
def test_coverage_is_the_union_of_suspicious_windows(text, stride, extra, threshold):
    analysis = analyze_repetition(text, stride + extra - 1, stride, threshold)
    assert {i for w in analysis.windows for i in range(w.start, w.end)} == set(range(len(text)))
    suspicious = {i for w in analysis.windows if w.ratio > threshold for i in range(w.start, w.end)}
    assert analysis.covered_chars == len(suspicious)
    assert has_repetition(text, stride + extra - 1, stride, threshold) == bool(suspicious)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "pt"])
def test_every_input_gives_the_same_report(tmp_path, kind):
    texts, source = [NOISE, LOOP, ""], tmp_path / f"in.{kind}"
    if kind == "jsonl":
        lines = [json.dumps({"response": text, "step": 4, "group_id": 7}) for text in texts]
        source.write_text("\ufeff" + "\r\n\r\n".join(lines))
    elif kind == "parquet":
        tiny.write_rollouts(source := tmp_path / "run", [{"completion": text, "group_id": 7} for text in texts], step=4)
    else:
        torch.save(
            {"rollout_id": 4, "samples": [{"response": t, "group_index": torch.tensor(7)} for t in texts]}, source
        )
    command(source, tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    found = [(r["step"], r["group_id"], r["sample_index"], r["coverage"]) for r in report["records"]]
    assert found == [(4, 7, 0, 0), (4, 7, 1, 1), (4, 7, 2, 0)] and report["records"][2]["max_ratio"] is None
    assert (report["summary"]["records"], report["summary"]["repetitive"]) == (3, 1)


@pytest.mark.parametrize("bad", [b"{oops", b"[1]", b'{"response": 5}', b'{"text": "a"}', b'{"response": "\xff"}'])
def test_a_bad_record_names_its_line_and_leaves_the_old_report(tmp_path, bad):
    (tmp_path / "in.jsonl").write_bytes(b'{"completion": "a"}\n\n' + bad)
    (tmp_path / "report.json").write_text(old := '{"settings": {"window": 1}}')
    result = command(tmp_path / "in.jsonl", tmp_path / "report.json", check=False)
    assert result.returncode == 1 and "in.jsonl, line 3: " in result.stdout and "Traceback" not in result.stdout
    assert (tmp_path / "report.json").read_text() == old and len(os.listdir(tmp_path)) == 2


def test_a_new_report_honours_the_umask_and_an_old_one_keeps_its_mode(tmp_path):
    source, report = tmp_path / "in.jsonl", tmp_path / "report.json"
    source.write_text('{"completion": "a"}')
    before = os.umask(0o027)
    try:
        command(source, report)
        assert report.stat().st_mode & 0o777 == 0o640
        report.chmod(0o606)
        command(source, report, "--threshold", "0.01")
    finally:
        os.umask(before)
    assert report.stat().st_mode & 0o777 == 0o606 and json.loads(report.read_text())["summary"]["repetitive"] == 1
    assert command(source, source, check=False).returncode == 1 and source.read_text() == '{"completion": "a"}'


def test_a_dump_is_never_executed(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save([MakesAFolder()], tmp_path / "in.pt")
    assert "plain data" in command(tmp_path / "in.pt", tmp_path / "report.json", check=False).stdout
    assert not (tmp_path / "made").exists()


def test_a_run_folder_gives_its_rollouts_and_a_file_of_the_users_is_not_replaced(tmp_path):
    tiny.write_rollouts(tmp_path, [{"completion": "a"}])
    tiny.write_rollouts(tmp_path / "trained", [{"advantages": 1.0}])
    tiny.script("repetition.py", tmp_path, "--output", report := tmp_path / "report.json")
    assert json.loads(report.read_text())["summary"]["records"] == 1
    report.write_text('{"mine": 1}')
    assert "is no report" in tiny.script("repetition.py", tmp_path, "--output", report, check=False).stdout
