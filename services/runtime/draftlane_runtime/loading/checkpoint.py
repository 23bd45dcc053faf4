"""A model's files, in a folder or on the hub. Among several candidates, it takes those that transformers does."""

import json
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import structlog
from safetensors import safe_open
from transformers import PreTrainedConfig

from draftlane_proto.adapter import ADAPTER_CONFIG_FILE
from draftlane_runtime.errors import ModelError
from draftlane_runtime.loading import hub
from draftlane_runtime.loading.hub import Progress

HUB_SECONDS = 10.0  # how long a model that is already cached waits for the hub to name a newer commit

TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "tiktoken.model"
_CONFIG_FILE = "config.json"
_HEADERS_AT_ONCE = 8
_SINGLE_FILE = "model.safetensors"
_INDEX_SUFFIX = ".index.json"
# Some tools say how they quantized a model only in a file of their own.
_QUANTIZATION_FILES = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
_OF_THE_TEXT_MODEL = "dtype", "torch_dtype", "quantization_config"
TEXT_FILES = (
    *TOKENIZER_FILES,
    "added_tokens.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
_SMALL_FILES = *TEXT_FILES, *_QUANTIZATION_FILES
# A file may list variants for particular versions of transformers, under this key.
_VERSIONED_FILES = {_CONFIG_FILE: "configuration_files", "tokenizer_config.json": "fast_tokenizer_files"}

Wanted = Callable[[str], bool]
"""Says by its name whether a tensor is needed."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    revision: str = ""  # the hub commit; empty for a local folder
    downloads: bool = False  # whether a file that the folder lacks is asked of the hub

    @property
    def raw_config(self) -> dict[str, Any]:
        """config.json, with what a multimodal one says only of its text model, or another file of quantization."""
        config = PreTrainedConfig.get_config_dict(self.folder)[0]
        if isinstance(text_config := config.get("text_config"), dict):
            config |= {
                key: text_config[key] for key in _OF_THE_TEXT_MODEL if key in text_config and not config.get(key)
            }
        if not (config.get("quantization_config") or config.get("compression_config")):
            config |= self._quantization_beside()
        return config

    def _quantization_beside(self) -> dict[str, Any]:
        for file in _QUANTIZATION_FILES:
            if settings := read_json(self.folder / file):
                if isinstance(modelopts := settings.get("quantization"), dict):
                    return {"quantization_config": {**modelopts, "quant_method": "modelopt"}}
                return {"quantization_config": {"quant_method": f"in {file}"}}
        return {}

    def require_whole_files(self) -> None:
        """The libraries that read these do not say which one is damaged."""
        for file in (_CONFIG_FILE, *_SMALL_FILES, _SINGLE_FILE + _INDEX_SUFFIX):
            if file.endswith(".json"):
                _parse(self.folder / file)

    def fetch_weights(self, progress: Progress = lambda *_: None, wanted: Wanted = lambda name: True) -> list[Path]:
        """The files that hold the wanted tensors."""
        candidates = self._weight_files
        shards = self._shards_of(
            next((name for name in candidates if self.fetch(name, progress)), candidates[0]), wanted
        )
        for shard in shards:
            if not self.fetch(shard, progress):
                raise ModelError(f"it has no {shard}; only safetensors weights are read")
        return [self.folder / shard for shard in shards]

    def list_shapes(self, wanted: Wanted = lambda name: True) -> dict[str, tuple[int, ...]] | None:
        """Each tensor's shape, from the headers of the files that fetch_weights takes. None if one is missing."""
        for file in self._weight_files:
            with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
                listed = list(pool.map(self._shapes_in, self._shards_of(file, wanted)))
            if None not in listed:
                return {name: shape for shapes in listed for name, shape in (shapes or {}).items()}
        return None

    @property
    def _weight_files(self) -> list[str]:
        """The names that its weights or their index may have, with the first choice first."""
        named = self.raw_config.get("transformers_weights")
        return [named] if named else [_SINGLE_FILE, _SINGLE_FILE + _INDEX_SUFFIX]

    def _shards_of(self, file: str, wanted: Wanted) -> list[str]:
        if file.endswith(_INDEX_SUFFIX) and (index := self.fetch(file)):
            return sorted({shard for name, shard in read_json(index)["weight_map"].items() if wanted(name)})
        return [file]

    def _shapes_in(self, file: str) -> dict[str, tuple[int, ...]] | None:
        if path := replace(self, downloads=False).fetch(file):
            with safe_open(path, "pt") as tensors:
                return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118
        return hub.list_shapes(self.name, self.revision, file) if self.revision else None

    def fetch(self, file: str, progress: Progress = lambda *_: None) -> Path | None:
        """Returns the path of one of the model's files, or None if it has no such file."""
        if Path(file).is_absolute() or os.pardir in Path(file).parts:
            raise ModelError(f"it names a file outside its folder: {file}")
        if self.downloads:
            return hub.download(self.name, self.revision, file, progress)
        return path if (path := self.folder / file).exists() else None


def read_json(path: Path) -> dict[str, Any]:
    """Reads one of a model's JSON files. The result is empty if there is no such file."""
    if not isinstance(content := _parse(path), dict):
        raise ModelError(f"its {path.name} is not a JSON object")
    return content


def _parse(path: Path) -> object:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ModelError(f"its {path.name} is not valid JSON, and may be cut off: {error}") from None


def fetch_model(checkpoint: Checkpoint, wanted: Wanted = lambda name: True) -> None:
    checkpoint.fetch_weights(wanted=wanted)
    if not any(map(checkpoint.fetch, TOKENIZER_FILES)):
        raise ModelError("it has no tokenizer.json")


def find_checkpoint(name: str, revision: str | None, fetch: Callable[[Checkpoint], object] = fetch_model) -> Checkpoint:
    """Fetches all but the weights, so that an unsupported model is refused before the long download.

    `fetch` raises ModelError for a cached copy that lacks something which is needed.
    """
    checkpoint = _locate(name, revision, fetch)
    checkpoint.require_whole_files()
    return checkpoint


def _locate(name: str, revision: str | None, fetch: Callable[[Checkpoint], object]) -> Checkpoint:
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise ModelError("it is a folder, and a revision applies only to a hub model")
        if not (folder / _CONFIG_FILE).exists():
            raise _no_config(has_adapter=(folder / ADAPTER_CONFIG_FILE).exists(), has_gguf=any(folder.glob("*.gguf")))
        return Checkpoint(name, folder)
    if folder.suffix == ".gguf":
        raise _no_config(has_adapter=False, has_gguf=True)
    if not (cached := _find_cached(name, revision, fetch)):
        return _find_on_hub(name, revision)
    try:
        latest = _in_background(name, revision).result(HUB_SECONDS)
    except Exception as error:
        cause = str(error) or f"no answer in {HUB_SECONDS:g} s"
        structlog.get_logger().warning("starting from the cache, without the hub", model=name, cause=cause)
        return cached
    return cached if latest.revision == cached.revision else latest


def _no_config(*, has_adapter: bool, has_gguf: bool) -> ModelError:
    if has_adapter:
        return ModelError(
            "it is a LoRA adapter, and not a whole model: serve its base model, and name it in --lora-modules"
        )
    if has_gguf:
        return ModelError("it is in GGUF, and only safetensors are read: serve the model that it was made from")
    return ModelError(f"it has no {_CONFIG_FILE}")


def _find_cached(name: str, revision: str | None, fetch: Callable[[Checkpoint], object]) -> Checkpoint | None:
    """Finds a cached checkpoint that has all its weights.

    Those are fetched last, so a small file that is missing does not exist.
    """
    if not (config := hub.cached(name, revision, _CONFIG_FILE)):
        return None
    checkpoint = Checkpoint(name, config.parent, config.parent.name)
    try:
        fetch(checkpoint)
    except ModelError:
        return None
    return checkpoint


def _find_on_hub(name: str, revision: str | None) -> Checkpoint:
    if not (config := hub.download(name, commit := hub.resolve(name, revision), _CONFIG_FILE)):
        has_adapter = bool(hub.download(name, commit, ADAPTER_CONFIG_FILE))
        raise _no_config(has_adapter=has_adapter, has_gguf="gguf" in name.lower())
    checkpoint = Checkpoint(name, config.parent, commit, downloads=True)
    for file in _SMALL_FILES:
        checkpoint.fetch(file)
    for file, key in _VERSIONED_FILES.items():
        for variant in read_json(path).get(key, ()) if (path := checkpoint.fetch(file)) else ():
            checkpoint.fetch(variant)
    return checkpoint


def _in_background(name: str, revision: str | None) -> Future[Checkpoint]:
    """Looks on the hub from a thread that can be abandoned, since its library has calls with no time-out, and retries
    for minutes.
    """
    future: Future[Checkpoint] = Future()

    def find() -> None:
        try:
            future.set_result(_find_on_hub(name, revision))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=find, daemon=True).start()
    return future
