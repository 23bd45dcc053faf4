"""The numerics id: a hash of all that decides a reply, and of none of the limits, which only cut one short.

Lanes fail over only between targets with one id. So the record's keys are spelt out here, where no renaming elsewhere
can change them, and a new key is left out for the models that do not use it.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from draftlane_runtime.backend.interface import Backend
from draftlane_runtime.cache.spec import AttentionSpec
from draftlane_runtime.loading.tokenizer import Vocabulary
from draftlane_runtime.models.interface import ModelConfig

_RECORD_VERSION = 1


def numerics_id(
    config: ModelConfig,
    tensor_digests: Mapping[str, str],
    vocabulary: Vocabulary,
    backend: Backend,
    *,
    cache_dtype: str,
    quantization: str | None,
) -> str:
    record = {
        "version": _RECORD_VERSION,
        "kernels": backend.numerics,
        "cache_dtype": cache_dtype,
        "quantization": quantization,
        "tensors": tensor_digests,
        "model": _model_record(config),
        "text": {
            "tokenizer": json.loads(vocabulary.tokenizer_json),
            "chat_template": vocabulary.chat_template,
            "special_tokens": vocabulary.special_tokens,
            "control_tokens": vocabulary.control_tokens,
            "eos_token_ids": vocabulary.eos_token_ids,
            **({"tool_chat_template": vocabulary.tool_chat_template} if vocabulary.tool_chat_template else {}),
            **({"defaults": vocabulary.defaults} if vocabulary.defaults else {}),
        },
    }
    return f"{backend.kind}-{hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:20]}"


def _model_record(config: ModelConfig) -> dict[str, Any]:
    """What the tensors' names and shapes do not already say."""
    first = config.ropes[0]
    attention = [spec for spec in config.cache_specs if isinstance(spec, AttentionSpec)]
    record = {
        "heads": config.heads,
        "kv_heads": attention[0].kv_heads if attention else 0,
        "windows": [spec.window for spec in attention],
        "norm_epsilon": config.norm_epsilon,
        "rope_frequencies": first.frequencies,
        "rope_scale": first.scale,
    }
    if any(rope != first or rope.query_scales for rope in config.ropes):
        record["ropes"] = [[rope.frequencies, rope.scale, rope.query_scales, rope.period] for rope in config.ropes]
    return record | ({"settings": config.settings} if config.settings else {})
