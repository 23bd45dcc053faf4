"""A head's tensors: those that its network runs on, and the fusion that its target needs."""

import hashlib
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from draftlane_proto.fusion import Fusion, TapNorm
from draftlane_runtime.backend.interface import Matrix
from draftlane_runtime.errors import ModelError
from draftlane_runtime.heads.block import BlockConvolution, BlockHead
from draftlane_runtime.heads.eagle import EagleHead
from draftlane_runtime.heads.formats import Block, HeadConfig
from draftlane_runtime.heads.interface import HeadNetwork
from draftlane_runtime.models.interface import WeightReader

_CODEBOOKS = "candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook"


class TensorReader(WeightReader, Protocol):
    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix: ...

    def pack_joined(self, weights: Sequence[Tensor], bias: Tensor | None = None) -> Matrix:
        """Packs one matrix that has the outputs of each weight in turn."""


def read_network(head: HeadConfig, reader: TensorReader) -> HeadNetwork:
    family = head.family
    config = head.family.config
    width = head.family.config.hidden_size
    embedding = reader.linear({"embed_tokens": config.vocabulary_size}, width)
    final_norm = reader.norm("norm", width)
    if not head.block:
        return EagleHead(
            config=config,
            embedding=embedding,
            feature_norm=reader.norm("layers.0.hidden_norm", width),
            layer=family.attention_layer(reader, "layers.0", 0, inputs=2 * width),
            final_norm=final_norm,
            output=reader.linear({"lm_head": head.draft_vocabulary}, width),
            norm_before_residual=head.norm_before_residual,
            norm_output=head.norm_output,
        )
    block = head.block
    names = [f"layers.{index}" for index in range(len(config.cache_specs))]
    output, markov = _read_outputs(head, block, reader)
    selector = None
    if rank := block.selector_rank:
        table, scores = (reader.linear({name: config.vocabulary_size}, rank) for name in _CODEBOOKS)
        markov = table, scores
        selector = reader.linear({"candidate_selector.hidden_projection": rank}, width)
    return BlockHead(
        config=config,
        block=block,
        embedding=embedding,
        feature_norm=reader.norm("hidden_norm", width),
        layers=tuple(family.attention_layer(reader, name, index) for index, name in enumerate(names)),
        convolutions=tuple(_read_convolutions(block, reader, name, width) for name in names if block.convolution_taps),
        final_norm=final_norm,
        output=output,
        markov=markov,
        selector=selector,
    )


def _read_convolutions(
    block: Block, reader: TensorReader, layer: str, width: int
) -> tuple[BlockConvolution, BlockConvolution]:
    taps = block.convolution_taps
    outputs = 2 * taps * width // block.convolution_group

    def read(name: str) -> BlockConvolution:
        return BlockConvolution(
            block_size=block.size,
            bases=reader.place(reader.tensor(f"{name}.base_kernel", 2, taps, width)),
            projection=reader.linear({f"{name}.kernel_projection": outputs}, width, exact=True),
            outputs=outputs,
        )

    return read(f"{layer}.attention_conv"), read(f"{layer}.mlp_conv")


def _read_outputs(head: HeadConfig, block: Block, reader: TensorReader) -> tuple[Matrix, tuple[Matrix, Matrix] | None]:
    config = head.family.config
    size = head.draft_vocabulary
    rank = block.markov_rank
    width = config.hidden_size
    bias = None
    outputs = [reader.tensor("lm_head.weight", size, width)]
    markov = [reader.tensor("markov_head.markov_w2.weight", size, rank)] if rank else []
    if block.has_confidence:
        inputs = width + rank * block.confidence_reads_markov
        confidence = pad(reader.tensor("confidence_head.proj.weight", 1, inputs), (0, width + rank - inputs))
        outputs.append(confidence[:, :width])
        markov.append(confidence[:, width:])
        bias = pad(reader.tensor("confidence_head.proj.bias", 1), (size, 0))
    if not rank:
        return reader.pack_joined(outputs, bias), None
    table = reader.linear({"markov_head.markov_w1": config.vocabulary_size}, rank)
    return reader.pack_joined(outputs, bias), (table, reader.pack_joined(markov))


def fusion_of(head: HeadConfig, target_layers: int) -> Fusion:
    """The head's fusion, without its digest."""
    config = head.family.config
    width = config.hidden_size
    epsilon = config.norm_epsilon if head.tap_norm else 0.0
    fusion = Fusion(hidden_size=width, num_layers=target_layers, norm=head.tap_norm, epsilon=epsilon, taps=head.taps)
    if cause := fusion.misfit(width, target_layers):
        raise ModelError(cause)
    return fusion


def read_fusion_matrix(head: HeadConfig, reader: TensorReader) -> Tensor:
    """Reads the fusion's matrix, with the weights of any norm multiplied into it."""
    count = len(head.taps)
    width = head.family.config.hidden_size
    matrix = reader.tensor("fc.weight", width, count * width)
    if head.tap_norm is TapNorm.TOGETHER:
        return matrix * reader.tensor("input_norm.weight", count * width).float()
    if head.tap_norm is TapNorm.EACH:
        return matrix * torch.cat([reader.tensor(f"fc_norm.{index}.weight", width) for index in range(count)]).float()
    return matrix


def with_weights(fusion: Fusion, matrix: Tensor) -> tuple[Fusion, bytes]:
    """Gives the fusion its digest, and its weights as a target takes them. `matrix` has its taps side by side."""
    if not matrix.bfloat16().isfinite().all():
        raise ModelError("tensor fc.weight is not finite")
    by_tap = torch.stack(torch.split(matrix.bfloat16(), fusion.hidden_size, 1))
    weights = by_tap.view(torch.uint8).numpy().tobytes()
    return fusion.with_digest(hashlib.sha256(weights)), weights


def pair_by_halves(tensors: dict[str, Callable[[], Tensor]], head_dim: int) -> None:
    """Reorders the queries and keys of a head that rotates neighbours, as our kernels rotate one from each half.

    Their products do not change, since both get the same order.
    """

    def reordered(read: Callable[[], Tensor]) -> Tensor:
        tensor = read()
        if len(tensor) % head_dim:
            return tensor  # which the reader refuses for its shape
        return torch.unflatten(tensor, 0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)

    for name, read in tensors.items():
        if re.search(r"self_attn\.[qk]_(proj|norm)\.", name):
            tensors[name] = partial(reordered, read)
