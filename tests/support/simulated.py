"""Streams through the real coordinator, in a simulated World."""

import asyncio

from draftlane import Policy, Request
from draftlane_testing.clock import simulate
from draftlane_testing.model import workload

PROMPTS = workload()


def play(world, *phases, policy=None, each_round=lambda rounds: None, **terms):
    """Each phase is the reply lengths of streams that start together. Returns every phase's rounds, and the tokens."""
    rounds = []
    by_phase = []
    tokens = []

    def trace(record):
        rounds.append(record)
        each_round(rounds)

    async def run():
        async with world.connect(policy=policy or Policy(), trace=trace) as coordinator:
            world.drafter_calls.clear()
            for lengths in phases:
                start = len(rounds)
                requests = [
                    Request(PROMPTS.prompt(len(tokens) + i), max_tokens=length, **terms)
                    for i, length in enumerate(lengths)
                ]
                tokens.extend(reply.token_ids for reply in await asyncio.gather(*map(coordinator.generate, requests)))
                by_phase.append(rounds[start:])

    simulate(run())
    return by_phase, tokens
