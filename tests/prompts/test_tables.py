import csv
import datetime
import hashlib
import json
import math
import os
import tracemalloc
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flatgrpo.config import Source
from flatgrpo.errors import UserError
from flatgrpo.prompts import tables
from flatgrpo.runs import migrate

import sourcing

ODD_NAMES = ["q[1]", "q*", "q?", "q::1", "data:1", "q#1", "q%201", "proj [v2]", "~q", "q.py:1", "{q}"]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache [1]")
    monkeypatch.chdir(tmp_path)


def load(path, section="data", **source):
    return sourcing.rows(Source(path=str(path), **source), section, ["prompt"])


def read(name, text):
    Path(name).write_text(text)
    return [tuple(row.values()) for row in load(name)]


def write(path, prompt):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"prompt": [prompt]}), str(path))
    elif path.suffix == ".saved":
        datasets.DatasetDict(train=datasets.Dataset.from_dict({"prompt": [prompt]})).save_to_disk("plain")
        Path("plain").rename(path)
    else:
        path.write_text(json.dumps({"prompt": prompt}) if "json" in path.suffix else f"prompt\n{prompt}\n")


@pytest.mark.parametrize("name", ODD_NAMES)
def test_a_files_name_is_no_pattern_and_no_url(name):
    for suffix in (*tables.TEXT_TYPES, ".parquet", ".saved"):
        for other in ("q1", "q", "q 1"):
            write(other + suffix, "wrong")
        write(name + suffix, "right")
        for path in (name + suffix, Path(name + suffix).absolute()):
            assert list(load(path)) == [{"prompt": "right"}]


@pytest.mark.parametrize("name", ODD_NAMES)
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_folders_name_is_no_pattern_and_no_url(name, suffix):
    write(f"q1/train{suffix}", "wrong")
    for folder in (name, "set"):
        write(f"{folder}/train-{name.replace('::', '')}{suffix}", "right")
        write(f"{folder}/more/test{suffix}", "held out")
        assert list(load(folder)) == [{"prompt": "right"}]
    assert list(load(Path(name).absolute(), "eval")) == [{"prompt": "held out"}]


@pytest.mark.parametrize("name", ["proj [v2]", "a::b #%20"])
def test_the_working_folder_may_have_any_name(monkeypatch, name):
    for file in ("p.csv", "p.parquet", "p.saved", "csv/train.csv", "parquet/train.parquet"):
        write(f"{name}/{file}", "right")
    monkeypatch.chdir(name)
    for path in ("p.csv", "p.parquet", "p.saved", "p.saved/train", "csv", "parquet"):
        assert list(load(path).select([0, 0])) == [{"prompt": "right"}] * 2


def test_an_oddly_named_folder_keeps_its_subsets_and_its_name_in_messages():
    for subset in "ab":
        write(f"set[1]/{subset}.parquet", subset)
    configs = "".join(f"- config_name: {subset}\n  data_files: {subset}.parquet\n" for subset in "ab")
    Path("set[1]/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    assert [load("set[1]", subset=subset)[0]["prompt"] for subset in "ab"] == ["a", "b"]
    write("bad[1]/train-1.csv", "a,b")
    with pytest.raises(UserError, match=r"bad\[1\]/train-1.csv, line 2"):
        load("bad[1]")


@pytest.mark.parametrize("path", ["set/train.parquet", "set"])
def test_parquet_is_copied_once_and_again_when_it_is_rewritten_with_its_old_time_and_size(path):
    for prompt in ("old", "new"):
        write("set/train.parquet", prompt)
        os.utime("set/train.parquet", (1, 1))
        assert list(load(path)) == [{"prompt": prompt}]
    assert load(path).cache_files == load(path).cache_files != []


def test_parquet_has_the_rows_and_digest_that_datasets_gives_it():
    row = {"prompt": [{"role": "user", "content": "q"}], "day": datetime.date(2024, 3, 1), "info": {"n": 1.5}}
    pq.write_table(pa.Table.from_pylist([row] * 3), "p.parquet", row_group_size=2)
    assert list(load("p.parquet")) == [row] * 3
    assert tables.digest(load("p.parquet")) == tables.digest(datasets.Dataset.from_parquet("p.parquet"))


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize(
    "again",
    [
        "answer,prompt,id",
        "ANSWER,Prompt,id",
        "\ufeffanswer,prompt,id",
        "prompt,answer,id,source",
        ",prompt,answer,id",
        "prompt,answer",
        "prompt,,",
        "answer,prompt,source",
    ],
)
def test_a_second_header_that_differs_is_refused(separator, again):
    with pytest.raises(UserError, match=r"p.csv, line 4: .* second header.* same columns in the same order"):
        read("p.csv", f"prompt,answer,id\na,1,x\n\n{again}\n2,b,y\n".replace(",", separator))


@pytest.mark.parametrize(
    "again", ["Prompt,ANSWER", "\ufeffprompt,answer", '\ufeff"prompt","answer"', "prompt , answer"]
)
def test_the_same_columns_in_another_spelling_are_the_same_header(again):
    assert read("p.csv", f"prompt,answer\na,1\n{again}\nb,2\n") == [("a", "1"), ("b", "2")]


def test_the_same_header_again_is_passed_over_and_a_row_may_hold_a_columns_name():
    rows = [("Which?", "A", "B", "B"), ("prompt", "x", "y", "z"), ("answer", "answer", "a", "A")]
    assert read("p.csv", "".join(f"prompt,A,B,answer\n{','.join(row)}\n" for row in rows)) == rows


@pytest.mark.parametrize(
    "rows",
    [
        [('"Hamlet" was written by', "Shakespeare"), ('"Emma"', '"Austen"')],
        [('"To be', "1"), ("or not", "2")],
        [('"To be', "1"), ("or", "2"), ("not", '3"')],
        [('"To be', "1"), ('Who wrote "Emma"?', "2")],
        [("a", '"'), ("b", "2")],
    ],
)
def test_quotes_typed_in_a_tsv_are_text(rows):
    assert read("p.tsv", "A title\nprompt\tanswer\n" + "".join("\t".join(row) + "\n" for row in rows)) == rows


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    "rows",
    [
        [('"Hamlet" was written by', "Shakespeare")],
        [("a\nb", "1"), ("c", "2\n\n3"), ("d\te", '"')],
        [("a\t1\nb", "2"), ('say "c"', "3")],
        [("a\nAnswer\tPrompt\nb", "1")],
    ],
)
def test_quotes_that_a_csv_writer_put_in_a_tsv_are_quoting(rows, quoting):
    with open("p.tsv", "w", newline="") as file:
        csv.writer(file, "excel-tab", quoting=quoting).writerows([("prompt", "answer"), *rows])
    assert [tuple(row.values()) for row in load("p.tsv")] == rows


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('"To be\t1\nor\t2\na nail of 2"\t3', "line 3 may be a row, or may go on from the line above"),
        ('"To be\t1\na nail of 2"\t2\nWho wrote "Emma"?\t3', "line 3 may be a row"),
        ('a\t"\nb\t"', "line 3 may be a row"),
        ('"Emma" is by\t1\n"say ""a"""\t2', "line 2: its quotes do not pair up"),
        ('"Emma" is by\t1\n"a\nb"\t2', "line 2: its quotes do not pair up"),
    ],
)
def test_a_tsv_whose_quotes_may_be_either_is_refused(text, cause):
    with pytest.raises(UserError, match=cause):
        read("p.tsv", f"prompt\tanswer\n{text}\n")


def test_a_line_break_in_quotes_is_kept_and_logged_in_a_tsv_of_one_column(capsys):
    assert read("p.tsv", 'prompt\n"a\nb"\nc\n') == [("a\nb",), ("c",)]
    assert "line 3 may be a row" in capsys.readouterr().out


def test_both_ways_out_of_an_ambiguous_tsv_work():
    assert read("p.tsv", 'prompt\tanswer\n"""a"\t1\n"b"""\t2\n') == [('"a', "1"), ('b"', "2")]
    assert read("p.tsv", '"prompt"\t"answer"\n"a\t1\nb"\t2\n') == [("a\t1\nb", "2")]


def test_a_row_may_hold_the_names_of_some_of_a_templates_columns():
    Path("p.csv").write_text("question,A,B,answer\nWhich?,A,B,B\n")
    assert len(sourcing.rows(Source(path="p.csv"), "data", ["question", "A", "B"])) == 1


def test_a_name_that_datasets_cannot_open_in_a_folder_is_refused():
    write("set/train-1.csv", "a")
    write("set/train-1::2.csv", "b")
    with pytest.raises(UserError, match="train-1"):
        load("set")


@pytest.mark.parametrize("path", ["p.jsonl", "p.json", "p.py:rows"])
def test_half_an_emoji_and_nan_reach_the_caller(path):
    text = r'{"prompt": "a \ud83d b", "answer": NaN, "k": {"\udc00": 1}}'
    Path("p.jsonl").write_text(text)
    Path("p.json").write_text(f"[{text}]")
    Path("p.py").write_text(f"NaN = float('nan')\ndef rows():\n    return [{text}]")
    (row,) = load(path)
    assert math.isnan(row.pop("answer")) and row == {"prompt": "a \ud83d b", "k": {"\udc00": 1}}
    digested = r'[1, {"answer": [NaN], "k": [{"\udc00": 1}], "prompt": ["a \ud83d b"]}]'
    assert tables.digest(load(path)) and migrate.old_digest(load(path)) == hashlib.sha256(digested.encode()).hexdigest()


def test_a_functions_column_names_become_text():
    Path("p.py").write_text("def rows():\n    return [{'prompt': 'a', 1: 'b'}]")
    assert list(load("p.py:rows")) == [{"prompt": "a", "1": "b"}]


def test_the_digest_covers_rows_that_are_never_all_in_memory():
    columns = {"z": [{"b": row, "a": 0.5} for row in range(1000)], "image": ["x" * 10_000] * 1000}
    dataset = datasets.Dataset.from_dict(columns)
    whole = json.dumps([1000, columns], sort_keys=True).encode()
    tracemalloc.start()
    found, peak = tables.digest(dataset), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert migrate.old_digest(dataset) == hashlib.sha256(whole).hexdigest() and peak < len(whole) / 3
    columns["z"][501] = {"b": 501, "a": 0.25}
    assert tables.digest(datasets.Dataset.from_dict(columns)) != found
