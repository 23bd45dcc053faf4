"""The adapters that requests may name, and the model that each is for."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from draftlane.errors import InvalidRequestError, ModelNotFoundError
from draftlane.lanes.adapter import HUB_NAME, Adapter

MAX_ADAPTERS = 1024

# The words by which a publisher's copy of a model, or a quantized one, differs from it in name.
_OF_A_COPY = re.compile(
    r"meta|hf|unsloth|bnb|awq|gptq|quantized|dynamic|static|block|\dbit|(int|fp|bf|nvfp|mxfp)\d+|w\da\d+"
)


class Base(NamedTuple):
    """What is known of a served model's origin."""

    names: Sequence[str]  # what it was loaded from, and what requests call it
    is_from_hub: bool  # a folder's name says nothing of what is in it


class Adapters:
    def __init__(self, first: Sequence[Adapter]) -> None:
        self._by_name = {adapter.name: adapter for adapter in first}
        self._parents: dict[str, str] = {}  # by name, once a target has answered

    def __iter__(self) -> Iterator[Adapter]:
        return iter(list(self._by_name.values()))

    def find(self, name: str | None) -> Adapter | None:
        return self._by_name.get(name) if name else None

    def add(self, adapter: Adapter, parent: str) -> None:
        """Adds an adapter, or replaces the one of its name. Lanes keep the version that they have."""
        if adapter.name not in self._by_name and len(self._by_name) >= MAX_ADAPTERS:
            raise InvalidRequestError(f"this gateway has its limit of {MAX_ADAPTERS} adapters: unload one")
        self._by_name[adapter.name] = adapter
        self._parents[adapter.name] = parent

    def remove(self, name: str) -> None:
        if not self._by_name.pop(name, None):
            raise ModelNotFoundError(f"this gateway has no adapter {name!r}")
        self._parents.pop(name, None)

    def parent_of(self, adapter: Adapter) -> str | None:
        return self._parents.get(adapter.name)


def choose_parent(adapter: Adapter, bases: Mapping[str, Base]) -> str:
    """The model that the adapter's config names, or else the only one that it could be for."""
    if adapter.name in (name for base in bases.values() for name in base.names):
        raise InvalidRequestError(f"{adapter.name} is the name of a model, so it cannot be an adapter's")
    named = [model for model, base in bases.items() if _stem(adapter.base) in map(_stem, base.names)]
    possible = [model for model, base in bases.items() if not (base.is_from_hub and HUB_NAME.fullmatch(adapter.base))]
    if len(parents := named or possible) == 1:
        return parents[0]
    made_for = f"adapter {adapter.name} was made for {adapter.base or 'a model that it does not name'}"
    cure = "if that is the same model, name it so in the adapter's base_model_name_or_path"
    raise InvalidRequestError(f"{made_for}, and this gateway serves {', '.join(bases)}: {cure}")


def _stem(name: str) -> list[str]:
    words = re.split(r"[-_.]", name.rstrip("/").rpartition("/")[2].lower())
    return [word for word in words if not _OF_A_COPY.fullmatch(word)]
