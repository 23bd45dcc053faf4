"""LFM2: most layers have a gated short convolution in place of attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from draftlane_runtime.backend.interface import round_up
from draftlane_runtime.cache.spec import CacheSpec, ConvolutionSpec
from draftlane_runtime.models.interface import WeightReader
from draftlane_runtime.models.layers.recurrent import ShortConvolution
from draftlane_runtime.models.layers.transformer import Layer, Mixer
from draftlane_runtime.models.llama import LlamaLike
from draftlane_runtime.models.shares import rows_of


class Lfm2(LlamaLike):
    model_type = "lfm2"
    architecture = "Lfm2ForCausalLM"
    only: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(("block_use_swiglu", "use_pos_enc"), (True,)),
        "sliding_window": (None,),
    }
    epsilon_name = "norm_eps"
    mixer_norm_name = "operator_norm"
    mlp_norm_name = "ffn_norm"
    final_norm_name = "embedding_norm"
    qk_norm_names = "q_layernorm", "k_layernorm"
    output_name = "out_proj"
    mlp_name = "feed_forward"
    mlp_names = ("w1", "w3", "w2")

    def __init__(self, source: Any, max_context: int | None = None) -> None:
        super().__init__(source, max_context)
        self.config = replace(self.config, mlp_size=self.mlp_size())

    def mlp_size(self) -> int:
        source = self.source
        if not source.block_auto_adjust_ff_dim:
            return self.config.mlp_size
        size = int(2 * source.intermediate_size / 3)
        multiplier = source.block_ffn_dim_multiplier
        return size if multiplier is None else round_up(int(multiplier * size), source.block_multiple_of)

    def cache_spec(self, index: int, kind: str) -> CacheSpec:
        convolution = ConvolutionSpec(width=self.source.hidden_size, taps=self.source.conv_L_cache)
        return convolution if kind == "conv" else super().cache_spec(index, kind)

    def layer(self, reader: WeightReader, prefix: str, index: int) -> Layer[Mixer]:
        if not isinstance(spec := self.config.cache_specs[index], ConvolutionSpec):
            return super().layer(reader, prefix, index)
        name = f"{prefix}.conv"
        width = spec.width
        has_bias = self.source.conv_bias
        own = reader.group.own(width)
        convolution = ShortConvolution(
            input=reader.linear({f"{name}.in_proj": 3 * width}, width, bias=has_bias, rows=rows_of([(own, width)] * 3)),
            taps=reader.place(reader.tensor(f"{name}.conv.weight", width, 1, spec.taps)[list(own), 0].T),
            bias=reader.place(reader.tensor(f"{name}.conv.bias", width)[list(own)]) if has_bias else None,
            bounds=reader.group.bounds(width),
        )
        return Layer(
            mixer_norm=self.norm(reader, f"{prefix}.{self.mixer_norm_name}"),
            mixer=convolution,
            output=reader.linear({f"{name}.out_proj": width}, width, bias=has_bias),
            mlp=self.mlp(reader, prefix, index),
        )
