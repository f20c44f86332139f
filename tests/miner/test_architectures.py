import pytest
import torch

from spellproof.miner import torch_engine
from spellproof.miner.runtime import fused, packed
from tests.miner.tiny import (
    HONEST_RATIO,
    assert_honest,
    collect,
    collect_all,
    engine_for,
    noise_ratio,
    prompt,
    tiny_model,
)
from tests.miner.validator import job

MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
BATCHED = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "sliding_window": 6}),
    ("llama", {"rope_parameters": YARN | {"rope_theta": 1e4}, "tie_word_embeddings": True}),
    ("mistral", {"sliding_window": 6}),
    ("qwen2", MIXED | {"use_sliding_window": True}),
    ("qwen3", MIXED | {"use_sliding_window": True, "head_dim": 16}),
    ("cohere", {}),
    ("gemma", {}),
    ("gemma3_text", MIXED),
    ("glm4", {}),
    ("glm4_moe", EXPERTS | {"n_routed_experts": 4}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("gpt_neox", {}),
    ("granite", {"attention_multiplier": 0.2, "logits_scaling": 2.0}),
    ("mixtral", {"num_local_experts": 4, "sliding_window": 6}),
    ("olmo", {}),
    ("olmo2", {}),
    ("olmoe", EXPERTS | {"num_experts": 4}),
    ("phi", {}),
    ("phi3", {"sliding_window": 6}),
    ("qwen3_moe", EXPERTS | {"num_experts": 4}),
    ("smollm3", {"no_rope_layer_interval": 2}),
    ("starcoder2", {"sliding_window": 6}),
]
LINEAR_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8}
UNBATCHED = [
    ("bamba", {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 4}),
    ("bloom", {}),
    ("gemma2", MIXED),
    ("mamba", {"state_size": 4}),
    ("mamba2", {"num_heads": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8}),
    ("qwen3_5_text", LINEAR_HEADS | {"layer_types": ["linear_attention", "full_attention"]}),
    ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ("rwkv", {}),
    ("openai-gpt", {}),
]


def ragged_jobs():
    shared = prompt(20)
    return [
        job(prompt(1, 1), max_tokens=5, temperature=0),
        job([*shared, *prompt(70, 2)], max_tokens=4, temperature=0.8, top_p=0.9),
        job([*shared, *prompt(3, 3)], prompt(4), max_tokens=10, frequency_penalty=1.0),
    ]


@pytest.mark.parametrize(("kind", "config"), BATCHED + UNBATCHED, ids=lambda v: str(v)[:12])
async def test_the_engine_gives_the_stock_models_logprobs_and_draws(kind, config, monkeypatch):
    monkeypatch.setitem(torch_engine.PREFILL_TOKENS, "cpu", 16)
    model = tiny_model(kind, **config)
    engine, jobs = engine_for(model), ragged_jobs()
    for asked, tokens in zip(jobs, await collect_all(engine, jobs), strict=True):
        assert_honest(model, asked, tokens)
    await engine.close()


def test_every_batched_architecture_is_compared_with_its_stock_model():
    assert {kind for kind, _ in BATCHED} == fused.MODEL_TYPES | packed.MODEL_TYPES


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["bamba", "gemma2", "mamba", "qwen3_5_text"])
def test_an_unbatched_model_still_uses_its_cache(kind, dtype):
    assert engine_for(tiny_model(kind, dtype, **dict(UNBATCHED)[kind])).runner.remembers


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
async def test_bfloat16_is_no_noisier_than_the_stock_model_in_bfloat16(kind):
    model, asked = tiny_model(kind, torch.bfloat16), job(prompt(30), max_tokens=64)
    assert noise_ratio(model, asked, await collect(engine_for(model), asked)) < HONEST_RATIO


def test_the_context_ends_where_rotations_would_change():
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    assert engine_for(model).capacity.context_length == 64
