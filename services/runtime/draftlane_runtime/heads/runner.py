"""A head's hold in one call: it caches new tokens and features, and drafts whole chains."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import torch
from torch import Tensor

from draftlane_proto.sampling import MAX_DEPTH
from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.interface import Backend, Launch, Program
from draftlane_runtime.cache.fork import Fork, count_pages
from draftlane_runtime.cache.pages import PAGE_TOKENS, PageTable, pages_for
from draftlane_runtime.cache.spec import CacheSize
from draftlane_runtime.drafting import Chains, Draft, DraftInput
from draftlane_runtime.heads.formats import HeadConfig
from draftlane_runtime.heads.interface import HeadNetwork, HeadRecording, Rows
from draftlane_runtime.models.interface import ModelConfig
from draftlane_runtime.paged_runner import PagedRunner
from draftlane_runtime.sampler import Sampler, mask_bytes

_COUNTS = "history_count", "context_count", "block_count", "slot_count", "row_count"
_CELLS = "history_count", "context_count", "context_start", "stem_start", "block_count", "slot_count"
_TABLES = (
    *("history_tokens", "history_lanes", "history_positions", "last_keys", "slot_rows"),
    *(f"{rows}_{name}" for rows in ("context", "block") for name in ("tokens", "lanes", "positions", "places")),
)


@dataclass(slots=True)
class Piece:
    """Consecutive rows of one lane: its tokens, or its features, each with the token that followed."""

    pages: PageTable
    position: int
    tokens: Sequence[int]
    vectors: memoryview | None = None


@dataclass(slots=True, kw_only=True)
class HeadStem(DraftInput):
    """The start of a head's chain. Its one token is the lane's last.

    Keys are cached already rotated, so attention can simply be given a page table that leaves out the pages with no
    features. A row's place in that table is its position, less those pages.
    """

    feature: memoryview  # of the position before
    visible: PageTable | Fork


def head_inputs(backend: Backend, max_rows: int, max_context: int, config: ModelConfig) -> InputBatch:
    tables = dict.fromkeys(_CELLS, 1) | dict.fromkeys(_TABLES, max_rows) | {"carried": 3 * max_rows}
    words_a_row = config.hidden_size + pages_for(max_context) + mask_bytes(config.vocabulary_size) // 4
    return InputBatch(backend, max_rows, max_context, tables, max_rows * words_a_row)


@dataclass(frozen=True, kw_only=True)
class RecordedHead:
    """The programs of one set of weights. A runner may have several, which share its cache."""

    programs: Mapping[str, Program]  # by the cell that counts their rows
    first_step: Program
    chains: Chains
    logits: Tensor  # of the last step


class HeadRunner(PagedRunner):
    def __init__(
        self,
        head: HeadConfig,
        network: HeadNetwork,
        inputs: InputBatch,
        cache_size: CacheSize,
        cache_dtype: torch.dtype,
        *,
        token_ids: Tensor | None,
        eos_token_ids: Collection[int],
    ) -> None:
        """`token_ids` are the target's, for each of a reduced vocabulary."""
        super().__init__(config := head.family.config, inputs, cache_size, cache_dtype)
        block = self._block = head.block
        self.max_depth = block.size - block.first_slot if block else MAX_DEPTH
        windows = block.windows if block else [config.cache_specs[0].window]
        self.reach = max(window or self.max_context for window in windows)  # how far back it looks
        self._max_stems = self.max_rows // max(2, block.size if block else 0)
        self._draft_vocabulary = head.draft_vocabulary
        self._eos_token_ids = eos_token_ids
        inputs.on_device.extra_pages.fill_(-1)
        self.own = self._record(network, token_ids)

    def record_another(self, network: HeadNetwork, token_ids: Tensor | None) -> RecordedHead:
        """Records other weights of the same shapes, between calls."""
        self._call(self.own, [], [], [])  # a GPU runs what it records, so every count on the device must be 0
        return self._record(network, token_ids)

    def _record(self, network: HeadNetwork, token_ids: Tensor | None) -> RecordedHead:
        config = self.config
        inputs = self.inputs
        backend = inputs.backend
        tensors = inputs.on_device
        table = inputs.table
        size = self._draft_vocabulary
        has_confidence = bool(self._block and self._block.has_confidence)
        programs = {name: backend.program(self.max_rows, table(name)) for name in _COUNTS}
        history, context, in_block, slots, step = programs.values()
        first_step = backend.program(self.max_rows, tensors.row_count)
        features = backend.activations(self.max_rows, config.hidden_size)
        scores = backend.activations(self.max_rows, size + has_confidence)
        sources, step_lanes, step_places = torch.split(table("carried"), self.max_rows)

        def rows(program: Program, name: str) -> Rows:
            caches = self._views(table(f"{name}_lanes"), table(f"{name}_places"))
            return Rows(
                program=program, tokens=table(f"{name}_tokens"), positions=table(f"{name}_positions"), caches=caches
            )

        new_tokens = {name: table(f"history_{name}") for name in ("tokens", "lanes", "positions")}
        history.store_tokens(replace(tensors, **new_tokens), self.cache.tokens)  # type: ignore[arg-type]
        context.widen(tensors.words, table("context_start"), features)
        first_step.widen(tensors.words, table("stem_start"), features)
        step.store_tokens(tensors, self.cache.tokens)
        step_caches = self._views(step_lanes, step_places)
        network.record(
            HeadRecording(
                backend=backend,
                max_rows=self.max_rows,
                features=features,
                context=rows(context, "context"),
                block=rows(in_block, "block"),
                last_keys=table("last_keys"),
                slots=slots,
                slot_rows=table("slot_rows"),
                step=Rows(program=step, tokens=tensors.tokens, positions=tensors.positions, caches=step_caches),
                step_rows=tensors.wanted,
                sources=sources,
                step_slots=step_places,
                scores=scores,
            )
        )
        logits = scores[:, :size]
        if token_ids is not None:  # so that the noise, biases and penalties go by the target's ids
            columns = torch.full((config.vocabulary_size,), -1).index_put((token_ids,), torch.arange(size))
            logits = backend.activations(self.max_rows, config.vocabulary_size)
            step.expand(scores, backend.vector(columns.int()), logits)
        for program in (*programs.values(), first_step):
            program.seal()
        sampler = Sampler(inputs, logits, token_pages=self.cache.tokens, eos_token_ids=self._eos_token_ids)
        confidences = scores[:, size:] if has_confidence else None
        chains = Chains(inputs, sampler, confidences=confidences, carried=table("carried"))
        return RecordedHead(programs=programs, first_step=first_step, chains=chains, logits=logits)

    def rows_needed(self, depth: int) -> int:
        """The rows that drafting needs in a lane's pages, from its last token on."""
        return self._block.size if self._block else depth

    def run(
        self, head: RecordedHead, tokens: Sequence[Piece], features: Sequence[Piece], stems: Sequence[HeadStem]
    ) -> list[list[Draft]]:
        """Caches the tokens and features, and drafts for at most `max_rows` lanes.

        It makes several calls only if their rows do not fit one.
        """
        nothing: list[Piece] = []
        *early, last = list(zip_longest(self._fit(tokens), self._fit(features), fillvalue=nothing)) or [(nothing,) * 2]
        for pieces in early:
            self._call(head, *pieces, [])
        drafts = self._call(head, *last, stems[: self._max_stems])
        for start in range(self._max_stems, len(stems), self._max_stems):
            drafts += self._call(head, [], [], stems[start : start + self._max_stems])
        return drafts

    def _fit(self, pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
        batch = list[Piece]()
        room = self.max_rows
        size = 2 * self.config.hidden_size
        for piece in pieces:
            start = 0
            while start < len(piece.tokens):
                end = min(len(piece.tokens), start + room)
                vectors = piece.vectors and piece.vectors[start * size : end * size]
                batch.append(Piece(piece.pages, piece.position + start, piece.tokens[start:end], vectors))
                room = room - (end - start)
                start = end
                if not room:
                    yield batch
                    batch = []
                    room = self.max_rows
        yield from [batch] if batch else ()

    def _call(
        self, head: RecordedHead, tokens: Sequence[Piece], features: Sequence[Piece], stems: Sequence[HeadStem]
    ) -> list[list[Draft]]:
        self._begin_call()
        inputs = self.inputs
        tables = defaultdict[str, list[int]](list)
        for name, pieces in (("history", tokens), ("context", features)):
            for piece in pieces:
                places = self._places(piece.pages, piece.position, len(piece.tokens))
                tables[f"{name}_tokens"] += piece.tokens
                tables[f"{name}_lanes"] += [self._tables.place(piece.pages)] * len(places)
                tables["context_places" if name == "context" else "history_positions"] += places
        # Unless the head drafts a block, a row is cached at its feature's position, and rotated by its token's.
        tables["context_positions"] = [place + (not self._block) for place in tables["context_places"]]
        carried = [self._stage_stem(row, stem, tables) for row, stem in enumerate(stems)]
        for start, column in zip(range(0, 3 * self.max_rows, self.max_rows), zip(*carried, strict=True), strict=False):
            inputs.write(inputs.starts["carried"] + start, list(column))

        counted = "history_tokens", "context_tokens", "block_tokens", "slot_rows", "tokens"
        counts = {name: len(tables[table]) for name, table in zip(head.programs, counted, strict=True)}
        every_token = [token for name in counted if name.endswith("tokens") for token in tables[name]]
        if not 0 <= min(every_token, default=0) <= max(every_token, default=0) < self.config.vocabulary_size:
            raise ValueError("a token is outside the runner's limits")
        tables["context_start"] = [inputs.append(b"".join([piece.vectors or b"" for piece in features]))]
        tables["stem_start"] = [inputs.append(b"" if self._block else b"".join([stem.feature for stem in stems]))]
        for name, words in (tables | {name: [count] for name, count in counts.items()}).items():
            inputs.fill(name, words)
        *before, step = [(head.programs[name], count) for name, count in counts.items()]
        launches: list[Launch] = [self._stage_copies(), *before, (head.first_step, step[1] * (not self._block)), step]
        return head.chains.draft(stems, launches, lambda lanes: [(step[0], lanes)])

    def _stage_stem(self, row: int, stem: HeadStem, tables: dict[str, list[int]]) -> tuple[int, int, int]:
        """Returns what its chain carries: see HeadRecording."""
        if not 0 < stem.depth <= self.max_depth:
            raise ValueError(f"a chain of {stem.depth} is outside the runner's limits")
        positions = self._places(stem.pages, stem.position, self.rows_needed(stem.depth))
        place = stem.position - (count_pages(stem.pages) - count_pages(stem.visible)) * PAGE_TOKENS
        lane = self._tables.place(stem.pages)
        visible = self._tables.place(stem.visible)
        for name, value in (("tokens", stem.tokens[0]), ("lanes", lane), ("positions", stem.position), ("wanted", row)):
            tables[name].append(value)
        if not (block := self._block):
            return row, visible, self._places(stem.visible, place - 1, stem.depth).start
        first_row = len(tables["block_tokens"]) + block.first_slot
        first_slot = len(tables["slot_rows"])
        tables["block_tokens"] += [stem.tokens[0], *[block.mask_token] * (block.size - 1)]
        tables["block_lanes"] += [visible] * block.size
        tables["block_positions"] += positions
        tables["block_places"] += self._places(stem.visible, place, block.size)
        tables["last_keys"] += [place + block.size - 1] * block.size
        tables["slot_rows"] += range(first_row, first_row + stem.depth)
        return row, visible, first_slot

    def _places(self, pages: PageTable | Fork, start: int, count: int) -> range:
        """The kernels trust their indices, so a caller's mistake must stop here."""
        if not 0 <= start <= start + count <= min(self.max_context, count_pages(pages) * PAGE_TOKENS):
            raise ValueError(f"the rows at [{start}, {start + count}) are outside the runner's limits")
        return range(start, start + count)
