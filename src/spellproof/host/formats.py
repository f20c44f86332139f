"""The quantised formats that can be audited, told from a checkpoint's `quantization_config`.

A format is taken only if transformers turns it into plain weights, and if all that an engine rounds
beyond them can be simulated. Anything else would put honest miners outside the noise floor.
"""

from typing import Any, get_args

from spellproof.protocol.release import Activations, Quantisation, Weights

_CONVERT = "use a compressed-tensors copy of the model, such as llm-compressor makes"
_STATIC = (
    "its activations have stored scales, and the reference cannot clip them as an engine would; "
    "use a checkpoint with dynamic scales"
)


class UnauditableError(ValueError):
    """Its message is the reason."""


def quantisation_of(stated: Any) -> Quantisation:
    if stated is None:
        return Quantisation()
    try:
        match method := stated.get("quant_method"):
            case "compressed-tensors":
                return _compressed_tensors(stated)
            case "fp8":
                return _block_fp8(stated)
            case "mxfp4":
                return Quantisation(weights="fp4")
    except (AttributeError, IndexError, KeyError, TypeError):
        raise UnauditableError("its quantization_config is malformed") from None
    raise UnauditableError(
        f"it is quantised by {method or 'an unnamed method'}, which transformers cannot turn into "
        f"plain weights without that method's own kernels; {_CONVERT}"
    )


def _block_fp8(stated: dict[str, Any]) -> Quantisation:
    if stated.get("activation_scheme", "dynamic") != "dynamic":
        raise UnauditableError(_STATIC)
    if not stated.get("weight_block_size"):
        raise UnauditableError(f"its FP8 weights are not scaled by block; {_CONVERT}")
    return Quantisation(weights="fp8", activations="fp8")


def _compressed_tensors(stated: dict[str, Any]) -> Quantisation:
    if stated.get("kv_cache_scheme"):
        raise UnauditableError(
            "its KV cache has stored scales, and the reference cannot clip it as an engine would; "
            "use a checkpoint without them, and declare --kv-cache fp8"
        )
    for key, what in (("sparsity_config", "sparse"), ("transform_config", "rotated")):
        if stated.get(key):
            raise UnauditableError(f"its weights are {what}, which the reference cannot undo")
    if stated.get("quantization_status") != "compressed":
        raise UnauditableError("it was saved before its weights were compressed")
    groups = list(stated["config_groups"].values())
    kinds = ("weights", "input_activations", "output_activations")
    weights, inputs, outputs = scheme = [groups[0].get(kind) for kind in kinds]
    if any([group.get(kind) for kind in kinds] != scheme for group in groups):
        raise UnauditableError("it mixes several schemes, and the reference reads only one")
    if outputs:
        raise UnauditableError("it rounds its layers' outputs, which the floor does not cover")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise UnauditableError("its groups are reordered (actorder), which the reference ignores")
    if inputs and inputs.get("dynamic") is False:
        raise UnauditableError(_STATIC)
    if inputs and inputs["type"] == "int" and inputs.get("strategy") == "tensor":
        raise UnauditableError("its activations share one scale with other callers' tokens")
    return Quantisation(
        weights=_number_type(weights, "weights", Weights),
        activations=_number_type(inputs, "activations", Activations) if inputs else None,
    )


def _number_type(stated: dict[str, Any], what: str, covered: Any) -> Any:
    name = f"{'fp' if stated['type'] == 'float' else stated['type']}{stated['num_bits']}"
    if name not in get_args(covered):
        raise UnauditableError(
            f"its {what} are {name}, and the audit covers {', '.join(get_args(covered))}"
        )
    return name
