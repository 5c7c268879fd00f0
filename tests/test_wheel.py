import configparser
import json
import os
import re
import tomllib
import zipfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

import tiny

STRAYS = ["reward.py", "configs/mine.toml", "examples/mine.py"]  # what a user may save in a clone


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The unpacked wheel, in a folder with a space in its name."""
    folder = tmp_path_factory.mktemp("wheel")
    clone = tiny.copy_checkout(folder / "clone")
    for stray in STRAYS:
        (clone / stray).write_text("")
    tiny.python("-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=clone)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site packages")
    tiny.bare_python(folder / "venv")
    return folder / "site packages"


def python(site, cwd, *arguments, check=True):
    executable = site.parent / "venv" / "bin" / "python"
    return tiny.python(*arguments, cwd=cwd, check=check, executable=executable, PYTHONPATH=str(site))


def flatgrpo(site, cwd, *words, check=True):
    """As the launcher that pip writes does: call the entry point, with the working directory off the path."""
    entry_points = configparser.ConfigParser()
    entry_points.read(next(site.glob("*.dist-info")) / "entry_points.txt")
    module, function = entry_points["console_scripts"]["flatgrpo"].split(":")
    code = f"import sys, {module} as m; sys.exit(m.{function}())"
    return python(site, cwd, "-P", "-c", code, *words, check=check)


def test_the_wheel_is_one_package_under_the_licence(site):
    assert [name for name in os.listdir(site) if not name.endswith(".dist-info")] == ["flatgrpo"]
    assert "License-Expression: MIT" in next(site.glob("*.dist-info/METADATA")).read_text()


def test_the_quickstart_runs_from_any_folder_beside_a_users_own_modules(site, model_folder, tmp_path):
    for name, letter in (("utils", "a"), ("models", "b"), ("config", "c")):
        (tmp_path / f"{name}.py").write_text(f"LETTER = '{letter}'")
    (tmp_path / "rewards.py").write_text(
        "import config, models, utils\nfrom flatgrpo import loss\nfrom flatgrpo.rewards import math_match\n"
        "assert loss.group_advantages([1, 0], [0, 0], scale='none').tolist() == [0.5, -0.5]\n"
        "def mine(completions, **_):\n"
        "    return [sum(text.count(m.LETTER) for m in (utils, models, config)) for text in completions]\n"
    )
    flags = ["--model.name", model_folder(), "--rewards", '[{"name": "rewards.py:mine"}]', "--steps", 2]
    flatgrpo(site, tmp_path, "run", *flags, "--infer.prompts_per_step", 2, "--eval.max_prompts", 4)
    run = tmp_path / "outputs" / "quickstart"
    texts = [pq.read_table(step)["completion"].to_pylist() for step in sorted((run / "rollouts").iterdir())]
    expected = [len(re.findall("[abc]", "".join(step))) / 16 for step in texts]
    assert [record["reward_mine"] for record in tiny.read_metrics(run)] == expected and len(expected) == 2
    assert min(expected) > 0 and not torch.equal(tiny.flat(run / "final"), tiny.flat(model_folder()))
    assert (
        json.loads((run / "config.json").read_text())["data"]["path"] == f"{site}/flatgrpo/examples/facts.py:training"
    )

    assert "0 of 32 records" in flatgrpo(site, tmp_path, "repetition", run / "rollouts", "--output", "r.json").stdout


def test_built_in_configs_find_their_examples_and_a_users_paths_stay_relative(site, tmp_path):
    code = (
        "import sys; from flatgrpo import config\n"
        "for name in sys.argv[1:]:\n"
        "    words = [name, '--eval.path', 'examples/mine.jsonl']\n"
        "    print(config.load_config(words).model_dump_json())"
    )
    names = sorted(f"configs/{path.name}" for path in tiny.ROOT.glob("configs/*.toml"))
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/gsm8k.toml").write_text('model.name = "mine"\ndata.path = "examples/facts.py:training"')
    lines = python(site, tmp_path, "-c", code, *names).stdout.splitlines()
    loaded = dict(zip(names, map(json.loads, lines), strict=True))
    assert loaded.pop("configs/gsm8k.toml")["data"]["path"] == "examples/facts.py:training"
    for name, config in loaded.items():
        assert config["eval"].pop("path") == "examples/mine.jsonl"
        original = tomllib.loads((tiny.ROOT / name).read_text())
        original.get("eval", {}).pop("path", None)
        files = re.findall(r'"([^"]*examples/[^":]*)', json.dumps(config))
        assert len(files) == json.dumps(original).count('"examples/')
        assert all(Path(file).is_absolute() and Path(file).exists() for file in files), name


def test_init_gives_the_clones_files_unchanged_and_overwrites_nothing(site, tmp_path):
    flatgrpo(site, tmp_path, "init", "mine")
    copied = {str(path.relative_to(tmp_path / "mine")) for path in (tmp_path / "mine").rglob("*") if path.is_file()}
    patterns = ["*.py", "requirements.txt", "Makefile", "flatgrpo/**/*.py", "flatgrpo/**/*.html"]
    patterns += ["configs/*.toml", "examples/[!._]*.*"]
    assert copied == {str(path.relative_to(tiny.ROOT)) for pattern in patterns for path in tiny.ROOT.glob(pattern)}
    assert not copied & set(STRAYS)
    assert all((tmp_path / "mine" / name).read_bytes() == (tiny.ROOT / name).read_bytes() for name in copied)
    code = "from flatgrpo import loss, rewards; print(loss.__file__, rewards.__file__)"
    found = tiny.python("-c", code, cwd=tmp_path / "mine", executable=site.parent / "venv/bin/python").stdout.split()
    assert found == [str(tmp_path / "mine" / name) for name in ("loss.py", "flatgrpo/rewards/__init__.py")]
    assert python(site, tmp_path / "mine", "run.py", "--help").stdout.startswith("usage: run.py")
    assert "To run this folder's" in flatgrpo(site, tmp_path / "mine", "repetition", "--help").stdout

    (tmp_path / "loss.py").write_text("mine")
    refused = flatgrpo(site, tmp_path, "init", ".", check=False)
    assert refused.returncode == 1 and "already has loss.py. Nothing was copied" in refused.stdout
    assert sorted(os.listdir(tmp_path)) == ["loss.py", "mine"] and (tmp_path / "loss.py").read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fit"], "Use run, train, infer, eval, serve, diagnose, report, repetition or init."),
        (["train", "configs/typo.toml"], "configs/quickstart.toml"),
        (["init"], "flatgrpo init DIR"),
    ],
)
def test_a_mistyped_command_says_what_there_is(site, tmp_path, words, message):
    result = flatgrpo(site, tmp_path, *words, check=False)
    assert result.returncode == 1 and message in result.stdout and "Traceback" not in result.stdout
