"""Finds the multi-token prediction layer that a model's own checkpoint holds. It is served as a head."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from draftlane_proto.fusion import Fusion
from draftlane_runtime.errors import ModelError
from draftlane_runtime.heads.formats import HeadConfig
from draftlane_runtime.heads.mtp import MtpHead, read_mtp
from draftlane_runtime.loading import sizing
from draftlane_runtime.loading.checkpoint import Checkpoint, fetch_model
from draftlane_runtime.loading.hub import Progress
from draftlane_runtime.loading.listing import ListingReader
from draftlane_runtime.loading.quantization.registry import read_format
from draftlane_runtime.loading.reader import CheckpointReader, list_tensors
from draftlane_runtime.loading.stored_head import HeadReader, StoredHead
from draftlane_runtime.loading.tokenizer import read_vocabulary
from draftlane_runtime.model import ModelOptions
from draftlane_runtime.models.interface import MtpNames
from draftlane_runtime.models.llama import LlamaLike
from draftlane_runtime.models.multimodal import text_name
from draftlane_runtime.models.registry import read_family

_TABLES = re.compile(r"(lm_head|(model|backbone)\.(embed_tokens|embeddings))\.")
_COPIED_TABLES = re.compile(r".*\.(embed_tokens|shared_head\.head)\.")  # DeepSeek stores both again, in the layer

Value = TypeVar("Value")


class NoMtpError(ModelError):
    """The checkpoint has no such layer that we serve."""


@dataclass(frozen=True)
class StoredMtp:
    """What a checkpoint's config says of the layer. Only its tensors say whether it is there."""

    checkpoint: Checkpoint
    target: LlamaLike
    names: MtpNames

    @classmethod
    def of(cls, checkpoint: Checkpoint, max_context: int | None = None) -> "StoredMtp":
        family = read_family(checkpoint.folder, max_context)
        if not (isinstance(family, LlamaLike) and (names := family.mtp_names())):
            raise NoMtpError(f"no multi-token prediction layer is served for {family.model_type}")
        return cls(checkpoint, family, names)

    def is_wanted(self, stored_as: str) -> bool:
        name = text_name(stored_as)
        return bool(_TABLES.match(name)) or (name.startswith(f"{self.names.root}.") and not _COPIED_TABLES.match(name))

    def choose(self, tensors: Mapping[str, Value]) -> dict[str, Value]:
        """The tensors of the layer, the embedding and the output matrix, out of all that their files hold."""
        chosen = {text_name(name): tensor for name, tensor in tensors.items() if self.is_wanted(name)}
        if not any(name.startswith(f"{self.names.projection}.") for name in chosen):
            raise NoMtpError(f"its weights hold no multi-token prediction layer, which would be in {self.names.root}")
        return chosen

    def read(self, reader: CheckpointReader) -> MtpHead:
        network = read_mtp(self.target.as_mtp(), self.names, reader)
        reader.discard("mtp.layers.")  # any further layers, which are for deeper drafts
        return network

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raises NoMtpError unless tensors of these names and shapes hold the whole layer."""
        try:
            reader = ListingReader(self.checkpoint.raw_config, self.choose(shapes))
            self.read(reader)
            reader.require_all_read()
        except NoMtpError:
            raise
        except ModelError as error:
            raise NoMtpError(f"its multi-token prediction layer is not served: {error}") from error


@dataclass(frozen=True, kw_only=True)
class MtpLayer(StoredHead):
    layout: StoredMtp

    def read_network(self, reader: HeadReader) -> MtpHead:
        return self.layout.read(reader)

    def read_fusion_matrix(self, reader: HeadReader) -> Tensor:
        """A feature is the final hidden state as it is."""
        return torch.eye(self.fusion.hidden_size, dtype=torch.bfloat16)


def fetch_mtp(checkpoint: Checkpoint) -> None:
    fetch_model(checkpoint, StoredMtp.of(checkpoint).is_wanted)


def find_mtp(checkpoint: Checkpoint, options: ModelOptions, progress: Progress) -> StoredHead:
    layout = StoredMtp.of(checkpoint, options.max_context)
    config = layout.target.config
    format_ = read_format(checkpoint.raw_config)
    if (shapes := checkpoint.list_shapes(layout.is_wanted)) is not None:
        layout.choose(shapes)  # which refuses a checkpoint that has no such layer, before anything large is fetched
    tensors = layout.choose(list_tensors(checkpoint.fetch_weights(progress, layout.is_wanted)))
    num_layers = layout.target.source.num_hidden_layers
    fusion = Fusion(hidden_size=config.hidden_size, num_layers=num_layers, taps=(num_layers,))
    return MtpLayer(
        checkpoint=checkpoint,
        config=HeadConfig(family=layout.target.as_mtp(), taps=fusion.taps, draft_vocabulary=config.vocabulary_size),
        fusion=fusion,
        tensors=tensors,
        size_bytes=sum(read().nbytes for read in tensors.values()),
        format_=format_,
        vocabulary=read_vocabulary(checkpoint.folder, config.vocabulary_size),
        max_context=sizing.choose_context(options, config),
        layout=layout,
    )
