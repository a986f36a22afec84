"""A tiny random Qwen3.5 that can see, pictures for it, and what transformers makes of both."""

import base64
import functools
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_checkpoint

TOKENS = {"<|vision_start|>": 381, "<|vision_end|>": 382, "<|image_pad|>": 383}
PLACEHOLDER = TOKENS["<|image_pad|>"]
PROCESSOR = {
    "patch_size": 2,
    "merge_size": 2,
    "size": {"shortest_edge": 64, "longest_edge": 16 * 300},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.2, 0.25],
}
_TEXT = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "max_position_embeddings": 2048,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
_VISION = {
    "depth": 3,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "num_position_embeddings": 16,
    "out_hidden_size": 64,
    "patch_size": 2,
}


def save_seeing_qwen(folder, text=(), vision=(), dtype=torch.float32):
    """`text` and `vision` override the settings of its two parts."""
    transformers = pytest.importorskip("transformers", minversion="5.26")
    write_checkpoint(folder, vocab_size=381)  # for its tokenizer
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.backend_tokenizer.add_special_tokens(list(TOKENS))
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))

    start, end, image = TOKENS.values()
    config = transformers.Qwen3_5Config(
        text_config=_TEXT | dict(text),
        vision_config=_VISION | dict(vision),
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    for weight in model.requires_grad_(False).parameters():
        weight.normal_(0, 0.3 if weight.ndim == 1 else weight[0].numel() ** -0.5)
    for block in model.model.visual.blocks:  # sharp attention, so that the patches' places matter
        block.norm1.weight += 1.5
    model.to(dtype).save_pretrained(folder, save_original_format=False)
    return folder


def without_tower(folder):
    tensors = load_file(folder / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if ".visual." not in name}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def noise(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), "uint8")
    )


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return base64.b64encode(file.getvalue()).decode()


def part(image):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(image)}"}}


def user(*content):
    """A message of texts and images."""
    parts = [{"type": "text", "text": c} if isinstance(c, str) else part(c) for c in content]
    return {"role": "user", "content": parts}


@functools.cache
def _reference(folder, dtype):
    import transformers

    model = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(
        folder, dtype=dtype, use_kernels=False
    )
    return model, transformers.Qwen2VLImageProcessorPil(**PROCESSOR)


def _resized(image):
    """As by transformers' default processor, which needs torchvision. This is what that calls."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    size = smart_resize(image.height, image.width, 4, *PROCESSOR["size"].values())
    pixels = torch.tensor(np.asarray(image)).permute(2, 0, 1)[None]
    return torch.nn.functional.interpolate(pixels, size, mode="bicubic", antialias=True)[0]


@torch.no_grad()
def reference_logprobs(folder, tokens, images, dtype=torch.float32):
    """Of each token after the first."""
    model, processor = _reference(folder, dtype)
    ids = torch.tensor([tokens])
    pixels = processor(images=[_resized(image) for image in images], return_tensors="pt")
    logits = model(input_ids=ids, mm_token_type_ids=(ids == PLACEHOLDER).int(), **pixels).logits[0]
    return logits.float().log_softmax(1)[range(len(tokens) - 1), tokens[1:]].tolist()


def recorded_chats(folder):
    """Each case of a checkpoint's expected_images.json, with its chat's messages."""
    for case in json.loads((folder / "expected_images.json").read_text()):
        content = [
            each.get("text") or Image.open(folder / each["image"]) for each in case["content"]
        ]
        yield case, [user(*content)]
