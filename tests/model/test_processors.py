"""The model's own processor, without torchvision."""

import io
import json
import shutil

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from flatgrpo.errors import UserError
from flatgrpo.model.vision import load_processor, processor_files

import pictured

IMAGES = (pictured.picture(0), pictured.picture(1, (16, 32)))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: str(pictured.save(family, tmp_path_factory.mktemp(family))) for family in pictured.FAMILIES}


@pytest.mark.parametrize("family", pictured.FAMILIES)
def test_the_inputs_are_the_processors_own_up_to_the_last_image(folders, family):
    processor, image = load_processor(folders[family], {}), pictured.FAMILIES[family]["image"]
    pictures = [[Image.open(io.BytesIO(file)) for file in IMAGES]]
    text = f"a{image}{image}b c"
    own = dict(processor.hf(text=[text], images=pictures, add_special_tokens=False, return_tensors="pt"))
    ids = processor.expand(text, IMAGES)
    assert ids == own["input_ids"][0].tolist()
    inputs = processor.inputs([*ids, pictured.PLACEHOLDER, 5], IMAGES)
    length = len(ids) - ids[::-1].index(pictured.PLACEHOLDER) + 1
    assert inputs.keys() == own.keys() - {"attention_mask"}
    for name, tensor in inputs.items():
        assert torch.equal(tensor, own[name][:, :length] if name.endswith("_ids") else own[name])

    model = AutoModelForImageTextToText.from_pretrained(folders[family])
    other = processor.inputs(ids, (pictured.picture(2), IMAGES[1]))
    assert (model(**inputs).logits - model(**other).logits)[0, -1].abs().max() > 0.01


@pytest.mark.parametrize(
    ("family", "kwargs"),
    [
        ("qwen3_vl", {"max_pixels": 128}),
        ("idefics3", {"do_image_splitting": False}),
        ("mistral3", {"size": {"longest_edge": 16}}),
        ("gemma3", {"image_seq_length": 1}),
    ],
)
def test_tokens_made_with_other_settings_are_refused_and_saved_files_keep_the_settings(
    folders, tmp_path, family, kwargs
):
    usual, small = load_processor(folders[family], {}), load_processor(folders[family], kwargs)
    text = pictured.FAMILIES[family]["image"] + "a"
    long, short = (processor.expand(text, IMAGES[:1]) for processor in (usual, small))
    assert len(short) < len(long)
    for processor, ids in [(usual, short), (small, long), (usual, [3, 4])]:
        with pytest.raises(UserError, match=r"do not fit the images.*model\.processor_kwargs"):
            processor.inputs(ids, IMAGES[:1])

    for name, content in processor_files(str(pictured.save(family, tmp_path)), kwargs).items():
        (tmp_path / name).write_bytes(content)
    assert load_processor(str(tmp_path), {}).expand(text, IMAGES[:1]) == short


def placeholders(folder, kwargs, size):
    processor = load_processor(str(folder), kwargs)
    return processor.expand(processor.marker + "a", [pictured.picture(0, size)]).count(pictured.PLACEHOLDER)


def copied(folder, target, kwargs, **by_hand):
    shutil.copytree(folder, target)
    for name, content in processor_files(str(folder), kwargs).items():
        (target / name).write_text(json.dumps(json.loads(content) | (by_hand if name.startswith("pre") else {})))
    return target


def test_a_setting_that_the_processor_overrules_counts_in_our_files_and_not_in_others(folders, tmp_path):
    kwargs = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
    ours = copied(folders["gemma3"], tmp_path / "ours", kwargs)
    again = copied(ours, tmp_path / "again", {"pan_and_scan_max_num_crops": 2})
    others = copied(folders["gemma3"], tmp_path / "others", {}, **kwargs)
    assert [placeholders(folder, {}, (96, 24)) // 4 for folder in (ours, again, others)] == [1 + 4, 1 + 2, 1]


def test_size_goes_before_the_pixel_limits_of_a_file(folders, tmp_path):
    limited = copied(folders["qwen3_5"], tmp_path / "limited", {}, min_pixels=64, max_pixels=256)
    kwargs = {"size": {"shortest_edge": 64, "longest_edge": 4096}}
    cases = [(limited, {}), (limited, kwargs), (copied(limited, tmp_path / "saved", kwargs), {})]
    assert [placeholders(*case, (64, 64)) for case in cases] == [256 // 64, 4096 // 64, 4096 // 64]


def test_an_unknown_setting_is_refused(folders):
    with pytest.raises(UserError, match=r"no key max_pixel\. .*max_pixels"):
        load_processor(folders["qwen3_5"], {"max_pixel": 64})


def test_the_files_of_the_video_part_are_copied(folders, tmp_path):
    video = processor_files(folders["qwen3_5"], {})["video_preprocessor_config.json"]
    assert json.loads(video) == {"video_processor_type": "Qwen3VLVideoProcessor"}
    assert processor_files(str(tmp_path), {}) == {}
