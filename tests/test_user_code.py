"""A user's file gets its own neighbours. tests/test_wheel.py has the same from the wheel."""

import pytest

import tiny

TAKEN = ["utils", "models", "config", "data", "loss", "trainer", "repetition", "rewards"]


def run(tmp_path, files, code, check=True):
    """In a process of its own, which has imported our modules of the same names, as a sampler has."""
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    start = f"import sys\nsys.path[0] = r'{tiny.ROOT}'\n"
    start += "import repetition, utils\nfrom flatgrpo.user_code import load_function\n"
    start += f"load = lambda name: load_function(r'{tmp_path}/' + name, '')\n"
    (tmp_path / "start.py").write_text(start + code)
    return tiny.script(tmp_path / "start.py", check=check).stdout


@pytest.mark.parametrize("statement", ["import NAME as it", "import NAME; it = NAME", "from NAME import it"])
def test_a_neighbour_comes_before_our_module_of_its_name(tmp_path, statement):
    files = {f"{name}.py": f"class it: mark = '{name}'\nmark = it.mark" for name in TAKEN}
    body = "".join(f"    {statement.replace('NAME', name)}; yield it.mark\n" for name in TAKEN)
    code = "print(*load('mine.py:f')())\nimport builtins\nprint(repetition.has_repetition(''), builtins.__import__)"
    assert (
        run(tmp_path, files | {"mine.py": f"def f():\n{body}"}, code)
        == f"{' '.join(TAKEN)}\nFalse <built-in function __import__>\n"
    )


def test_neighbours_and_their_packages_import_one_copy_of_each_other(tmp_path):
    files = {
        "mine.py": "import helper, kit.inner, config\nimport models.judge\nfrom data.sets import names\n"
        "def f(): return config.seen, names, models.judge.name",
        "helper.py": "import config\nconfig.seen.append('helper')",
        "kit/inner.py": "from config import seen\nseen.append('kit')",
        "models/judge.py": "import config\nname = 'judge'\nconfig.seen.append(name)",
        "data/sets.py": "from config import seen\nnames = len(seen)",
        "config.py": "seen = []",
    }
    assert run(tmp_path, files, "print(load('mine.py:f')())") == "(['helper', 'kit', 'judge'], 3, 'judge')\n"


def test_a_neighbour_with_a_scripts_name_is_an_ordinary_module(tmp_path):
    files = {
        "utils.py": "class Judge: pass",
        "mine.py": "import importlib, pickle\ndef f(): return pickle.dumps(importlib.import_module('utils').Judge, 0)",
    }
    assert run(tmp_path, files, "print(load('mine.py:f')().split()[:2])") == "[b'cutils', b'Judge']\n"


def test_two_folders_with_neighbours_of_one_name_are_refused(tmp_path):
    files = {f"{folder}/common.py": f"name = '{folder}'" for folder in "ab"}
    files |= {f"{folder}/mine.py": "def f():\n    import common\n    return common.name" for folder in "ab"}
    printed = run(tmp_path, files, "print(load('a/mine.py:f')(), flush=True)\nload('b/mine.py:f')", check=False)
    assert printed.startswith("a\n") and f'"common" already stands for {tmp_path}/a/common.py. Rename' in printed


def test_a_library_is_not_hidden_and_our_scripts_are_still_found(tmp_path):
    files = {
        "mine.py": "import psutil, colorsys, repetition\n"
        "def f(): return psutil.Process, colorsys.rgb_to_hsv, repetition.has_repetition",
        "psutil.py": "",
        "colorsys.py": "",
        "repetition/notes.txt": "",
    }
    printed = run(tmp_path, files, "print(*[x.__name__ for x in load('mine.py:f')()])")
    assert printed.split() == ["Process", "rgb_to_hsv", "has_repetition"]
