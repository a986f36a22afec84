"""Other weights for a tiny checkpoint."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from plait.model.update.incoming import Incoming
from tests.support.checkpoints import write_checkpoint


def weights_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def trained(tensors, seed=1):
    """Each element is changed by about a fifth."""
    random = torch.Generator().manual_seed(seed)
    return {
        name: (each * (1 + 0.2 * torch.randn(each.shape, generator=random))).to(each.dtype)
        for name, each in tensors.items()
    }


def copy_with(folder, target, tensors):
    """A copy of a checkpoint, in which `tensors` replace those of their names."""
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("model*.safetensors*"))
    save_file(weights_in(folder) | tensors, target / "model.safetensors")
    return target


def old_and_new(root, kind="dense"):
    """A tiny checkpoint, and a copy with all its weights changed."""
    old = write_checkpoint(root / "old", kind)
    return old, copy_with(old, root / "new", trained(weights_in(old)))


def offer(tensors):
    return [Incoming.of(name, tensor) for name, tensor in tensors.items()]


def write_adapter(folder, base, names, seed=0):
    """A LoRA adapter of rank 2 and scale 3 for these matrices. Returns them with it merged."""
    random, weights = torch.Generator().manual_seed(seed), weights_in(base)
    factors, merged = {}, {}
    for name in names:
        outputs, inputs = weights[name].shape
        a, b = (0.1 * torch.randn(size, generator=random) for size in ((2, inputs), (outputs, 2)))
        module = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        merged[name] = weights[name] + 3 * b @ a
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(factors, folder / "adapter_model.safetensors")
    return merged
