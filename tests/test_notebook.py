import json
import sys

import matplotlib.pyplot as plt
import pytest

import tiny


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
def test_the_notebook_runs_and_prints_what_it_has_stored(monkeypatch, capsys):
    cells = json.loads((tiny.ROOT / "examples" / "loss.ipynb").read_text())["cells"]
    monkeypatch.chdir(tiny.ROOT / "examples")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    plt.switch_backend("agg")
    names = {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        exec("".join(cell["source"]), names)
        assert capsys.readouterr().out == "".join("".join(output.get("text", "")) for output in cell["outputs"])
    assert len(names["rows"]) == 16 * 16 and len(plt.get_fignums()) == 2
    plt.close("all")
