"""A user's file gets its own neighbours. tests/test_wheel.py has the same from the wheel."""

import pytest

import tiny

TAKEN = ["utils", "models", "config", "data", "loss", "trainer", "support", "rewards"]


def run(tmp_path, files, code):
    """In a process of its own, which has imported our modules of the same names, as a sampler has."""
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    start = "import compat, config, utils, trainer, support\nfrom support.userfiles import load_function\n"
    return tiny.python("-c", f"{start}load = lambda name: load_function(r'{tmp_path}/' + name, '')\n{code}").stdout


@pytest.mark.parametrize("statement", ["import NAME as it", "import NAME; it = NAME", "from NAME import it"])
def test_a_neighbour_comes_before_our_module_of_its_name(tmp_path, statement):
    files = {f"{name}.py": f"class it: mark = '{name}'\nmark = it.mark" for name in TAKEN}
    body = "".join(f"    {statement.replace('NAME', name)}; yield it.mark\n" for name in TAKEN)
    code = "print(*load('mine.py:f')())\nimport config, utils\nprint(config.Config.__name__, utils.UserError.__name__)"
    assert run(tmp_path, files | {"mine.py": f"def f():\n{body}"}, code) == f"{' '.join(TAKEN)}\nConfig UserError\n"


def test_neighbours_and_their_packages_import_one_copy_of_each_other(tmp_path):
    files = {
        "mine.py": "import helper, kit.inner, config\nimport models.judge\nfrom data.sets import names\n"
        "def f(): return config.seen, names, models.judge.name",
        "helper.py": "import config\nconfig.seen.append('helper')",
        "kit/inner.py": "from config import seen\nseen.append('kit')",
        "models/judge.py": "import config\nname = 'judge'\nconfig.seen.append(name)",
        "data/__init__.py": "",
        "data/sets.py": "from config import seen\nnames = len(seen)",
        "config.py": "seen = []",
    }
    assert run(tmp_path, files, "print(load('mine.py:f')())") == "(['helper', 'kit', 'judge'], 3, 'judge')\n"


def test_a_neighbour_with_a_name_that_we_only_used_to_have_is_an_ordinary_module(tmp_path):
    files = {
        "models.py": "class Judge: pass",
        "mine.py": "import importlib, pickle\ndef f(): return pickle.dumps(importlib.import_module('models').Judge, 0)",
    }
    assert run(tmp_path, files, "print(load('mine.py:f')().split()[:2])") == "[b'cmodels', b'Judge']\n"


def test_each_folder_has_its_own_neighbours(tmp_path):
    files = {f"{folder}/common.py": f"name = '{folder}'" for folder in ("a", "a/b", "c")}
    files |= {
        f"{folder}/mine.py": "def f():\n    import common\n    return common.name" for folder in ("a", "a/b", "c")
    }
    code = "print(*[f() for f in [load(folder + '/mine.py:f') for folder in ('c', 'a/b', 'a')]])"
    assert run(tmp_path, files, code) == "c a/b a\n"


def test_a_library_a_folder_of_data_and_the_file_itself_hide_nothing(tmp_path):
    files = {
        "utils.py": "import psutil, colorsys, config\nfrom utils import UserError\n"
        "def f(): return psutil.Process, colorsys.rgb_to_hsv, config.Config, UserError",
        "psutil.py": "",
        "colorsys.py": "",
        "config/run.toml": "",
    }
    assert run(tmp_path, files, "print(*[x.__name__ for x in load('utils.py:f')()])").split() == [
        *("Process", "rgb_to_hsv", "Config", "UserError")
    ]


def test_a_checkout_inside_the_users_folder_keeps_its_modules(tmp_path):
    copy = tiny.copy_checkout(tmp_path / "t")
    (tmp_path / "config.py").write_text("name = 'theirs'")
    (tmp_path / "mine.py").write_text("import config\ndef f(): return config.name")
    code = "from support.userfiles import load_function as load\nf = load('../mine.py:f', '')\n"
    code += "from runfolder import resume\nprint(f(), resume.Config.__name__)"
    assert tiny.python("-c", code, cwd=copy).stdout == "theirs Config\n"
