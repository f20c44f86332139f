"""Saves checkpoints as their publishers would."""

import shutil
from pathlib import Path

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams

from spellproof.host.checkpoint import Checkpoint
from spellproof.host.weights import load_model


def save_quantised(source: Checkpoint, folder: Path, preset: str, *, weights_only=False):
    """Round to nearest, by one of compressed-tensors' schemes, such as FP8_DYNAMIC or W4A16."""
    model = load_model(source.folder, torch.bfloat16, torch.device("cpu"))
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if weights_only:
        scheme.input_activations = None
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1))
            scale, zero = calculate_qparams(*groups.aminmax(dim=2), scheme.weights)
            layer.weight_scale.data.copy_(scale)
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    for file in source.folder.glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    return Checkpoint.fetch(str(folder), weights=True)
