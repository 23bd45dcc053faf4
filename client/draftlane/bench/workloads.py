"""Named sets of prompts."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources

from draftlane.request import Message


@dataclass(frozen=True)
class Workload:
    name: str
    conversations: Sequence[Sequence[Message]]
    origins: Sequence[str] = ()  # where each came from, for errors
    templated: bool = True  # False for a model with no chat template, which continues the text instead

    def origin(self, index: int) -> str:
        return self.origins[index % len(self.origins)] if self.origins else f"{self.name} prompt {index}"

    def prompt(self, index: int) -> list[Message] | str:
        messages = self.messages(index)
        return messages if self.templated else "\n\n".join(message.content for message in messages)

    def messages(self, index: int) -> list[Message]:
        """A different prompt for every index. Once the set runs out, it comes round again, numbered."""
        lap, place = divmod(index, len(self.conversations))
        first, *rest = self.conversations[place]
        return [replace(first, content=f"({lap + 1}) {first.content}") if lap else first, *rest]


def built_in_workloads() -> list[Workload]:
    def read(name: str) -> Workload:
        lines = (resources.files("draftlane.bench") / "prompts" / f"{name}.jsonl").read_bytes().splitlines()
        return Workload(name, [[Message("user", json.loads(line)["prompt"])] for line in lines])

    return [read("code"), read("chat")]
