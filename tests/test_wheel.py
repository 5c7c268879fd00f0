import zipfile

import tiny


def test_the_wheel_is_one_package_that_runs_beside_a_users_own_utils(model_folder, tmp_path):
    tiny.python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"flatgrpo"}
        wheel.extractall(tmp_path / "site")
    (tmp_path / "utils.py").write_text("raise SystemExit('imported the wrong utils')")
    installed = dict(cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))

    code = "from flatgrpo import loss; print(loss.group_advantages([1, 0], [0, 0], scale='none').tolist())"
    assert tiny.python("-c", code, **installed).stdout.strip() == "[0.5, -0.5]"
    tiny.python("-m", "flatgrpo.run", tiny.write_config(tmp_path, model_folder()), **installed)
    assert len(tiny.read_metrics(tmp_path / "out")) == 3
