"""Tiny vision models with random weights, images for them, and what `transformers` alone makes of both."""

from io import BytesIO

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    Qwen2VLImageProcessorPil,
)

from tests.models import real_template, tiny_tokenizer
from trees.images import Picture
from trees.model_folder import ModelFolder

TILE = 32
TILES = ["<fake_token_around_image>", "<global-img>", *(f"<row_{r}_col_{c}>" for r in "123" for c in "123")]
TEXT = {"vocab_size": 420, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "head_dim": 16}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": None}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4, "initializer_range": 0.1}


def file_of(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def picture(seed, width=24, height=30):
    return Picture.of(file_of(Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))))


def save_vision_model(folder, kind):
    if kind == "idefics3":
        special = ["<image>", "<end_of_utterance>", *TILES]
        tokenizer = tiny_tokenizer(real_template("smolvlm"), special, "<end_of_utterance>", markup=())
        images = Idefics3ImageProcessorPil(size={"longest_edge": 3 * TILE}, max_image_size={"longest_edge": TILE})
        Idefics3Processor(images, tokenizer, 4, tokenizer.chat_template).save_pretrained(folder)
        tower = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": TILE}
        config = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": tower, "scale_factor": 4}
    else:
        special = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
        tokenizer = tiny_tokenizer(real_template("qwen3_vl"), special)
        tokenizer.save_pretrained(folder)
        Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 2000}).save_pretrained(folder)
        tower = TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
        text = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32} if "moe" in kind else {}
        config = {"text_config": text, "vision_config": tower | {"deepstack_visual_indexes": [0, 1]}}
        config |= {"tie_word_embeddings": "moe" not in kind}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, image_token_id=tokenizer.convert_tokens_to_ids(special[0]), **config)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return ModelFolder(folder, 2048, "float32")


def plain_inputs(model, ids, pictures):
    """The pixels of every image, from the model's own processor. One that fits a tile is not enlarged beyond it."""
    images = [Image.open(BytesIO(one.data)) for one in pictures]
    if not images:
        return {}
    if model.config.model_type != "idefics3":
        inputs = Qwen2VLImageProcessorPil.from_pretrained(model.name_or_path)(images, return_tensors="pt")
        return dict(inputs, mm_token_type_ids=(ids == model.config.image_token_id).int())
    processor = Idefics3ImageProcessorPil.from_pretrained(model.name_or_path)
    tile = processor.max_image_size["longest_edge"]
    sizes = [{"longest_edge": -(-max(image.size) // tile) * tile} for image in images]
    tiles = [processor(image, size=size, return_tensors="pt") for image, size in zip(images, sizes, strict=True)]
    return {"pixel_values": torch.cat([one.pixel_values for one in tiles], 1)}


def plain_logprobs(model, prompt, output, pictures, temperature=1.0):
    ids = torch.tensor([[*map(int, prompt), *map(int, output)]])
    logits = model(input_ids=ids, **plain_inputs(model, ids, pictures)).logits[0, len(prompt) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
