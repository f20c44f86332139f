"""Tiny random checkpoints of each architecture, saved as their publishers save real ones."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText

from spellproof.host.checkpoint import Checkpoint
from tests.miner.tiny import SIZES, tiny_model

WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
VISION = {
    "model_type": "clip_vision_model",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}


def wrapper():
    text = tiny_model()
    settings = {"text_config": SIZES | {"model_type": "llama"}, "vision_config": dict(VISION)}
    config = AutoConfig.for_model("llava", image_token_index=101, **settings)
    model = AutoModelForImageTextToText.from_config(config)
    model.get_decoder().load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    return model


ARCHITECTURES = {
    "dense": lambda: tiny_model(hidden_size=128, intermediate_size=128, head_dim=32),
    "mixture of experts": lambda: tiny_model("mixtral", num_local_experts=8),
    "sliding window": lambda: tiny_model("gemma3_text", **WINDOW),
    "linear attention": lambda: tiny_model("qwen3_5_text", **LINEAR),
    "multimodal wrapper": wrapper,
}


def save(model, folder: Path) -> Checkpoint:
    """With a tokenizer that has one token for each byte."""
    model.to(torch.bfloat16).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: at for at, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return Checkpoint.fetch(str(folder), weights=True)


def edit_config(checkpoint: Checkpoint, **changes) -> Checkpoint:
    config = checkpoint.json("config.json") | changes
    (checkpoint.folder / "config.json").write_text(json.dumps(config))
    return checkpoint
