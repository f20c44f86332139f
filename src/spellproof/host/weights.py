"""Loads a checkpoint into torch: from safetensors only, and never with remote code.

Quantised weights are dequantised as they load, so the rest of the project sees a plain model.
"""

import contextlib
import ctypes
import logging
import os
import platform
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import psutil
import torch
import transformers
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from spellproof.host.footprint import Footprint
from spellproof.protocol.faults import SetupError

log = logging.getLogger(__name__)

# On a CPU, torch keeps a compiled kernel for each shape that it has met, by default 1,024 in each
# of two caches. Every prompt length is a new shape, so a daemon would grow by gigabytes.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "128")

# On some GPUs torch prefers cuDNN's attention, which compiles anew for each shape too. It is also
# reported to corrupt padded batches with few key heads, and that would convict an honest miner.
torch.backends.cuda.enable_cudnn_sdp(False)

# glibc hands large blocks back to the kernel as they are freed, so each step would fault its logits
# in afresh, which is a fifth of its time. With these it reuses blocks of up to 32 MiB.
if platform.libc_ver()[0] == "glibc":
    _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)

# Of a GPU's free memory, or of all the host's. The rest is for fragmentation and other programs.
_USABLE_SHARE = 0.9

# The ends of the names of tensors without which a quantised weight means something else.
_QUANTISED_PARTS = ("_scale", "_scale_inv", "_zero_point", "_g_idx", "_packed", "_scales")

# A GPU's number, or "cpu".
Place = int | str


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_model(folder: Path, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    model: Any = _load(folder, dtype)
    return cast(PreTrainedModel, model.to(device))


def load_spread(folder: Path, dtype: torch.dtype, tokens: int) -> PreTrainedModel:
    """On the best device if it fits there, with room for a pass over `tokens`. Otherwise its layers
    fill the GPUs, then the host's memory, and then a temporary folder."""
    with _loading(folder), torch.device("meta"):
        config = _config(folder)
        footprint = Footprint.of(_auto_class(config).from_config(config, dtype=dtype))
    # Few transcripts fill the context, so no device gives more than half of itself to one.
    room = {
        place: size - min(footprint.working(tokens), size // 2)
        for place, size in usable_memory().items()
    }
    if footprint.weights <= next(iter(room.values())):
        return load_model(folder, dtype, best_device())
    overflow = tempfile.mkdtemp(prefix="spellproof-weights-")
    try:
        model = _load(folder, dtype, device_map="auto", max_memory=room, offload_folder=overflow)
    except BaseException:
        shutil.rmtree(overflow)
        raise
    weakref.finalize(model, shutil.rmtree, overflow, ignore_errors=True)
    if model.device.type == "meta":
        raise SetupError(f"there is no room for even the embeddings of the model in {folder}")
    places = dict.fromkeys(map(str, getattr(model, "hf_device_map", {}).values()))
    log.info("the weights are spread over: %s", ", ".join(places) or model.device)
    return model


def usable_memory() -> dict[Place, int]:
    """In bytes, the best device first."""
    gpus = range(torch.cuda.device_count())
    sizes: dict[Place, int] = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}
    sizes["cpu"] = psutil.virtual_memory().total
    return {place: int(size * _USABLE_SHARE) for place, size in sizes.items()}


def text_settings(folder: Path) -> dict[str, Any]:
    """The text model's settings, with the defaults that config.json may leave out."""
    with _loading(folder):
        return dict(_config(folder).get_text_config().to_dict())


def _load(folder: Path, dtype: torch.dtype, **placement: Any) -> PreTrainedModel:
    transformers.logging.disable_progress_bar()
    with _loading(folder):
        config = _config(folder)
        quantised = False
        for part in (config, config.get_text_config()):
            if stated := getattr(part, "quantization_config", None):
                part.quantization_config, quantised = stated | {"dequantize": True}, True
        model, report = _auto_class(config).from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **placement,
        )
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers, different in every process.
        raise SetupError(f"the weights in {folder} lack {len(missing)} tensors: {missing[0]}, ...")
    unread = sorted(key for key in report["unexpected_keys"] if key.endswith(_QUANTISED_PARTS))
    if quantised and unread:
        raise SetupError(f"cannot dequantise {folder}: transformers does not read {unread[0]}")
    _make_plain(model)
    return cast(PreTrainedModel, model.eval().requires_grad_(False))


def _make_plain(model: Any) -> None:
    """Some versions of transformers leave a dequantised layer its scales, and a forward pass that
    rounds its inputs. The reference must be able to run without that."""
    if layers := [each for each in model.modules() if hasattr(each, "quantization_scheme")]:
        from compressed_tensors.quantization import QuantizationMetadata

        for layer in layers:
            QuantizationMetadata.clear_quantization(layer)


def _config(folder: Path) -> Any:
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _auto_class(config: Any) -> Any:
    """A multimodal wrapper that has no class for text alone is loaded whole."""
    is_wrapper = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_wrapper &= type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM


@contextlib.contextmanager
def _loading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise SetupError(f"cannot load the model in {folder}: {error}") from None
