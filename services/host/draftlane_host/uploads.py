"""The content that callers have uploaded and that lanes name by digest, such as grammars and heads' fusions.

Any of it may be dropped. A lane that names missing content is told so, and its coordinator uploads that again.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

Key = TypeVar("Key")
Content = TypeVar("Content")


class UploadTable(Generic[Key, Content]):
    """Any thread may use it. No method waits for an upload, so a pass can look content up at any time."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._entries: OrderedDict[Key, tuple[Content, float]] = OrderedDict()  # with its last use, oldest first

    def __len__(self) -> int:
        return len(self._entries)

    def use(self, key: Key, only_if: Callable[[Content], bool] = lambda content: True) -> Content | None:
        """Returns the content if it is here and passes the test, and counts that as a use."""
        with self._lock:
            if key not in self._entries:
                return None
            content, _ = self._entries[key]
            if not only_if(content):
                return None
            self._note_use(key, content)
            return content

    def add(self, key: Key, content: Content) -> None:
        with self._lock:
            self._note_use(key, content)

    def remove(self, key: Key) -> Content:
        with self._lock:
            return self._entries.pop(key)[0]

    def by_last_use(self, idle_seconds: float | None = None) -> dict[Key, Content]:
        """Lists the content, longest unused first. With `idle_seconds`, it lists only what has been idle for longer."""
        with self._lock:
            now = self._clock()
            return {
                key: content
                for key, (content, used_at) in self._entries.items()
                if idle_seconds is None or now - used_at > idle_seconds
            }

    def _note_use(self, key: Key, content: Content) -> None:
        self._entries[key] = content, self._clock()
        self._entries.move_to_end(key)
