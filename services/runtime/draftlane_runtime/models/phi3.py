"""Phi-3 and Phi-4: Llama with fused projections, and perhaps partial or long rope."""

from collections.abc import Mapping
from typing import ClassVar

from draftlane_runtime.models.llama import LlamaLike


class Phi3(LlamaLike):
    model_type = "phi3"
    architecture = "Phi3ForCausalLM"
    only: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(("attention_bias", "mlp_bias", "lm_head_bias"), (None, False)),
        **dict.fromkeys(("full_attn_mod", "interpolate_factor"), (None, 1)),
        "layer_types": (None,),
    }
    serves = ("partial_rotary_factor",)
    copied_class = "modeling_phi3.Phi3ForCausalLM"
    is_fused = True
