"""Conversions between the shared dataclasses and their messages."""

from functools import lru_cache

from draftlane_proto.sampling import Sampling
from draftlane_proto.v1 import model_pb2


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
    )


def sampling_from_wire(message: model_pb2.Sampling) -> Sampling:
    """Raises InvalidRequestError if a setting is out of range."""
    return _parse_sampling(message.SerializeToString(deterministic=True))


@lru_cache(maxsize=512)
def _parse_sampling(encoded: bytes) -> Sampling:
    """A lane sends the same one in every round, and a thousand biases take over a millisecond to read and check."""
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
    )
