"""Random quantized matrices, and their values worked out apart from the code under test."""

import dataclasses
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from plait.layers.kernels.quant.format import E4M3, Format, QuantizedWeight, pack
from plait.layers.kernels.quant.pairs import suits_pairs
from plait.layers.runtime import Runtime
from plait.model.config import Config
from plait.model.loading.index import list_weights
from plait.model.loading.loaders import SafetensorsLoader
from plait.model.loading.quant_loader import QuantizedLoader
from plait.model.loading.source import ModelSource
from plait.model.registry import family_of
from plait.options import EngineOptions

FIXTURES = Path(__file__).parents[1] / "fixtures" / "quantized"
KINDS = ("fp8", "fp8-block", "w4a16", "w4a16-asym", "nvfp4")


def random_packed(kind, *shape, device="cpu", group=32, seed=0):
    """A `QuantizedWeight` that uses every code, and its float64 values, whose rows have a norm of
    about 1.
    """
    generator = torch.Generator(device).manual_seed(seed)
    *lines, columns = shape
    group = 16 if kind == "nvfp4" else group

    def uniform(size, low, high):
        return torch.empty(*lines, size, device=device).uniform_(low, high, generator=generator)

    def spread(values):
        return values.float().double().repeat_interleave(group, -1)

    if kind.startswith("fp8"):
        codes = (uniform(columns, -1, 1) ** 5 * 448).to(E4M3)
        scales = (
            uniform(columns // group if kind == "fp8-block" else 1, 0.5, 1.5) / 135 / columns**0.5
        )
        if kind == "fp8":
            return QuantizedWeight(
                Format.FP8, codes, row_scales=scales
            ), codes.float().double() * scales
        return QuantizedWeight(
            Format.FP8, codes, scales, group=group
        ), codes.float().double() * spread(scales)
    codes = uniform(columns, 0, 16).long().clamp(max=15)
    words = (
        (codes.unflatten(-1, (-1, 8)) * 16 ** torch.arange(8, device=device))
        .sum(-1)
        .to(torch.int32)
    )
    if kind == "nvfp4":
        scales, row_scales = (
            uniform(columns // 16, 0, 448).to(E4M3),
            uniform(1, 0.5, 1.5) / 750 / columns**0.5,
        )
        exponent, half = codes % 8 // 2, (codes % 2).double() / 2
        values = torch.where(exponent == 0, half, (1 + half) * 2.0 ** (exponent - 1)) * (
            1 - codes // 8 * 2
        )
        return QuantizedWeight(Format.NVFP4, words, scales, None, row_scales, 16), values * spread(
            scales
        ) * row_scales
    # AutoRound's scales have signs.
    scales = (uniform(columns // group, -1, 1) / 3 / columns**0.5).half()
    zeros = uniform(columns // group, 0, 16).to(torch.uint8) if kind == "w4a16-asym" else None
    values = (codes - (8 if zeros is None else spread(zeros))) * spread(scales)
    return QuantizedWeight(Format.W4A16, words, scales, zeros, group=group), values


def dequantized_copy(folder, target):
    """The same model as a plain float32 checkpoint, which the float64 reference can read."""
    source, cpu, tensors = ModelSource.open(EngineOptions(str(folder))), torch.device("cpu"), {}
    config = Config(source.config)
    stored = list_weights(source.weight_files(), family_of(config).rename).tensors

    class Recorder(QuantizedLoader):
        def tensor(self, name, shape, **options):
            tensors[name] = super().tensor(name, shape)
            return super().tensor(name, shape, **options)

        def matrix(self, name, shape, **options):
            whole = super().matrix(name, shape)
            tensors[name] = (
                whole.dequantize(torch.float32) if isinstance(whole, QuantizedWeight) else whole
            )
            return super().matrix(name, shape, **options)

    inner = SafetensorsLoader(Runtime(cpu, torch.float32, 64), stored)
    family_of(config).build(config, Recorder(inner, cpu, None, stored, source.quantization))
    save_file(tensors, target / "model.safetensors")
    plain = {key: value for key, value in source.config.items() if key != "quantization_config"}
    (target / "config.json").write_text(json.dumps(plain))
    return target


def quantize_checkpoint(folder, format):
    """Rounds the matrices of a `write_checkpoint` folder, in place, into the layouts of
    compressed-tensors.
    """
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        packed = pack(tensors.pop(name), format)
        if format == Format.FP8:
            parts = {"": packed.codes, "_scale": packed.row_scales}
        elif format == Format.W4A16:
            parts = {"_packed": packed.codes, "_scale": packed.scales}
        else:
            codes = packed.codes.view(torch.uint8)
            parts = {
                "_packed": codes,
                "_scale": packed.scales,
                "_global_scale": 1 / packed.row_scales.amax(0),
            }
            parts["_scale"] = (
                packed.scales.float() * packed.row_scales * parts["_global_scale"]
            ).to(E4M3)
        tensors |= {name + ending: part.contiguous() for ending, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    layout, kind, bits = {
        Format.FP8: ("float-quantized", "float", 8),
        Format.W4A16: ("pack-quantized", "int", 4),
        Format.NVFP4: ("nvfp4-pack-quantized", "float", 4),
    }[format]
    groups = {"all": {"weights": {"type": kind, "num_bits": bits, "group_size": 128}}}
    settings = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def paired_weights(kind, *shape, device, group=64, seed=0):
    """Weights that `suits_pairs`, and the values that they are decoded to."""
    weights, exact = random_packed(kind, *shape, device=device, group=group, seed=seed)
    if kind == "w4a16":
        weights = dataclasses.replace(weights, scales=weights.scales.bfloat16())
        exact = weights.dequantize(torch.bfloat16).double()
    assert suits_pairs(weights)
    return weights, exact
