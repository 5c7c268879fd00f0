from huggingface_hub import ModelCard

from flatgrpo.config import Config
from flatgrpo.files import step_name, write_json
from flatgrpo.runs import history, sharing
from flatgrpo.runs.resume import Resume
from flatgrpo.runs.run_dir import RunDir


def begin(out, **settings):
    settings = {"model": {"name": "lab/base-1.5"}, "steps": 4, "eval": {"path": "held.jsonl"}} | settings
    config = Config(output_dir=out, **settings)
    write_json(out / "config.json", config.model_dump(mode="json"))
    evaluate(out, 0, "base", 0.25)
    return RunDir(config)


def evaluate(out, step, weights_id, accuracy):
    own = {"accuracy": accuracy, "stderr_accuracy": 0.05, "reward": None, "stderr_reward": None, "prompts": 8}
    result = {"step": step, "weights_id": weights_id, "sets": {"hard": own}} | own
    write_json(out / "evals" / f"{step_name(step)}.json", result)


def finish(out, weights_id="a-4"):
    write_json(out / "final" / "version.json", {"number": 4, "id": weights_id})


def test_the_card_has_the_settings_and_the_results_before_and_after(tmp_path):
    run = begin(tmp_path, train={"lr": 0.5})
    finish(tmp_path)
    evaluate(tmp_path, 4, "a-4", 0.75)
    sharing.write_cards(run)
    found = ModelCard.load(tmp_path / "final" / "README.md")
    assert (found.data.base_model, found.data.library_name) == ("lab/base-1.5", "transformers")
    assert "grpo" in found.data.tags and "\n    train.lr = 0.5\n" in found.text
    for name in ("accuracy", "hard/accuracy"):
        assert f"| `{name}` | 0.250 ± 0.050 | 0.750 ± 0.050 |" in found.text
    assert "| `prompts` | 8 | 8 |" in found.text and "stderr" not in found.text and "reward" not in found.text


def test_the_card_shows_no_result_of_other_weights_and_spares_an_edit_once_it_has_its_own(tmp_path):
    run = begin(tmp_path)
    evaluate(tmp_path, 4, "abandoned-4", 0.75)
    finish(tmp_path)
    sharing.write_cards(run)
    path = tmp_path / "final" / "README.md"
    assert "0.750" not in path.read_text() and "not been evaluated yet" in path.read_text()
    evaluate(tmp_path, 4, "a-4", 0.5)
    history.note(tmp_path, 2, settings={"eval.path": ["a", "b"], "steps": [2, 4]})
    assert Resume(run).begin() is None
    assert "| 0.500 ±" in path.read_text() and path.read_text().endswith("between its results: `eval.path`.\n")
    path.write_text("mine")
    assert Resume(run).begin() is None
    assert path.read_text() == "mine"


def test_values_stay_text_and_secrets_stay_out(tmp_path):
    odd, out = "x`\n---\n# <b>|\u2028", tmp_path / "out"
    kwargs = {"auth": {"Bearer": ["secret"]}, "strict": True}
    data = {"system_prompt": odd, "path": "https://me:secret@host/rows.csv?sig=secret", "kwargs": kwargs}
    run = begin(out, model={"name": odd}, data=data, log={"kwargs": {"wandb": {"id": "secret"}}})
    finish(out)
    write_json(out / "final" / "adapter_config.json", {"base_model_name_or_path": str(tmp_path)})
    sharing.write_cards(run)
    found = ModelCard.load(out / "final" / "README.md")
    assert (found.data.base_model, found.data.library_name) == (None, "peft")  # the hub refuses a path as the base
    assert "secret" not in found.content and '"strict": true' in found.text and "@host/rows.csv?" in found.text
    assert [line for line in found.text.splitlines() if "<b>" in line and not line.startswith("    ")] == [
        "`x??---?# <b>??` after 4 steps of training with flatgrpo."
    ]
