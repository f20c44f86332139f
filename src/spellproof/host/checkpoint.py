"""A model's files, from the hub or a folder, and the release that they make.

The hub's client reads `HF_TOKEN` itself.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

import huggingface_hub as hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils.tqdm import disable_progress_bars
from pydantic import ValidationError

from spellproof.host.files import read_text
from spellproof.host.formats import UnauditableError, quantisation_of
from spellproof.host.settings import describe
from spellproof.protocol.faults import SetupError
from spellproof.protocol.release import (
    Activations,
    GrammarOptions,
    KVCache,
    Precision,
    Quantisation,
    Release,
)
from spellproof.protocol.vocabulary import Vocabulary

_SMALL_FILES = ["*.json", "*.jinja"]
_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None  # none for a folder
    folder: Path

    @classmethod
    def fetch(cls, name: str, revision: str | None = None, *, weights: bool) -> Self:
        """Find the model, downloading what is missing. A gateway passes `weights=False`."""
        if Path(name).expanduser().is_dir():
            folder = Path(name).expanduser().resolve()
            return cls(str(folder), None, folder)
        with disable_progress_bars():
            folder = _download(name, revision, _SMALL_FILES)
        checkpoint = cls(name, folder.name, folder)
        missing = [file for file in checkpoint._weight_files() if not (folder / file).exists()]
        if weights and missing:
            _download(name, checkpoint.revision, missing)
        return checkpoint

    @classmethod
    def of(cls, release: Release, source: str | None = None, *, weights: bool) -> Self:
        """The files of a pinned release, from its own repository unless `source` names a copy."""
        name = source or release.repository
        revision = release.revision if name == release.repository else None
        checkpoint = cls.fetch(name, revision, weights=weights)
        pinned = {"config.json": release.config, "tokenizer.json": release.tokenizer}
        for file, digest in (pinned | (release.weights if weights else {})).items():
            if _sha256(checkpoint.folder / file) != digest:
                raise SetupError(f"{file} of {name} is not the one in release {release.id}")
        return checkpoint

    def release(
        self,
        dtype: Precision | None = None,
        *,
        activations: Activations | None = None,
        kv_cache: KVCache | None = None,
        context_length: int | None = None,
        defaults: dict[str, Any] | None = None,
    ) -> Release:
        """Pin these files, by default in the precision that they were saved in.

        A multimodal wrapper may leave its text model's sizes to transformers, which a gateway does
        not import. `defaults` are those.
        """
        outer = self.json("config.json", required=True)
        inner = outer.get("text_config") or {}
        config = outer | {key: value for key, value in inner.items() if value is not None}
        states_context = any(config.get(key) for key in _CONTEXT_KEYS)
        if self.is_wrapper and not (config.get("vocab_size") and states_context):
            if defaults is None:
                raise SetupError(
                    f"config.json of {self.name} leaves the text model's sizes out; "
                    "pin it with `spellproof-validator release`, and pass --release"
                )
            sizes = ("vocab_size", *_CONTEXT_KEYS)
            config |= {key: defaults[key] for key in sizes if key in defaults}
        if config.get("is_encoder_decoder"):
            raise SetupError(f"{self.name} is an encoder-decoder model; only decoders are served")
        saved = config.get("dtype") or config.get("torch_dtype")
        context = next((config[key] for key in _CONTEXT_KEYS if config.get(key)), None)
        if context_length and context and context_length > context:
            raise SetupError(f"{self.name} has a context of {context}, not {context_length}")
        ends, eos = self._end_of_turn_ids(config), max(self._eos_ids(), default=None)
        try:
            release = Release(
                repository=self.name,
                revision=self.revision,
                weights={file: self._weight_hash(file) for file in self._weight_files()},
                config=_sha256(self.folder / "config.json"),
                tokenizer=_sha256(self.folder / "tokenizer.json"),
                dtype=dtype or (saved if saved in get_args(Precision) else "float32"),
                vocab_size=config.get("vocab_size", 0),
                # Models with no position table, such as state-space ones, state no limit.
                context_length=context_length or context or 2048,
                end_of_turn_ids=ends,
                grammar=GrammarOptions(end_id=None if eos in ends[-1:] else eos),
                quantisation=self._quantisation(config, activations, kv_cache),
            )
        except ValidationError as error:
            raise SetupError(f"config.json of {self.name}: {describe(error)}") from None
        self.vocabulary(release)  # refuses a tokenizer whose bytes cannot be known
        return release

    @property
    def is_wrapper(self) -> bool:
        """Whether the text model lies inside a multimodal one."""
        return bool(self.json("config.json").get("text_config"))

    def vocabulary(self, release: Release) -> Vocabulary:
        tokenizer = read_text(self.folder / "tokenizer.json")
        return Vocabulary.from_tokenizer(tokenizer, release.vocab_size)

    def json(self, file: str, *, required: bool = False) -> dict[str, Any]:
        path = self.folder / file
        if not (required or path.exists()):
            return {}
        try:
            content = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise SetupError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise SetupError(f"{path} does not hold a JSON object")
        return content

    def _quantisation(
        self, config: dict[str, Any], activations: Activations | None, kv_cache: KVCache | None
    ) -> Quantisation:
        try:
            stated = quantisation_of(config.get("quantization_config"))
        except UnauditableError as reason:
            raise SetupError(f"{self.name} cannot be audited: {reason}") from None
        if activations and not stated.weights:
            raise SetupError(f"{self.name} is not quantised, so no engine rounds its activations")
        if activations and stated.activations not in (None, activations):
            raise SetupError(f"{self.name} has {stated.activations} activations, not {activations}")
        if kv_cache and config.get("kv_lora_rank"):
            raise SetupError(
                f"{self.name} caches a latent in place of keys and values, and the reference "
                "cannot round that; leave the KV cache undeclared"
            )
        return Quantisation(
            weights=stated.weights, activations=stated.activations or activations, kv_cache=kv_cache
        )

    def _end_of_turn_ids(self, config: dict[str, Any]) -> tuple[int, ...]:
        """The model's own end ids and the tokenizer's, as vLLM stops on both."""
        ids: set[int] = set()
        for source in (config, self.json("generation_config.json")):
            if (stated := source.get("eos_token_id")) is not None:
                ids.update(stated if isinstance(stated, list) else [stated])
        return tuple(sorted(ids | self._eos_ids()))

    def _eos_ids(self) -> set[int]:
        """The tokenizer's own end id, if it has one."""
        token = self.json("tokenizer_config.json").get("eos_token")
        spelling = token["content"] if isinstance(token, dict) else token
        added = self.json("tokenizer.json").get("added_tokens", [])
        return {entry["id"] for entry in added if entry["content"] == spelling}

    def _weight_files(self) -> list[str]:
        return sorted(set(self.json(_WEIGHT_INDEX).get("weight_map", {}).values())) or [_WEIGHTS]

    def _weight_hash(self, file: str) -> str:
        if (self.folder / file).exists():
            return _sha256(self.folder / file)
        if self.revision is None:
            raise SetupError(f"{self.name} has no {file}; only safetensors weights are loaded")
        try:  # the hub names a large file by its SHA-256, so there is no need to download it
            url = hub.hf_hub_url(self.name, file, revision=self.revision)
            return str(hub.get_hf_file_metadata(url).etag)
        except OSError as error:
            raise SetupError(f"cannot find {file} of {self.name}: {error}") from None


def read_release(path: Path) -> Release:
    try:
        return Release.model_validate_json(read_text(path))
    except ValidationError as error:
        raise SetupError(f"{path} is not a release: {describe(error)}") from None


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except (OSError, HFValidationError) as error:
        raise SetupError(
            f"the model {name} is not a folder, and the hub did not serve it. Check the name, "
            f"and set HF_TOKEN if it is gated. The hub's client said: {str(error).splitlines()[0]}"
        ) from None


def _sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
