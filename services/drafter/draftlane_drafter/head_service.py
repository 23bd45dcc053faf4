"""The drafter that runs a head, on the features that its holds bring."""

import hashlib
import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import grpc

from draftlane_drafter.head_context import HeadContext
from draftlane_drafter.proposer import first_draw, matcher_for
from draftlane_drafter.servicer import DrafterServicer
from draftlane_drafter.versions import Versions
from draftlane_host.grammars.compiled import GrammarMissingError
from draftlane_host.grammars.matcher import Matcher
from draftlane_host.lane_table import REFUSALS, CachedLane, status_of
from draftlane_host.model_service import ModelService
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.fusion import PIECE_BYTES
from draftlane_proto.messages import Chain, Hold, Outcome, Status
from draftlane_proto.sampling import MAX_DEPTH
from draftlane_proto.v1 import drafter_pb2, model_pb2
from draftlane_proto.wire import fusion_to_wire
from draftlane_runtime.heads.runner import HeadStem, Piece, RecordedHead
from draftlane_runtime.loading.head_assembly import Head


class HeadService(DrafterServicer, ModelService[Head]):
    def __init__(self, model: Head) -> None:
        super().__init__(model)
        self._vector_bytes = model.fusion.vector_bytes
        self.versions = Versions(model, time.monotonic)
        self.identity["head_digest"] = model.digest
        if model.runner.max_depth < MAX_DEPTH:
            self.identity["max_depth"] = model.runner.max_depth

    def Info(self, request: model_pb2.InfoRequest, context: grpc.ServicerContext) -> model_pb2.InfoResponse:
        reply = super().Info(request, context)
        reply.fusion.CopyFrom(fusion_to_wire(self.model.fusion))
        reply.head_versions.extend(self.versions.digests)
        return reply

    def GetFusion(
        self, request: drafter_pb2.GetFusionRequest, context: grpc.ServicerContext
    ) -> Iterator[drafter_pb2.GetFusionResponse]:
        weights = self.model.fusion_weights
        for start in range(0, len(weights), PIECE_BYTES):
            yield drafter_pb2.GetFusionResponse(weights=weights[start : start + PIECE_BYTES])

    def PutVersion(
        self, request_iterator: Iterator[drafter_pb2.PutVersionRequest], context: grpc.ServicerContext
    ) -> drafter_pb2.PutVersionResponse:
        first = next(request_iterator, drafter_pb2.PutVersionRequest())
        pieces = (request.weights for request in self.until_stopping(itertools.chain([first], request_iterator)))
        with self.reporting_errors(context, ()):
            self.versions.put(first.digest, pieces, lambda: self.lock.turn(context.is_active))
        return drafter_pb2.PutVersionResponse()

    def DropVersions(
        self, request: drafter_pb2.DropVersionsRequest, context: grpc.ServicerContext
    ) -> drafter_pb2.DropVersionsResponse:
        with self.call(context):
            self.versions.drop(request.digests)
        return drafter_pb2.DropVersionsResponse()

    def propose(self, holds: Sequence[Hold]) -> list[Chain]:
        """Makes one call of the backend for each version that the holds name."""
        chains: dict[int, Chain] = {}
        for version in dict.fromkeys(hold.version for hold in holds):
            own = {index: hold for index, hold in enumerate(holds) if hold.version == version}
            if head := self.versions.use(version):
                chains.update(zip(own, self._propose(head, list(own.values())), strict=True))
            else:
                chains.update({index: Chain(Status(Outcome.VERSION_MISSING)) for index in own})
        return [chains[index] for index in range(len(holds))]

    def _propose(self, head: RecordedHead, holds: Sequence[Hold]) -> list[Chain]:
        runner = self.model.runner
        chains = [Chain() for _ in holds]
        opened = []
        for hold, chain in zip(holds, chains, strict=True):
            try:
                opened.append((hold, chain, *self._open(hold)))
            except REFUSALS as refusal:
                chain.status = status_of(refusal)
        tokens = []
        features = []
        drafting = []
        for hold, chain, lane, new, context in opened:
            tokens.append(Piece(lane.pages, len(lane.history), new))
            for position, vectors in context.add(hold.features, self._vector_bytes):
                following = _tokens_at(lane, new, position + 1, len(vectors) // self._vector_bytes)
                features.append(Piece(lane.pages, position, following, vectors))
            # Only now, so that no draft takes the page that another lane's own token needs.
            if stem := self._stem(hold, lane, context):
                if matcher := matcher_for(self.grammars, hold, chain, lane, new):
                    stem.draws.masks = _known_masks(matcher, min(stem.depth, runner.max_rows // len(holds)))
                drafting.append((chain, stem))
        try:
            all_drafts = runner.run(head, tokens, features, [stem for _, stem in drafting])
        except BaseException:
            for _, _, lane, _, _ in opened:  # their pages may hold another lane's keys
                lane.features.clear()
            raise
        for (chain, _), drafts in zip(drafting, all_drafts, strict=True):
            chain.fill(drafts)
        for _, chain, lane, new, context in opened:
            chain.missing, chain.num_missing = context.missing(runner.reach)
            self.lanes.commit(lane, new, shareable=context.num_whole)
        return chains

    def _open(self, hold: Hold) -> tuple[CachedLane, list[int], HeadContext]:
        last = hold.entry.end - 1
        size = self._vector_bytes
        for position, vectors in hold.features:
            if not vectors or len(vectors) % size or position + len(vectors) // size > last:
                raise InvalidRequestError(f"features must be whole vectors of {size} bytes, before the last token")
        entry = hold.entry
        if hold.version:  # its keys differ from every other version's
            entry = replace(
                entry, adapter_digest=hashlib.sha256((entry.adapter_digest + hold.version).encode()).hexdigest()
            )
        lane, new = self.lanes.open(entry)
        context = HeadContext(lane, last)
        if hold.depth and last:
            self.lanes.reopen(lane, last - 1)
        return lane, new, context

    def _stem(self, hold: Hold, lane: CachedLane, context: HeadContext) -> HeadStem | None:
        runner = self.model.runner
        entry = hold.entry
        size = self._vector_bytes
        last = entry.end - 1
        depth = min(hold.depth, runner.max_depth, self.lanes.max_context - entry.end + 1)
        latest = next((vectors for position, vectors in hold.features if position + len(vectors) // size == last), None)
        if not (depth and latest and self.lanes.make_room(lane, last + runner.rows_needed(depth))):
            return None
        return HeadStem(
            entry.tokens[-1:],
            last,
            lane.pages,
            first_draw(entry),
            depth,
            hold.min_chance,
            feature=memoryview(latest)[-size:],
            visible=context.visible(),
        )


def _known_masks(matcher: Matcher, depth: int) -> list[bytes]:
    """The masks that are known before drafting.

    A head drafts without returning to the host, so it can be masked only up to the first choice that the grammar leaves
    it.
    """
    masks = []
    forced = matcher.outlook().forced
    with suppress(GrammarMissingError, InvalidRequestError):
        for count in range(min(depth, len(forced) + 1)):
            masks.append(matcher.after(forced[:count]).mask())
    return masks


def _tokens_at(lane: CachedLane, new: list[int], start: int, count: int) -> list[int]:
    held = lane.history.tokens
    return held[start : start + count] + new[max(0, start - len(held)) : max(0, start + count - len(held))]
