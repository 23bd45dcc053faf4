"""Finds a checkpoint's family among this package's modules. What none implements is refused by name."""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

from transformers import AutoConfig, PreTrainedConfig

from draftlane_runtime import models
from draftlane_runtime.errors import ModelError
from draftlane_runtime.models.interface import Family

# Settings that change the arithmetic, and the only values of each that we implement. A family's own list overrules it.
_ONLY: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (None,),  # of a head. The loader sees to a model's
    "auto_map": (None,),
    "is_causal": (None, True),
    "rope_interleaved": (None, False),
    "partial_rotary_factor": (None, 1),
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
    "attention_chunk_size": (None,),
    "dual_chunk_attention_config": (None,),
    "per_layer_config": (None, {}),
    "use_mrope": (None, False),
}


def families() -> dict[str, type[Family]]:
    modules = [import_module(f"{models.__name__}.{each.name}") for each in pkgutil.iter_modules(models.__path__)]
    classes = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
    return {each.model_type: each for each in classes if issubclass(each, Family) and hasattr(each, "model_type")}


def read_family(folder: Path) -> Family:
    raw, known = PreTrainedConfig.get_config_dict(folder)[0], families()
    family = known.get(model_type := str(raw.get("model_type")))
    architectures = raw.get("architectures") or [family.architecture if family else model_type]
    if not family or family.architecture not in architectures:
        supported = ", ".join(each.architecture for each in known.values())
        raise ModelError(f"architecture {architectures[0]} ({model_type}) is not supported (supported: {supported})")
    require_implemented(raw | {"quantization_config": None}, family.only, model_type)
    return family(AutoConfig.from_pretrained(folder, trust_remote_code=False))


def require_implemented(settings: Mapping[str, object], only: Mapping[str, tuple[object, ...]], kind: str) -> None:
    for name, allowed in {**_ONLY, **only}.items():
        if name in settings and settings[name] not in allowed:
            value = "" if isinstance(settings[name], dict) else f" = {settings[name]!r}"
            raise ModelError(f"config setting {name}{value} is not supported for {kind}")
