"""What a head takes from its target's checkpoint: its shape and vocabulary, the embedding and the output matrix."""

import re
from collections.abc import Collection
from functools import partial
from typing import Any

from draftlane_runtime.errors import ModelError
from draftlane_runtime.loading.checkpoint import fetch_model, find_checkpoint
from draftlane_runtime.loading.hub import Progress
from draftlane_runtime.loading.reader import Tensors, list_tensors
from draftlane_runtime.loading.tokenizer import read_vocabulary
from draftlane_runtime.models.multimodal import text_tensors
from draftlane_runtime.models.registry import read_config

EMBEDDING = "embed_tokens.weight"
OUTPUT = "lm_head.weight"
TABLES = EMBEDDING, OUTPUT
_STORED_AS = {
    EMBEDDING: (EMBEDDING, "wte.weight", "backbone.embeddings.weight", "model.embeddings.weight"),
    OUTPUT: (OUTPUT,),
}  # how a target's names for them end
_COPIES = re.compile(r"layers\.\d")  # a target's multi-token prediction layer may have an embedding too


class TargetTables:
    def __init__(self, name: str, revision: str | None, wanted: Collection[str] = TABLES) -> None:
        """Only the shards that hold the `wanted` tables are ever fetched."""
        self._ends = tuple(end for table in wanted for end in _STORED_AS[table])
        if wanted:
            self._ends += _STORED_AS[EMBEDDING]  # which may stand for both
        try:
            fetch = (
                partial(fetch_model, wanted=self._is_wanted) if wanted else lambda each: read_vocabulary(each.folder)
            )
            self.checkpoint = find_checkpoint(name, revision, fetch)
            self.shape: Any = read_config(self.checkpoint.folder).get_text_config()
            self.vocabulary = read_vocabulary(self.checkpoint.folder)
        except ModelError as error:
            raise ModelError(f"cannot read --target-model {name}: {error}") from error

    def read(self, progress: Progress = lambda *_: None) -> Tensors:
        """Returns what reads each table, under the name that a head gives it."""
        stored = text_tensors(list_tensors(self.checkpoint.fetch_weights(progress, self._is_wanted)))
        originals = [name for name in stored if not _COPIES.search(name)]
        found = {own: stored[name] for own, ends in _STORED_AS.items() for name in originals if name.endswith(ends)}
        if not found:
            raise ModelError("it has no embedding or output matrix, and neither has --target-model")
        return {name: found.get(name) or next(iter(found.values())) for name in TABLES}

    def _is_wanted(self, name: str) -> bool:
        return name.endswith(self._ends) and not _COPIES.search(name)
