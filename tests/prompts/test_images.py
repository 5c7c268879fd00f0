"""From a dataset with images to prompts, to rollout files, and back to the trainer's rows."""

import base64
import copy
import io
import json
import re

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import infer
from examples import shapes
from flatgrpo import images, preview, rollouts, supervised
from flatgrpo.config import Config
from flatgrpo.engine import Request, SamplingParams, make_engine
from flatgrpo.engine.vllm import VLLMEngine
from flatgrpo.episode import Episode
from flatgrpo.errors import UserError
from flatgrpo.evaluator import Evaluator
from flatgrpo.model import loading
from flatgrpo.prompts import tables
from flatgrpo.task import Task
from flatgrpo.trainer.policy import Policy
from flatgrpo.viewer.groups import GroupView

import chatty
import pictured
import sourcing
import stepping
import tiny

ONE, TWO = pictured.picture(0), pictured.picture(1, (16, 32))
URI = "data:image/png;base64," + base64.b64encode(ONE).decode()
ASKED, BARE = {"type": "text", "text": "what is it?"}, {"type": "image"}
LIMITS = rollouts.Limits(0, 0, 100, None, 1.0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(pictured.save("qwen3_vl", tmp_path_factory.mktemp("qwen3_vl")))


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def configure(model, tmp_path, rows, reading=(), **more):
    """`rows` are written as JSONL, unless they name a source. The images lie beside them."""
    for name, file in [("1.png", ONE), ("2.png", TWO), ("cut.png", ONE[:200]), ("text.png", b"hello")]:
        (tmp_path / name).write_bytes(file)
    path = tmp_path / (rows if isinstance(rows, str) else "p.jsonl")
    if not isinstance(rows, str):
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"infer": {"prompts_per_step": 2, "group_size": 3, "max_new_tokens": 3}} | more
    return Config(model={"name": model, "dtype": "float32"}, data={"path": str(path), **dict(reading)}, **settings)


def source(config, context=None):
    return sourcing.sources(config, loading.load_chat_tokenizer(config), context)[0]


def load_engine(task):
    model = loading.load_model(task.config.model.name, torch.float32, tiny.CPU)
    return make_engine(model, task.tokenizer, task.config.infer, task.config.compaction)


def evaluate(task, engine, part, tmp_path):
    """The records of one of two parts of the held-out prompts."""
    Evaluator(task, task.config).play(tmp_path / "eval.parquet", engine, infer.run_episode, part=part, parts=2)
    return pq.read_table(tmp_path / "eval.parquet").to_pylist()


def pixels(file):
    return np.asarray(Image.open(io.BytesIO(file)))


@pytest.mark.parametrize(
    ("row", "files"),
    [
        ({"image": "1.png"}, [ONE]),
        ({"image": ".\\1.png "}, [ONE]),
        ({"image": URI}, [ONE]),
        ({"Images": ["2.png", {"bytes": None, "path": "1.png"}]}, [TWO, ONE]),
        ({"images": "['1.png', '2.png']"}, [ONE, TWO]),
        ({"images": "['1.png'\n '2.png']"}, [ONE, TWO]),
        ({"prompt": user(BARE | {"index": 1}, BARE | {"index": 0}, ASKED), "images": ["1.png", "2.png"]}, [TWO, ONE]),
        ({"prompt": "<image><image>what is it?", "images": [{"image": "1.png"}, "2.png"]}, [ONE, TWO]),
        ({"prompt": user(BARE, ASKED), "images": ["1.png"]}, [ONE]),
        ({"prompt": user({"type": "image_url", "image_url": {"url": URI}}, ASKED)}, [ONE]),
        ({"prompt": user(BARE | {"path": "2.png"}, BARE, ASKED), "image": "1.png"}, [TWO, ONE]),
    ],
)
def test_every_way_to_give_images_makes_the_processors_tokens(folder, tmp_path, row, files):
    (prompt,) = source(configure(folder, tmp_path, [{"prompt": "what is it?"} | row])).take([0])
    assert prompt.images == tuple(files)
    assert prompt.ids == pictured.prompt(folder, files)
    assert prompt.content[0]["content"] == [*[BARE] * len(files), ASKED]


@pytest.mark.parametrize("name", ["one.parquet", "list.parquet", "bytes.parquet", "p.py:pil", "p.py:raw", "p.py:made"])
def test_images_come_from_parquet_and_from_functions(folder, tmp_path, name):
    kinds = {"one": ({"bytes": ONE}, datasets.Image()), "list": ([{"bytes": ONE}], datasets.List(datasets.Image()))}
    for kind, (cell, feature) in (kinds | {"bytes": (ONE, datasets.Value("binary"))}).items():
        features = datasets.Features(prompt=datasets.Value("string"), image=feature)
        datasets.Dataset.from_list([{"prompt": "a", "image": cell}], features).to_parquet(tmp_path / f"{kind}.parquet")
    (tmp_path / "p.py").write_text(
        f"import io, datasets, PIL.Image\nFILE = {ONE!r}\n"
        "def pil(): return [{'prompt': 'a', 'image': PIL.Image.open(io.BytesIO(FILE))}]\n"
        "def raw(): return [{'prompt': 'a', 'image': {'bytes': FILE, 'path': 'gone.png'}}]\n"
        "def made(): return datasets.Dataset.from_list(pil())\n"
    )
    (prompt,) = source(configure(folder, tmp_path, name)).take([0])
    assert np.array_equal(pixels(*prompt.images), pixels(ONE))
    assert name.endswith(("pil", "made")) or prompt.images == (ONE,)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "https://example.invalid/1.png"}, "example.invalid/1.png' as an image.*download a URL first"),
        ({"image": "3.png"}, "'3.png' as an image, which is no file"),
        ({"image": "cut.png"}, "has an image that is broken"),
        ({"image": URI[:-1]}, "no whole data: URI"),
        ({"image": "text.png"}, "broken"),
        ({"image": 7}, "has 7 as an image"),
        ({"image": "2.png"}, r"16 x 32 pixels, more than data\.max_image_pixels"),
        ({"prompt": "<image> or <image>?", "image": "1.png"}, "places for 2 images.* gives it 1"),
        ({"prompt": user(BARE | {"index": 1}, ASKED), "image": "1.png"}, r"indices \[1\].* gives it 1"),
        ({"prompt": "a <|image_pad|>", "image": "1.png"}, r"has <\|image_pad\|> in its text"),
    ],
)
def test_a_bad_image_is_a_bad_prompt_named_by_row(folder, tmp_path, row, cause):
    rows, limit = [{"prompt": "a", "image": "1.png"}, {"prompt": "a"} | row], {"max_image_pixels": 500}
    with pytest.raises(UserError, match=f"1 unreadable.*row 2 .*{cause}"):
        source(configure(folder, tmp_path, rows, limit)).check()
    config = configure(folder, tmp_path, rows, limit | {"bad_prompts": "skip"}, infer={"prompts_per_step": 4})
    assert sourcing.drawn(config, [source(config)], step=0) == [("", 0)] * 4


def test_the_length_of_a_prompt_includes_its_images(folder, tmp_path):
    rows = [{"prompt": "what is it? so."}] * 150 + [{"prompt": "what is it?", "image": "1.png"}]
    length, config = len(pictured.prompt(folder, [ONE])), configure(folder, tmp_path, rows)
    source(config, context=length + 3).check()
    with pytest.raises(UserError, match=f"1 too long; first at row 151.*{length} tokens"):
        source(config, context=length + 2).check()


def test_a_text_model_refuses_images_but_leaves_a_column_to_the_rewards(model_folder, tmp_path, capsys):
    rows = [{"prompt": "a", "image": "python:3.11"}]
    loaded = source(configure(model_folder(), tmp_path, rows))
    loaded.check()
    (prompt,) = loaded.take([0])
    assert (prompt.text, prompt.images, prompt.columns["image"]) == ("a", (), "python:3.11")
    assert 'does not get the column "image"' in capsys.readouterr().out
    with pytest.raises(UserError, match="takes no images"):
        source(configure(model_folder(), tmp_path, rows, {"image_column": "image"}))
    with pytest.raises(UserError, match=r"row 1 .*takes no images"):
        source(configure(model_folder(), tmp_path, [{"prompt": user(BARE | {"path": "1.png"})}])).check()


@pytest.mark.parametrize("cell", [None, [], "python:3.11", 7])
def test_a_column_without_images_stays_the_rewards_and_the_prompts_stay_text(folder, tmp_path, cell):
    (prompt,) = source(configure(folder, tmp_path, [{"prompt": "a", "image": cell}])).take([0])
    assert (prompt.content, prompt.text, prompt.columns["image"]) == ("a", "a", cell)


def test_a_row_without_an_image_is_a_chat_like_those_with_one(folder, tmp_path):
    rows = [{"prompt": "what is it?"}] * 60 + [{"prompt": "a", "image": "1.png"}]
    (prompt,) = source(configure(folder, tmp_path, rows)).take([0])
    assert prompt.ids == pictured.prompt(folder, [])


@pytest.mark.parametrize(
    ("row", "logged"),
    [
        ({"prompt": "<image>a"}, ['row 2 is the first with "<image>"']),
        ({"prompt": user({"type": "text", "text": "<|image_pad|>a"})}, ['row 2 is the first with "<|image_pad|>"']),
        ({"prompt": [{"role": "user", "content": "a", "images": ["1.png"]}]}, ['first with "images" in a message']),
        ({"prompt": "<video>a", "videos": ["1.mp4"]}, ['does not get the column "videos"', "<video>"]),
        ({"prompt": "<image>a", "image": "1.png"}, []),
    ],
)
def test_images_that_the_model_does_not_get_are_logged_once(folder, tmp_path, capsys, row, logged):
    source(configure(folder, tmp_path, [{"prompt": "a"}, row, row])).check()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(logged) and all(text in line for text, line in zip(logged, lines, strict=True))


@pytest.mark.parametrize("column", ["auto", ""])
@pytest.mark.parametrize("function", ["rows", "made", "transformed"])
def test_rewards_get_pil_images_from_every_column_of_them(folder, tmp_path, capsys, function, column):
    (tmp_path / "p.py").write_text(
        "import datasets\nfrom PIL.Image import new\n"
        "def rows(): return [dict(prompt='a', image=new('RGB', (24, 16)), mask=new('L', (1, 1), 9), key=b'k')]\n"
        "def made(): return datasets.Dataset.from_list(rows())\n"
        "def transformed(): return made().with_transform(lambda b: b | {'image': [x.copy() for x in b['image']]})\n"
    )
    config = configure(folder, tmp_path, f"p.py:{function}", {"image_column": column})
    loaded = source(config)
    loaded.check()
    (prompt,) = loaded.take([0])
    image, mask, key = (copy.deepcopy(prompt.columns[name]) for name in ("image", "mask", "key"))
    assert (len(prompt.images), image.size, mask.getpixel((0, 0)), key) == (bool(column), (24, 16), 9, b"k")
    unseen = re.findall(r'does not get the column "(\w+)"', capsys.readouterr().out)
    assert unseen == ["image", "mask"][bool(column) :]
    assert column or tables.digest(loaded.dataset) == tables.digest(sourcing.rows(config.data, "data"))


def test_a_size_in_a_part_and_a_folder_of_images_are_refused_with_the_way_out(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    config = configure(folder, tmp_path, [{"prompt": user(BARE | {"image": "1.png", "max_pixels": 64}, ASKED)}])
    with pytest.raises(UserError, match=r'row 1 .*"max_pixels".*model\.processor_kwargs'):
        source(config).check()
    config.data.path = str(tmp_path)
    with pytest.raises(UserError, match=r"A folder of images .* Name the file with the rows"):
        source(config)


def test_an_evaluator_reads_only_its_own_images_even_if_the_first_rows_have_none(folder, tmp_path):
    rows = [{"prompt": "a"}] * 60 + [{"prompt": user(BARE | {"path": name}, ASKED)} for name in ("1.png", "gone.png")]
    more = {"rewards": [{"name": "length"}], "eval": {"path": str(tmp_path / "p.jsonl")}}
    task = Task(configure(folder, tmp_path, rows, **more), check_prompts=False)
    records = evaluate(task, load_engine(task), 0, tmp_path)
    assert sorted(record["prompt_id"] for record in records) == list(range(0, 62, 2))


def test_a_template_that_leaves_images_out_is_refused(folder, tmp_path):
    (tmp_path / "t.jinja").write_text(pictured.TEMPLATE.replace("IMAGE", ""))
    rows, chat = [{"prompt": "a", "image": "1.png"}], {"template": str(tmp_path / "t.jinja")}
    with pytest.raises(UserError, match=r"0 times for 1 images\. Set chat\.template"):
        source(configure(folder, tmp_path, rows, chat=chat)).take([0])


def test_images_are_turned_upright_and_laid_on_white():
    def through(image, **options):
        image.save(file := io.BytesIO(), "PNG", **options)
        found = np.asarray(images.decoded(file.getvalue()))
        assert np.array_equal(found, images.decoded(images.encoded(Image.open(file))))  # as from a function
        return found.tolist()

    exif = Image.Exif()
    exif[274] = 6  # to be turned clockwise
    assert through(Image.fromarray(np.uint8([[1, 2]])), exif=exif) == [[[1] * 3], [[2] * 3]]
    assert through(Image.new("RGBA", (1, 1))) == through(Image.new("P", (1, 1)), transparency=0) == [[[255] * 3]]
    assert through(Image.fromarray(np.uint16([[0x4000]]))) == [[[64] * 3]]


def test_deep_images_are_scaled_from_16_bits_or_refused():
    for file in (b"P5 2 1 65535 \x40\x00\xff\xff", images.encoded(Image.fromarray(np.int32([[0x4000, 0xFFFF]])))):
        assert images.pixels(file, 2, decode=True) == 2
        assert np.asarray(images.decoded(file)).tolist() == [[[64] * 3, [255] * 3]]
    for values in (np.float32([[0.5]]), np.int32([[-1]]), np.int32([[65536]])):
        with pytest.raises(images.BadImage, match="8 or 16 bits"):
            images.pixels(images.encoded(Image.fromarray(values)), 2, decode=True)


def test_a_step_stores_each_image_once_and_the_trainer_gets_it_back(folder, tmp_path, capsys):
    (tmp_path / "r.py").write_text(
        "def wide(image, completions):\n"
        "    return [(x.width if x else 0) + place % 3 for place, x in enumerate(image)]\n"
    )
    rows = [{"prompt": "a", "image": name} for name in ("1.png", "other.png", None)]
    (tmp_path / "other.png").write_bytes(other := pictured.picture(2))
    more = {"rewards": [{"name": f"{tmp_path / 'r.py'}:wide"}], "eval": {"path": str(tmp_path / "p.jsonl")}}
    config = configure(folder, tmp_path, rows, **more)
    config.infer.prompts_per_step = 3
    task = Task(config)
    engine = load_engine(task)
    samples = chatty.sample_step(engine, task)
    rollouts.write(path := tmp_path / "rollouts" / "step_000000" / "part-000-of-001.parquet", samples)
    stored = pq.read_table(path)
    assert sorted(file for files in stored["image_files"].to_pylist() for file in files) == sorted([ONE, other])
    assert stored.schema.metadata[b"format_version"] == b"2"

    batch, _ = stepping.read_batch([path], LIMITS, config, 0, 1, tiny.CPU)
    expected = [[(ONE,), (other,), ()][sample.extra["prompt_id"]] for sample in samples]
    assert [sample.image_files for sample in batch.samples] == expected
    assert [sample.reward for sample in samples] == [24 * bool(x) + i % 3 for i, x in enumerate(expected)]
    # Two prompts have equal tokens and different images. The trainer must not take them for one.
    policy = Policy(loading.load_model(folder, torch.float32, tiny.CPU), torch.float32)
    assert torch.allclose(policy.logprobs(batch, 64), batch.old_logprobs, atol=1e-4)

    records = [record for part in range(2) for record in evaluate(task, engine, part, tmp_path)]
    assert {record["prompt_id"]: record["reward"] // 24 for record in records} == {0: 1, 1: 1, 2: 0}
    preview.show([sample for sample in samples if sample.extra["prompt_id"] == 0], task.train[0], task, {})
    assert re.search(r"\[<\|image_pad\|> x 6\].*Images: 24 x 16 pixels, in 6 tokens", capsys.readouterr().out, re.S)
    groups = GroupView(tmp_path, config).groups(rollouts.read(path, all_columns=True), 10**6)["groups"]
    shown = {g["prompt_id"]: [pixels(base64.b64decode(x["jpeg"])).shape for x in g.get("images", ())] for g in groups}
    assert shown == {"0": [(16, 24, 3)], "1": [(16, 24, 3)], "2": []}


def test_vllm_refuses_images():
    with pytest.raises(UserError, match="not passed to vLLM"):
        object.__new__(VLLMEngine).check(Request([3], SamplingParams(), np.zeros(3), (ONE,)))


def test_a_rewritten_history_has_its_images_tokens_and_keeps_sampled_placeholders(folder, tmp_path):
    loaded = source(configure(folder, tmp_path, [{"prompt": "old", "image": "1.png"}]))
    (prompt,) = loaded.take([0])
    episode = Episode(prompt, loaded.encoder)
    episode.start(prompt)
    context = f"<s>user: {pictured.FAMILIES['qwen3_vl']['image']}what is it?\nassistant: <|video_pad|><|image_pad|>"
    read = episode.trajectory.context(context, (ONE,))
    assert read.ids == [*pictured.prompt(folder, [ONE]), pictured.PLACEHOLDER + 1, pictured.PLACEHOLDER]
    assert read.images == (ONE,)


def test_a_supervised_conversation_starts_a_row_at_each_further_image(folder, tmp_path):
    said = ["<image>what is it?", "a", "so?", "b", "<image>and it?", "c"]
    conversation = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(said)]
    rows = [{"messages": conversation, "images": ["1.png", "2.png"]}]
    config = configure(folder, tmp_path, rows, {"messages_column": "messages"})
    tokenizer = loading.load_chat_tokenizer(config)
    first, second = supervised.samples(source(config), 0, stop=[])
    assert (first.image_files, second.image_files) == ((ONE,), (ONE, TWO))
    assert first.input_ids[: first.prompt_len].tolist() == pictured.prompt(folder, [ONE])
    assert (second.input_ids == pictured.PLACEHOLDER).sum() == 6 + 8
    trained = [tokenizer.decode(sample.input_ids[sample.loss_mask]) for sample in (first, second)]
    assert trained == ["a</s>b</s>", "c</s>"]


def foreign(tmp_path, version, **columns):
    table = pa.table({name: [value] for name, value in ({"advantages": 1.0} | columns).items()})
    pq.write_table(table.replace_schema_metadata({"format_version": str(version)}), path := tmp_path / "x.parquet")
    return [path]


def test_no_term_scores_an_image(folder, tmp_path):
    ids = [*pictured.prompt(folder, [ONE]), pictured.PLACEHOLDER, 5]
    files = foreign(tmp_path, 2, input_ids=ids, prompt_len=len(ids) - 2, image_files=[ONE])
    config = Config(model={"name": folder}, loss={"primary": {"function": "sft", "mask": "all"}})
    batch, _ = stepping.read_batch(files, LIMITS, config, 0, 1, tiny.CPU)
    assert [sample.image_files for sample in batch.samples] == [(ONE,)]
    assert batch.scored[0].tolist() == list(range(ids.index(pictured.PLACEHOLDER + 3) + 1, len(ids)))


@pytest.mark.parametrize(
    ("version", "columns", "cause"),
    [
        (1, {}, 'Set "format_version" to 2'),
        (2, {"image_indices": [1]}, "row 0: .*image_indices"),
        (2, {"image_files": [b"hello"]}, "row 0 has an image that is broken"),
        (2, {"image_files": ["1.png"]}, "Write it as list of binary"),
        (2, {"prompt_len": 1}, "row 0 .*before its first masked-in token"),
        (2, {"prompt_len": 10}, "row 0 .*before its first masked-in token.*makes 6 placeholders"),
    ],
)
def test_rollouts_whose_images_cannot_be_trained_on_are_refused(folder, tmp_path, version, columns, cause):
    good = {"input_ids": pictured.prompt(folder, [ONE]), "prompt_len": 20, "image_files": [ONE]}
    with pytest.raises(UserError, match=cause):
        files = foreign(tmp_path, version, **good | columns)
        stepping.read_batch(files, LIMITS, Config(model={"name": folder}), 0, 1, tiny.CPU)


def test_each_picture_of_the_example_has_as_many_separate_shapes_as_its_answer_says():
    for row in shapes.problems(range(10)):
        ink = np.pad((np.asarray(row["image"]) != 255).any(-1), 1).astype(int)
        corners = ink[1:, 1:] + ink[1:, :-1] + ink[:-1, 1:] + ink[:-1, :-1]
        assert f"{((corners == 1).sum() - (corners == 3).sum()) // 4}" == row["answer"]  # the Euler number


def test_bare_base64_is_an_image_and_a_size_in_its_dict_is_refused(folder, tmp_path):
    config = configure(folder, tmp_path, [{"prompt": "a", "image": base64.b64encode(ONE).decode()}])
    assert source(config).take([0])[0].images == (ONE,)
    with pytest.raises(UserError, match=r'row 1 has an image with the key "max_pixels"'):
        source(configure(folder, tmp_path, [{"prompt": "a", "images": [{"image": "1.png", "max_pixels": 64}]}]))


def test_an_image_whose_exif_is_nonsense_is_used_as_it_is_stored():
    image, file = images.decoded(ONE), io.BytesIO()
    image.save(file, "PNG", exif=b"Exif\0\0nonsense")
    for found in (images.decoded(file.getvalue()), images.decoded(images.encoded(images.upright(file.getvalue())))):
        assert found.tobytes() == image.tobytes()
