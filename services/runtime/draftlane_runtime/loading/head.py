"""Finds a separate head's tensors, with the few things that it takes from its target's checkpoint."""

from pathlib import Path

import torch
from torch import Tensor

from draftlane_runtime.errors import ModelError
from draftlane_runtime.heads.formats import TargetShape, is_head, read_head
from draftlane_runtime.heads.interface import HeadNetwork
from draftlane_runtime.heads.weights import fusion_of, pair_by_halves, read_fusion_matrix, read_network
from draftlane_runtime.loading.checkpoint import Checkpoint, fetch_model
from draftlane_runtime.loading.hub import Progress
from draftlane_runtime.loading.reader import Tensors, list_tensors
from draftlane_runtime.loading.stored_head import HeadReader, StoredHead, read_token_ids
from draftlane_runtime.loading.target_tables import OUTPUT, TABLES, TargetTables
from draftlane_runtime.model import ModelOptions

_NOT_OF_THE_NETWORK = "d2t", "t2d", "verifier_norm.weight", "verifier_lm_head.weight"
_PICKLED_FILE = "pytorch_model.bin"  # all that EAGLE-3's authors publish


class SeparateHead(StoredHead):
    def arranged(self, tensors: Tensors) -> Tensors:
        usual = {_usual_name(name): read for name, read in tensors.items() if name not in _NOT_OF_THE_NETWORK}
        if self.config.is_interleaved:
            pair_by_halves(usual, self.config.family.config.attention_spec(0).head_dim)
        return usual

    def read_network(self, reader: HeadReader) -> HeadNetwork:
        return read_network(self.config, reader)

    def read_fusion_matrix(self, reader: HeadReader) -> Tensor:
        return read_fusion_matrix(self.config, reader)


def fetch_drafter(checkpoint: Checkpoint) -> None:
    (_fetch_head if is_head(checkpoint.raw_config) else fetch_model)(checkpoint)


def find_head(checkpoint: Checkpoint, options: ModelOptions, progress: Progress) -> StoredHead:
    if not options.target_model:
        raise ModelError("it is a head: start it with `draftlane drafter`, and name its target with --target-model")
    files = _fetch_head(checkpoint, progress)
    tensors = _list_head(files)
    lacking = [name for name in TABLES if name not in tensors]
    target = TargetTables(options.target_model, options.target_revision, lacking)
    shape = target.shape
    try:
        head = read_head(
            checkpoint.raw_config, TargetShape(shape.model_type, shape.hidden_size, shape.num_hidden_layers)
        )
    except KeyError as error:
        raise ModelError(f"its config has no {error.args[0]}") from error
    config = head.family.config
    if config.vocabulary_size != shape.vocab_size:
        raise ModelError(
            f"it was made for a vocabulary of {config.vocabulary_size}, and --target-model has {shape.vocab_size}"
        )

    token_ids = read_token_ids(head, tensors.get("d2t"))
    if lacking:
        tables = target.read(progress)
        tensors |= {name: tables[name] for name in lacking}
        if OUTPUT in lacking and token_ids is not None:
            tensors[OUTPUT] = lambda: tables[OUTPUT]()[token_ids]
    return SeparateHead(
        checkpoint=checkpoint,
        config=head,
        fusion=fusion_of(head, shape.num_hidden_layers),
        tensors=tensors,
        borrowed=lacking,
        size_bytes=sum(file.stat().st_size for file in files) + sum(tensors[name]().nbytes for name in lacking),
        vocabulary=target.vocabulary,
        # A head's own config often gives the length that it was trained on, and it drafts usefully beyond that.
        max_context=options.max_context or max(config.max_context, shape.max_position_embeddings),
    )


def _fetch_head(checkpoint: Checkpoint, progress: Progress = lambda *_: None) -> list[Path]:
    try:
        return checkpoint.fetch_weights(progress)
    except ModelError:
        if pickled := checkpoint.fetch(_PICKLED_FILE, progress):
            return [pickled]
        raise


def _list_head(files: list[Path]) -> Tensors:
    if files[0].name != _PICKLED_FILE:
        return list_tensors(files)
    stored = torch.load(files[0], "cpu", weights_only=True, mmap=True)
    return {name: tensor.contiguous for name, tensor in stored.items()}


def _usual_name(name: str) -> str:
    return name.replace("midlayer.", "layers.0.") + ".weight" * name.endswith("_codebook")
