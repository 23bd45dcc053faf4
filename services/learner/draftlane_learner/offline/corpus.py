"""The replies that the target has written, each in a file of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from draftlane_proto.errors import DraftlaneError, InvalidRequestError
from draftlane_proto.history import History
from draftlane_proto.learner_wire import sample_from_wire, sample_to_wire
from draftlane_proto.samples import Sample
from draftlane_proto.v1 import learner_pb2

_SUFFIX = ".sample"


class _Source(NamedTuple):
    """A reply that has the taps of part of a prompt."""

    name: str
    first: int


class Corpus:
    """A reply has no taps for the start of its prompt if the target had that cached.

    A position's taps are the same bits in every text that begins alike, so they are read from the reply that has them.
    """

    def __init__(self, folder: Path, vector_bytes: int) -> None:
        self._folder = folder
        self._vector_bytes = vector_bytes
        self._sources: dict[int, _Source] = {}  # by the hash of the tokens up to a position
        folder.mkdir(mode=0o700, exist_ok=True)
        self.size_bytes = sum(path.stat().st_size for path in folder.glob(f"*{_SUFFIX}"))

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def write(self, name: str, sample: Sample) -> None:
        draft = self._folder / "unfinished"
        self.size_bytes += draft.write_bytes(sample_to_wire(sample).SerializeToString())
        draft.replace(self._path(name))

    def scan(self) -> Iterator[tuple[str, Sample]]:
        """Yields every reply as it is stored. After that, `read` knows where to find each prompt's taps."""
        starts = set[int]()
        names = sorted(path.stem for path in self._folder.glob(f"*{_SUFFIX}"))
        for name in names:
            sample = self._read_stored(name)
            starts.add(sample.first)
            yield name, sample
        for name in names if starts != {0} else ():
            sample = self._read_stored(name)
            history = History(sample.tokens)
            for end in starts.intersection(range(sample.first + 1, len(sample.tokens))):
                key = history.hash_before(end)
                if key not in self._sources or sample.first < self._sources[key].first:
                    self._sources[key] = _Source(name, sample.first)

    def read(self, name: str) -> Sample:
        sample = self._read_stored(name)
        history = History(sample.tokens[: sample.first])
        while sample.first and (source := self._sources.get(history.hash_before(sample.first))):
            earlier = self._read_stored(source.name).features[: (sample.first - source.first) * self._vector_bytes]
            sample = replace(sample, first=source.first, features=earlier + sample.features)
        return sample

    def read_all(self, names: Sequence[str]) -> list[Sample]:
        return list(map(self.read, names))

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}{_SUFFIX}"

    def _read_stored(self, name: str) -> Sample:
        path = self._path(name)
        try:
            sample = sample_from_wire(learner_pb2.Sample.FromString(path.read_bytes()))
            sample.require_shape(self._vector_bytes)
        except (DecodeError, InvalidRequestError):
            raise DraftlaneError(f"{path} is damaged: delete it, and run the command again") from None
        return sample
