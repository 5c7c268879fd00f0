"""Tiny real architectures that take images, with their processors' files, and pictures for them."""

import io
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from flatgrpo.model import vision

import tiny

# Like the templates of LLaVA and SmolVLM, it reads nothing but a list of parts.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
    "{{ eos_token if m.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
FIRST = tiny.VOCAB  # the id of a family's first token, which is its placeholder
PLACEHOLDER = FIRST
TEXT = tiny.COMMON | tiny.SHAPE
TOWER = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.3)
TOWER |= dict(image_size=16, patch_size=4)
QWEN_TOWER = dict(depth=2, hidden_size=16, intermediate_size=24, num_heads=2, out_hidden_size=32, patch_size=4)
QWEN_TOWER |= dict(initializer_range=0.3)


def _qwen(processor, text, tower, **rope):
    rope = dict(rope_type="default", rope_theta=100.0, mrope_section=[2, 1, 1]) | rope
    ids = dict(image_token_id=FIRST, video_token_id=FIRST + 1)
    ids |= dict(vision_start_token_id=FIRST + 2, vision_end_token_id=FIRST + 3)
    size = dict(shortest_edge=64, longest_edge=1024)
    return dict(
        tokens=["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
        image="<|vision_start|><|image_pad|><|vision_end|>",
        config=ids | dict(text_config=text | dict(rope_parameters=rope), vision_config=QWEN_TOWER | tower),
        processor=dict(processor_class=processor),
        images=dict(image_processor_type="Qwen2VLImageProcessor", patch_size=4, merge_size=2, size=size),
        video=dict(video_processor_type=processor.replace("_5_", "").replace("Processor", "VideoProcessor")),
    )


HYBRID = dict(layer_types=["linear_attention", "full_attention"], head_dim=16, linear_conv_kernel_dim=4)
HYBRID |= dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4)
FAMILIES = {
    "qwen3_5": _qwen(
        "Qwen3VLProcessor", HYBRID, dict(num_position_embeddings=16), mrope_interleaved=True, partial_rotary_factor=0.5
    ),
    "qwen2_5_vl": _qwen("Qwen2_5_VLProcessor", {}, dict(window_size=16, fullatt_block_indexes=[1])),
    "qwen3_vl": _qwen(
        "Qwen3VLProcessor",
        dict(head_dim=8),
        dict(num_position_embeddings=16, deepstack_visual_indexes=[0, 1]),
        mrope_interleaved=True,
    ),
    "llava": dict(
        tokens=["<image>"],
        image="<image>",
        config=dict(
            image_token_index=FIRST,
            image_seq_length=4,
            vision_feature_layer=-1,
            text_config=dict(model_type="llama"),
            vision_config=TOWER | dict(model_type="clip_vision_model", patch_size=8),
        ),
        processor=dict(
            processor_class="LlavaProcessor",
            patch_size=8,
            num_additional_image_tokens=1,
            vision_feature_select_strategy="default",
        ),
        images=dict(
            image_processor_type="CLIPImageProcessor", size=dict(shortest_edge=16), crop_size=dict(height=16, width=16)
        ),
    ),
    "mistral3": dict(
        tokens=["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        image="[IMG]",
        config=dict(
            image_token_index=FIRST,
            tie_word_embeddings=False,
            text_config=dict(model_type="mistral", sliding_window=None),
            vision_config=TOWER | dict(model_type="pixtral", image_size=32, head_dim=8),
        ),
        processor=dict(processor_class="PixtralProcessor", patch_size=4, spatial_merge_size=2),
        images=dict(image_processor_type="PixtralImageProcessor", size=dict(longest_edge=32), patch_size=4),
    ),
    "idefics3": dict(  # SmolVLM. An image is cut into tiles, which come before a small copy of the whole.
        tokens=[
            *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
            *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
        ],
        image="<image>",
        config=dict(
            image_token_id=FIRST,
            pad_token_id=None,
            text_config=dict(model_type="llama"),
            vision_config=TOWER | dict(image_size=8, patch_size=2),
        ),
        processor=dict(processor_class="Idefics3Processor", image_seq_len=4),
        images=dict(
            image_processor_type="Idefics3ImageProcessor",
            size=dict(longest_edge=16),
            max_image_size=dict(longest_edge=8),
        ),
    ),
    "gemma3": dict(  # an image's tokens attend to each other in both directions
        tokens=["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        named=["image_token", "boi_token", "eoi_token"],
        image="<start_of_image>",
        config=dict(
            image_token_index=FIRST,
            boi_token_index=FIRST + 1,
            eoi_token_index=FIRST + 2,
            mm_tokens_per_image=4,
            text_config=dict(head_dim=8, sliding_window=8, layer_types=["sliding_attention", "full_attention"]),
            vision_config=TOWER | dict(vision_use_head=False),
        ),
        processor=dict(processor_class="Gemma3Processor", image_seq_length=4),
        images=dict(image_processor_type="Gemma3ImageProcessor", size=dict(height=16, width=16)),
    ),
}


def save(family, folder):
    folder, spec = Path(folder), FAMILIES[family]
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": spec["tokens"]})
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", spec["image"])
    tokenizer.save_pretrained(folder)
    named = dict(zip(spec.get("named", ()), spec["tokens"], strict=False))
    files = {"tokenizer_config": json.loads((folder / "tokenizer_config.json").read_text()) | named}
    files |= {"processor_config": spec["processor"], "preprocessor_config": spec["images"]}
    files |= {"video_preprocessor_config": spec["video"]} if "video" in spec else {}
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))

    settings = json.loads(json.dumps(spec["config"]))  # a copy, since a config changes what it is given
    settings["text_config"] = TEXT | dict(vocab_size=len(tokenizer)) | settings["text_config"]
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings))
    for parameter in model.parameters():
        if parameter.ndim == 2 and parameter.std() < 0.1:  # some projectors start small, or at zero
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return folder


def picture(seed, size=(24, 16)):
    """A PNG file of noise. `size` is the width and the height."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def prompt(folder, images, text="what is it?"):
    """The tokens of a user's message, in which the images come before the text."""
    processor = vision.load_processor(str(folder), {})
    tokenizer, parts = processor.hf.tokenizer, [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
    written = tokenizer.apply_chat_template(
        [{"role": "user", "content": parts}], tokenize=False, add_generation_prompt=True
    )
    if not images:
        return tokenizer.encode(written, add_special_tokens=False)
    return processor.expand(written, images)
