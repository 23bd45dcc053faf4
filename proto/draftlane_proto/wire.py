"""Conversions between the shared dataclasses and their messages."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from draftlane_proto.fusion import Features, Fusion
from draftlane_proto.grammar import Grammar, Part
from draftlane_proto.messages import (
    Ahead,
    Chain,
    Demand,
    Entry,
    Guess,
    Hold,
    Leaf,
    Outcome,
    Share,
    Status,
    TokenLogprobs,
    Verdict,
    WeightsVersion,
    Window,
)
from draftlane_proto.sampling import Sampling
from draftlane_proto.splicing import join_propose_request, split_step_response
from draftlane_proto.v1 import drafter_pb2, model_pb2, target_pb2

_OUTCOMES_TO_WIRE = {outcome: model_pb2.Outcome.Value(f"OUTCOME_{outcome.name}") for outcome in Outcome}
_OUTCOMES_FROM_WIRE = {number: outcome for outcome, number in _OUTCOMES_TO_WIRE.items()}


def sampling_to_wire(sampling: Sampling) -> model_pb2.Sampling:
    return model_pb2.Sampling(
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        seed=(sampling.seed or 0) % 2**64,
        logit_bias=sampling.logit_bias,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        min_tokens=sampling.min_tokens,
        logprobs=sampling.logprobs,
        processed_logprobs=sampling.processed_logprobs,
    )


def sampling_from_wire(message: model_pb2.Sampling) -> Sampling:
    """Raises InvalidRequestError if a setting is out of range."""
    return _parse_sampling(message.SerializeToString(deterministic=True))


@lru_cache(maxsize=512)
def _parse_sampling(encoded: bytes) -> Sampling:
    """Parses sampling settings, and caches the result.

    A lane sends the same settings in every round, and a thousand biases take over a millisecond to read and check.
    """
    message = model_pb2.Sampling.FromString(encoded)
    return Sampling(
        temperature=message.temperature,
        top_k=message.top_k,
        top_p=message.top_p if message.HasField("top_p") else 1.0,
        min_p=message.min_p,
        seed=message.seed,
        logit_bias=dict(message.logit_bias),
        repetition_penalty=message.repetition_penalty if message.HasField("repetition_penalty") else 1.0,
        presence_penalty=message.presence_penalty,
        frequency_penalty=message.frequency_penalty,
        min_tokens=message.min_tokens,
        logprobs=message.logprobs if message.HasField("logprobs") else None,
        processed_logprobs=message.processed_logprobs,
    )


def entry_to_wire(entry: Entry, sampling: model_pb2.Sampling) -> model_pb2.LaneEntry:
    """Converts an entry.

    The caller converts its sampling once, since that never changes and many biases are slow to convert.
    """
    return model_pb2.LaneEntry(
        key=entry.key,
        sequence=entry.sequence,
        position=entry.position,
        history_hash=entry.history_hash,
        tokens=entry.tokens,
        sampling=sampling,
        prompt_length=entry.prompt_length,
        cache_salt=entry.salt,
        earlier_tokens=entry.earlier,
        request_id=entry.request_id,
        traceparent=entry.traceparent,
        grammar_digest=entry.grammar_digest,
        adapter_digest=entry.adapter_digest,
    )


def entry_from_wire(lane: model_pb2.LaneEntry) -> Entry:
    return Entry(
        key=lane.key,
        sequence=lane.sequence,
        position=lane.position,
        history_hash=lane.history_hash,
        tokens=lane.tokens[:],
        sampling=sampling_from_wire(lane.sampling),
        prompt_length=lane.prompt_length,
        salt=lane.cache_salt,
        earlier=lane.earlier_tokens,
        request_id=lane.request_id,
        traceparent=lane.traceparent,
        grammar_digest=lane.grammar_digest,
        adapter_digest=lane.adapter_digest,
    )


def grammar_to_wire(grammar: Grammar) -> model_pb2.Grammar:
    return model_pb2.Grammar(parts=[model_pb2.GrammarPart(**part._asdict()) for part in grammar.parts])


def grammar_from_wire(grammar: model_pb2.Grammar) -> Grammar:
    return Grammar(tuple(Part(part.name, part.syntax, part.text) for part in grammar.parts))


def fusion_to_wire(fusion: Fusion) -> model_pb2.Fusion:
    return model_pb2.Fusion(**asdict(fusion))


def fusion_from_wire(fusion: model_pb2.Fusion) -> Fusion:
    return Fusion(
        digest=fusion.digest,
        hidden_size=fusion.hidden_size,
        num_layers=fusion.num_layers,
        norm=fusion.norm,
        epsilon=fusion.epsilon,
        taps=tuple(fusion.taps),
        is_raw=fusion.is_raw,
    )


def _features_from_wire(messages: Iterable[model_pb2.Features]) -> list[Features]:
    return [Features(each.position, each.vectors) for each in messages]


def window_to_wire(window: Window, sampling: model_pb2.Sampling) -> target_pb2.Window:
    message = undrafted_window_to_wire(window, sampling)
    add_drafts(message, window)
    return message


def undrafted_window_to_wire(window: Window, sampling: model_pb2.Sampling) -> target_pb2.Window:
    """Converts all of a window that is known before its hold has been answered."""
    return target_pb2.Window(
        lane=entry_to_wire(window.entry, sampling),
        sample=window.sample,
        want_logits_digests=window.want_digests,
        max_length=window.max_length,
        stops_at_eos=window.stops_at_eos,
        scored=window.scored,
        scored_alternatives=window.scored_alternatives,
    )


def add_drafts(message: target_pb2.Window, window: Window) -> None:
    """Adds the rest: its drafts, and what its drafter needs from the pass."""
    message.drafts.extend(window.drafts)
    for accepted, token in window.leaves:
        message.leaves.add(accepted=accepted, token=token)
    message.fusion_digest = window.fusion_digest
    if window.defers_features:
        message.defers_features = True
    if window.choices:
        message.choices = window.choices
    if window.recompute:
        message.recompute.start = window.recompute.start
        message.recompute.end = window.recompute.stop


def window_from_wire(message: target_pb2.Window) -> Window:
    window = Window(
        entry_from_wire(message.lane),
        sample=message.sample,
        drafts=message.drafts[:],
        want_digests=message.want_logits_digests,
        max_length=message.max_length,
        stops_at_eos=message.stops_at_eos,
        choices=message.choices,
    )
    if leaves := message.leaves:
        window.leaves = [Leaf(leaf.accepted, leaf.token) for leaf in leaves]
    if digest := message.fusion_digest:
        window.fusion_digest = digest
        window.defers_features = message.defers_features
        if message.HasField("recompute"):
            window.recompute = range(message.recompute.start, message.recompute.end)
    if scored := message.scored:
        window.scored = scored
        window.scored_alternatives = message.scored_alternatives
    return window


def encode_propose_request(holds: Iterable[tuple[Hold, model_pb2.Sampling]]) -> bytes:
    messages = []
    for hold, sampling in holds:
        ahead = drafter_pb2.Ahead(drafts=hold.ahead.drafts, guesses=hold.ahead.guesses) if hold.ahead else None
        lane = entry_to_wire(hold.entry, sampling)
        message = drafter_pb2.Hold(
            lane=lane, depth=hold.depth, min_chance=hold.min_chance, ahead=ahead, version=hold.version
        )
        messages.append((message, hold.features))
    return join_propose_request(messages)


def hold_from_wire(hold: drafter_pb2.Hold) -> Hold:
    ahead = Ahead(hold.ahead.drafts[:], hold.ahead.guesses[:]) if hold.HasField("ahead") else None
    entry = entry_from_wire(hold.lane)
    features = _features_from_wire(hold.features)
    return Hold(
        entry, depth=hold.depth, min_chance=hold.min_chance, ahead=ahead, features=features, version=hold.version
    )


def status_to_wire(status: Status) -> model_pb2.LaneStatus:
    return model_pb2.LaneStatus(
        outcome=_OUTCOMES_TO_WIRE[status.outcome],
        held_length=status.held_length,
        detail=status.detail,
        cached_tokens=status.cached_tokens,
    )


def status_from_wire(status: model_pb2.LaneStatus) -> Status:
    outcome = _OUTCOMES_FROM_WIRE.get(status.outcome, Outcome.INVALID)
    return Status(outcome, held_length=status.held_length, detail=status.detail, cached_tokens=status.cached_tokens)


def _fill_verdict(verdict: Verdict, message: target_pb2.Verdict) -> None:
    """Writes a verdict into its message in place, since a pass has many and each copy costs as much again."""
    status = verdict.status
    wire_status = message.status
    if status.outcome is Outcome.OK:
        wire_status.outcome = model_pb2.OUTCOME_OK
        wire_status.cached_tokens = status.cached_tokens
    else:
        wire_status.CopyFrom(status_to_wire(status))
    message.tokens.extend(verdict.tokens)
    if verdict.lane_key:
        message.lane_key = verdict.lane_key
        message.position = verdict.position
    if verdict.features_ticket:
        message.features_ticket = verdict.features_ticket
    if verdict.choices:
        message.choices = verdict.choices
    if verdict.lacks_fusion:
        message.lacks_fusion = True
    for position, vectors in verdict.features:
        message.features.add(position=position, vectors=bytes(vectors))
    for digest in verdict.digests:
        message.logits_digests.append(bytes.fromhex(digest))
    if verdict.forced:
        message.forced.extend(verdict.forced)
    if verdict.logprobs or verdict.scores:
        message.logprobs.extend(map(_logprobs_to_wire, verdict.logprobs))
        message.scores.extend(map(_logprobs_to_wire, verdict.scores))


def _logprobs_to_wire(row: TokenLogprobs) -> target_pb2.Logprobs:
    tokens = [token for token, _ in row.top]
    logprobs = [logprob for _, logprob in row.top]
    return target_pb2.Logprobs(logprob=row.logprob, top_tokens=tokens, top_logprobs=logprobs)


def _logprobs_from_wire(row: target_pb2.Logprobs) -> TokenLogprobs:
    return TokenLogprobs(row.logprob, tuple(zip(row.top_tokens, row.top_logprobs, strict=True)))


def step_response(verdicts: Iterable[Verdict], ahead: Iterable[Verdict] = (), **fields: Any) -> target_pb2.StepResponse:
    response = target_pb2.StepResponse(**fields)
    for messages, own in ((response.verdicts, verdicts), (response.ahead, ahead)):
        for verdict in own:
            _fill_verdict(verdict, messages.add())
    return response


def verdict_from_wire(message: target_pb2.Verdict) -> Verdict:
    verdict = Verdict(status_from_wire(message.status), message.tokens[:])
    verdict.lane_key = message.lane_key
    verdict.position = message.position
    verdict.lacks_fusion = message.lacks_fusion
    verdict.features_ticket = message.features_ticket
    verdict.choices = message.choices
    if features := message.features:
        verdict.features = _features_from_wire(features)
    if rows := message.logprobs:
        verdict.logprobs = list(map(_logprobs_from_wire, rows))
    if rows := message.scores:
        verdict.scores = list(map(_logprobs_from_wire, rows))
    if forced := message.forced:
        verdict.forced = forced[:]
    if digests := message.logits_digests:
        verdict.digests = [digest.hex() for digest in digests]
    return verdict


def decode_step_response(encoded: bytes, *, has_features: bool) -> tuple[target_pb2.StepResponse, list[Verdict]]:
    """Returns the response and its verdicts, whose features are views of `encoded`."""
    if not has_features:
        response = target_pb2.StepResponse.FromString(encoded)
        return response, list(map(verdict_from_wire, response.verdicts))
    response, features = split_step_response(encoded)
    verdicts = list(map(verdict_from_wire, response.verdicts))
    for verdict, own in zip(verdicts, features, strict=True):
        verdict.features = own or ()
    return response, verdicts


def chain_to_wire(chain: Chain) -> drafter_pb2.Chain:
    message = drafter_pb2.Chain(
        status=status_to_wire(chain.status), tokens=chain.tokens, chances=chain.chances, runners_up=chain.runners_up
    )
    if chain.free or chain.lacks_grammar:
        message.free.extend(chain.free)
        message.lacks_grammar = chain.lacks_grammar
    if missing := chain.missing:
        message.missing.start = missing.start
        message.missing.end = missing.stop
        message.num_missing = chain.num_missing
    for g in chain.guesses:
        message.guesses.add(
            accepted=g.accepted, token=g.token, tokens=g.tokens, chances=g.chances, runners_up=g.runners_up, free=g.free
        )
    return message


def chain_from_wire(chain: drafter_pb2.Chain) -> Chain:
    guesses = [
        Guess(g.accepted, g.token, tokens=g.tokens[:], chances=g.chances[:], runners_up=g.runners_up[:], free=g.free[:])
        for g in chain.guesses
    ]
    status = status_from_wire(chain.status)
    made = Chain(status, guesses, tokens=chain.tokens[:], chances=chain.chances[:], runners_up=chain.runners_up[:])
    made.free = chain.free[:]
    made.lacks_grammar = chain.lacks_grammar
    if chain.num_missing:
        made.missing = range(chain.missing.start, chain.missing.end)
        made.num_missing = chain.num_missing
    return made


def demand_to_wire(demand: Demand) -> model_pb2.Demand:
    return model_pb2.Demand(
        coordinator_id=demand.coordinator_id,
        held_pages=demand.held_pages,
        reserved_pages=demand.reserved_pages,
        waiting_pages=demand.waiting_pages,
        waiting_lane=demand.waiting_lane,
        decoding_lanes=demand.decoding_lanes,
    )


def demand_from_wire(demand: model_pb2.Demand) -> Demand:
    return Demand(
        coordinator_id=demand.coordinator_id,
        held_pages=demand.held_pages,
        reserved_pages=demand.reserved_pages,
        waiting_pages=demand.waiting_pages,
        waiting_lane=demand.waiting_lane,
        decoding_lanes=demand.decoding_lanes,
    )


def share_to_wire(share: Share) -> model_pb2.Share:
    return model_pb2.Share(
        pages_set_aside=share.pages_set_aside,
        is_exceeded=share.is_exceeded,
        other_decoding_lanes=share.other_decoding_lanes,
    )


def share_from_wire(share: model_pb2.Share) -> Share:
    return Share(
        pages_set_aside=share.pages_set_aside,
        is_exceeded=share.is_exceeded,
        other_decoding_lanes=share.other_decoding_lanes,
    )


def weights_to_wire(version: WeightsVersion) -> model_pb2.WeightsVersion:
    return model_pb2.WeightsVersion(serial=version.serial, folder=version.folder, digest=version.digest)


def weights_from_wire(version: model_pb2.WeightsVersion) -> WeightsVersion:
    return WeightsVersion(version.serial, version.folder, version.digest)
