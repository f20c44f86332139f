"""Which checkpoints make a release, and what their weights load as."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from scripts.benchmarks.models.checkpoints import save_quantised
from spellproof.audit.calibration import shipped_calibration
from spellproof.audit.reference import Reference
from spellproof.host.weights import load_model, text_settings
from spellproof.miner.joining import serve_line
from spellproof.miner.settings import MinerSettings
from spellproof.protocol.faults import SetupError
from spellproof.protocol.release import Quantisation
from tests.miner.tiny import tiny_model
from tests.models.built import ARCHITECTURES, edit_config, save, wrapper

FP8 = {"num_bits": 8, "type": "float", "strategy": "channel", "dynamic": False}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group"}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}


def compressed(*groups, **more):
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    stated = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    return stated | {"config_groups": named} | more


def loaded(checkpoint):
    return load_model(checkpoint.folder, torch.bfloat16, torch.device("cpu"))


def rewrite(checkpoint, change):
    path = checkpoint.folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def worst_error(model, original) -> float:
    pairs = zip(model.parameters(), original.parameters(), strict=True)
    return max(float((ours - true).float().norm() / true.float().norm()) for ours, true in pairs)


@pytest.fixture
def dense(tmp_path):
    return save(ARCHITECTURES["dense"](), tmp_path / "dense")


def test_an_unquantised_release_keeps_its_id_and_a_declared_cache_changes_it(checkpoint, release):
    assert shipped_calibration(release).release == release.id
    assert checkpoint.release(kv_cache="fp8").id != release.id


@pytest.mark.parametrize(
    ("preset", "weights", "activations", "error"),
    [
        ("FP8_DYNAMIC", "fp8", "fp8", 0.027),
        ("W8A8", "int8", "int8", 0.007),
        ("W4A16", "int4", None, 0.11),
        ("W4A16_ASYM", "int4", None, 0.10),
    ],
)
def test_compressed_weights_load_as_the_originals_but_for_their_rounding(
    preset, weights, activations, error, dense, tmp_path
):
    checkpoint = save_quantised(dense, tmp_path / "small", preset)
    declared = Quantisation(weights=weights, activations=activations)
    assert checkpoint.release().quantisation == declared
    assert worst_error(loaded(checkpoint), loaded(dense)) == pytest.approx(error, rel=0.25)


@pytest.mark.parametrize("architecture", ["dense", "mixture of experts"])
def test_fp8_weights_are_multiplied_by_the_scale_of_their_block(architecture, tmp_path):
    def quantise(tensors):
        for name in [name for name in tensors if "layers" in name and tensors[name].dim() == 2]:
            if not name.endswith("gate.weight"):
                scales = 0.001 + 0.01 * torch.rand([size // 8 for size in tensors[name].shape])
                each = scales.repeat_interleave(8, 0).repeat_interleave(8, 1)
                tensors[name] = (tensors[name] / each).clamp(-448, 448).to(torch.float8_e4m3fn)
                tensors[f"{name}_scale_inv"] = scales

    original = ARCHITECTURES[architecture]()
    rewrite(checkpoint := save(original, tmp_path), quantise)
    edit_config(checkpoint, quantization_config=BLOCK_FP8)
    assert str(checkpoint.release().quantisation) == "fp8 weights, fp8 activations"
    assert 0.02 < worst_error(loaded(checkpoint), original) < 0.04


def test_mxfp4_experts_are_unpacked(tmp_path):
    def pack(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            # The codes 2 and 13 are 1 and -3, and a scale of 125 is a quarter.
            tensors[f"{name}_blocks"] = torch.full((*groups, 16), 0xD2, dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.full(groups, 125, dtype=torch.uint8)

    model = tiny_model("gpt_oss", num_local_experts=4, intermediate_size=32)
    rewrite(checkpoint := save(model, tmp_path), pack)
    edit_config(checkpoint, quantization_config={"quant_method": "mxfp4"})
    assert str(checkpoint.release(activations="fp8").quantisation) == "fp4 weights, fp8 activations"
    weights = loaded(checkpoint).model.layers[0].mlp.experts.down_proj
    assert weights[0, :4, 0].tolist() == [0.25, -0.75, 0.25, -0.75]


@pytest.mark.parametrize(
    ("stated", "reason"),
    [
        ({"quant_method": "gptq"}, "quantised by gptq.*compressed-tensors copy"),
        ({"load_in_4bit": True}, "an unnamed method"),
        ("fp8", "malformed"),
        (compressed(), "malformed"),
        (BLOCK_FP8 | {"activation_scheme": "static"}, "activations have stored scales"),
        (BLOCK_FP8 | {"weight_block_size": None}, "not scaled by block"),
        (compressed({"weights": FP8, "input_activations": FP8}), "activations have stored scales"),
        (compressed({"weights": FP8}, kv_cache_scheme=FP8), "KV cache has stored scales"),
        (compressed({"weights": FP8}, {"weights": INT4}), "several schemes"),
        (compressed({"weights": INT4 | {"actorder": "group"}}), "reordered"),
        (compressed({"weights": INT4, "input_activations": INT4}), "activations are int4"),
        (compressed({"weights": INT4 | {"num_bits": 2}}), "weights are int2"),
        (compressed({"weights": INT4}, transform_config={"config_groups": {}}), "rotated"),
    ],
)
def test_a_format_that_cannot_be_audited_is_refused_with_the_reason(stated, reason, dense):
    with pytest.raises(SetupError, match=f"cannot be audited: .*{reason}"):
        edit_config(dense, quantization_config=stated).release()


def test_a_part_of_a_weight_that_the_loader_would_ignore_is_refused(dense, tmp_path):
    checkpoint = save_quantised(dense, tmp_path / "small", "W4A16")
    order = {"model.layers.0.mlp.up_proj.weight_g_idx": torch.zeros(128, dtype=torch.int32)}
    rewrite(checkpoint, lambda tensors: tensors.update(order))
    with pytest.raises(SetupError, match=r"does not read .*weight_g_idx"):
        loaded(checkpoint)


def test_rounding_that_no_engine_does_or_the_reference_cannot_do_is_refused(dense, tmp_path):
    with pytest.raises(SetupError, match="is not quantised"):
        dense.release(activations="fp8")
    with pytest.raises(SetupError, match="caches a latent"):
        edit_config(dense, kv_lora_rank=8).release(kv_cache="fp8")
    inline = save(tiny_model("bloom"), tmp_path / "bloom")
    with pytest.raises(SetupError, match="cannot round the KV cache of bloom"):
        Reference.load(inline.folder, inline.release(kv_cache="fp8"), "bfloat16")


def test_a_wrapper_takes_the_sizes_that_it_leaves_out_from_transformers(tmp_path):
    checkpoint = save(wrapper(), tmp_path)
    text = checkpoint.json("config.json")["text_config"]
    del text["max_position_embeddings"]
    with pytest.raises(SetupError, match="spellproof-validator release"):
        edit_config(checkpoint, text_config=text).release()
    assert checkpoint.release(defaults=text_settings(tmp_path)).context_length == 2048


def test_vllm_is_told_the_declared_cache_and_to_leave_a_wrappers_vision_out(dense, tmp_path):
    def flags(checkpoint, **declared):
        release = checkpoint.release(**declared)
        return serve_line("http://127.0.0.1:1", checkpoint, release, MinerSettings())

    assert "--kv-cache-dtype auto" in flags(dense)
    assert "--kv-cache-dtype fp8" in flags(dense, kv_cache="fp8")
    assert "--language-model-only" not in flags(dense)
    assert "--language-model-only" in flags(save(wrapper(), tmp_path / "wrapper"))
