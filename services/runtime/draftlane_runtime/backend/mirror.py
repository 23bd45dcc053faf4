"""Rank 0 makes every call, and the other ranks repeat it. They all recorded the same programs, in the same order."""

from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from draftlane_runtime.backend.group import Ranks, talking
from draftlane_runtime.backend.interface import Backend, Call, Program

_HEAD_WORDS = 2048  # most calls fit this first message
_CALLS_AHEAD = 4  # that may be on their way
_NOTICE = -1  # in place of the count of launches


class Notice(IntEnum):
    """The first word of a notice. It is also the tag of any bytes that go with it."""

    READ_PAGES = 0
    WRITE_PAGES = 1
    WRITE_ADAPTER = 2
    UPDATE_WEIGHTS = 3


def transfer(start: Callable[..., Any], arrays: Sequence[NDArray[Any]], peer: int, tag: int) -> Callable[[], object]:
    """Starts sending or receiving the arrays that go with a notice. Returns what waits for that."""
    with talking():
        works = [start([torch.from_numpy(each)], peer, tag) for each in arrays]

    def wait() -> None:
        with talking():
            for work in works:
                work.wait()

    return wait


def _programs(backend: Backend) -> list[Program]:
    return [each for program in backend.programs for each in (program, program.with_taps())]


def _pieces(words: Tensor) -> list[Tensor]:
    return [piece for piece in (words[:_HEAD_WORDS], words[_HEAD_WORDS:]) if len(piece)]


class Announcer:
    """A message is its length, how many launches it has, those, and the upload."""

    def __init__(self, backend: Backend, ranks: Ranks) -> None:
        self._ranks = ranks
        self._numbers = {program: number for number, program in enumerate(_programs(backend))}
        self._sent: deque[list[Any]] = deque()

    def __call__(self, call: Call) -> None:
        launches = [word for program, rows in call.launches for word in (self._numbers[program], rows)]
        self._send(array("i", [len(launches), *launches]) + call.upload)

    def notify(self, words: Sequence[int]) -> None:
        """Tells the other ranks something that is no call, and must keep its place among the calls."""
        self._send(array("i", [_NOTICE, *words]))

    def _send(self, words: "array[int]") -> None:
        length = 1 + len(words)
        message = array("i", [length]) + words
        message.frombytes(bytes(4 * max(0, _HEAD_WORDS - length)))
        pieces = _pieces(torch.frombuffer(message, dtype=torch.int32))
        ranks = self._ranks
        with talking():
            self._sent.append([ranks.calls.send([piece], peer, 0) for peer in ranks.peers for piece in pieces])
            for work in self._sent.popleft() if len(self._sent) > _CALLS_AHEAD else ():
                work.wait()


def announced_calls(
    backend: Backend, ranks: Ranks, destination: Tensor, on_notice: Callable[[Sequence[int]], None]
) -> Iterator[Call]:
    programs = _programs(backend)
    head = torch.zeros(_HEAD_WORDS, dtype=torch.int32)
    while True:
        with talking():
            ranks.calls.recv([head], 0, 0).wait()
            words = array("i", head.numpy().tobytes())
            if (length := words[0]) > _HEAD_WORDS:
                ranks.calls.recv([rest := torch.empty(length - _HEAD_WORDS, dtype=torch.int32)], 0, 0).wait()
                words.frombytes(rest.numpy().tobytes())
        if words[1] == _NOTICE:
            on_notice(words[2:length])
            continue
        launches = [(programs[words[at]], words[at + 1]) for at in range(2, 2 + words[1], 2)]
        yield Call(words[2 + words[1] : length], destination, launches)
