"""Who is over a fair share of something that all requests fill together, such as the queue or a pool of memory."""

from collections import Counter
from collections.abc import Iterable

from draftlane.turns import Owner

# A key's share is for all its tenants. But one of them may have filled it, so the others can go this far past it.
_KEY_OVERDRAFT = 2


class Shares:
    """What each API key and each tenant holds at one moment."""

    def __init__(self, holdings: Iterable[tuple[Owner, int]]) -> None:
        self._by_key = Counter[str]()
        self._by_tenant = Counter[Owner]()
        for owner, amount in holdings:
            if amount:
                self._by_key[owner.key] += amount
                self._by_tenant[owner] += amount

    def is_fair(self, owner: Owner, amount: int, capacity: float) -> bool:
        """Whether the owner would be within its share with this much more. Those who hold any get equal shares."""
        key_share = capacity / len({*self._by_key, owner.key})
        key_total = self._by_key[owner.key] + amount
        if key_total <= key_share:
            return True
        tenants = {each for each in self._by_tenant if each.key == owner.key} | {owner}
        return self._by_tenant[owner] + amount <= key_share / len(tenants) and key_total <= _KEY_OVERDRAFT * key_share

    def heaviest(self) -> Owner:
        """The tenant that holds the most, of the key that holds the most."""
        ((key, _),) = self._by_key.most_common(1)
        return max((each for each in self._by_tenant if each.key == key), key=self._by_tenant.__getitem__)
