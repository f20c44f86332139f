"""Randomly initialised models of real sizes, for a machine that can download none."""

import random
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig

from spellproof.host.weights import best_device
from spellproof.validator.conversations import conversation

# The standard deviation of the logits, near a trained model's. The draw is slower on flat ones.
_LOGIT_SPREAD = 3.0


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = 8
    vocab_size: int = 128_256
    tie_word_embeddings: bool = False


# Those of Llama 3.
SHAPES = {
    "random-1b": Shape(2048, 8192, 16, 32, tie_word_embeddings=True),
    "random-3b": Shape(3072, 8192, 28, 24, tie_word_embeddings=True),
    "random-8b": Shape(4096, 14336, 32, 32),
}


def saved(shape: Shape, folder: Path) -> Path:
    """Makes the model unless it is there. Its tokenizer comes last, and so marks it as whole."""
    if (tokenizer_file := folder / "tokenizer.json").exists():
        return folder
    config = LlamaConfig(
        **shape._asdict(), max_position_embeddings=8192, bos_token_id=None, eos_token_id=0
    )
    torch.manual_seed(0)
    with best_device():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    spread = config.initializer_range * shape.hidden_size**0.5
    model.model.norm.weight.data.fill_(_LOGIT_SPREAD / spread)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    _tokenizer(shape.vocab_size).save(str(tokenizer_file))
    return folder


def _tokenizer(most_ids: int) -> Tokenizer:
    """It knows the words of the probes. The model's other ids spell nothing."""
    tokenizer, rng = Tokenizer(models.BPE()), random.Random(0)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=most_ids,
        special_tokens=["<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    chats = (conversation(rng, brief=False, words=0) for _ in range(1000))
    tokenizer.train_from_iterator((turn["content"] for chat in chats for turn in chat), trainer)
    return tokenizer
