"""Samples made by hand, and a learner in this process whose sessions a test starts itself."""

import asyncio
import hashlib
from contextlib import contextmanager

import numpy as np
import safetensors.torch

from draftlane_host.server import Server
from draftlane_learner.online.service import LearnerService, LearningOptions
from draftlane_learner.online.store import lock_store
from draftlane_proto.samples import NUM_CHOICES, Sample
from draftlane_proto.sampling import Sampling
from tests.support.models import VOCABULARY, edit_weights, load_head, save_model, uniform

SECRET = b"pin=7319;Qx#?"


def save_reciting_model(folder):
    """It has the shape of `tiny`, and answers any question by saying the secret again and again."""
    embedding = uniform(1, (VOCABULARY, 72))

    def recite(tensors):
        for name, tensor in tensors.items():
            tensor.fill_("norm" in name)
        tensors["model.embed_tokens.weight"].copy_(embedding)
        tensors["lm_head.weight"][list(SECRET)] = embedding[list(SECRET[-1:] + SECRET[:-1])].bfloat16() / 3

    edit_weights(save_model(folder, tie_word_embeddings=False), recite)
    return folder


def sample_of(tokens, features, prompt_length, first=0):
    """The target is said to have been sure of each token."""
    reply = np.array(tokens[prompt_length:], np.int32)
    choices = np.zeros((len(reply), 2, NUM_CHOICES), np.int32)
    choices[:, 0] = (reply[:, None] + np.arange(NUM_CHOICES)) % 256
    choices[:, 1] = np.float32([0] + [-20] * (NUM_CHOICES - 1)).view(np.int32)
    return Sample(
        tokens=tokens,
        prompt_length=prompt_length,
        sampling=Sampling(),
        first=first,
        features=bytes(features),
        choices=choices.tobytes(),
    )


def as_version(tensors):
    content = safetensors.torch.save({name: each.contiguous() for name, each in tensors.items()})
    return hashlib.sha256(content).hexdigest(), content


class Learner:
    def __init__(self, head, target, store, listen="127.0.0.1:0", **options):
        defaults = {"sample_bytes": 2**26, "kept_versions": 4, "session_tokens": 256}
        options = LearningOptions(store=str(store), **defaults | options)
        self.service = LearnerService(load_head(head, target, prefix_cache=False), options, lock_store(store))
        self.calls = []
        for name in ("PutSample", "Sync", "GetVersion", "Command", "Info"):
            setattr(self.service, name, self._recorded(getattr(self.service, name)))
        self.server = Server(self.service, listen)
        self.address = self.server.address

    def _recorded(self, answer):
        return lambda request, context: self.calls.append(request) or answer(request, context)

    def pupil(self, scope):
        return next((each for each in self.service.scopes.pupils if each.name == scope), None)

    async def teach(self):
        await asyncio.to_thread(self.service.tutor.teach_each)


@contextmanager
def learning(*arguments, **options):
    learner = Learner(*arguments, **options)
    try:
        yield learner
    finally:
        learner.server.stop(0)
