"""Loads a checkpoint into torch: from safetensors only, and never with remote code."""

import ctypes
import os
import platform
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, PreTrainedModel

from spellproof.protocol.faults import SetupError

# On a CPU, torch keeps a compiled kernel for each shape that it has met, by default 1,024 in each
# of two caches. Every prompt length is a new shape, so a daemon would grow by gigabytes.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "128")

# glibc hands large blocks back to the kernel as they are freed, so each step would fault its logits
# in afresh, which is a fifth of its time. With these it reuses blocks of up to 32 MiB.
if platform.libc_ver()[0] == "glibc":
    _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_model(folder: Path, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    transformers.logging.disable_progress_bar()
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise SetupError(f"cannot load the model in {folder}: {error}") from None
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers, different in every process.
        raise SetupError(f"the weights in {folder} lack {len(missing)} tensors: {missing[0]}, ...")
    return cast(PreTrainedModel, model.to(device).eval().requires_grad_(False))
