"""Reserves rows for the next round, and decides which holds are worth paying for."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from draftlane.pricing.allocator import allocate
from draftlane.pricing.constants import SHARE_OF_WEAKEST
from draftlane.pricing.prices import Prices


class Prospect(NamedTuple):
    """What one lane could bring to the next round."""

    chances: Sequence[float]  # of the chain that a hold would bring, or of the drafts that it has
    is_copy: bool = False  # it has a copy or an overlapped chain, so it competes for rows and gets no hold
    catch_up_ms: float = 0.0  # one round's share of sending the drafter its backlog
    deferred_ms: float = 0.0  # what a round without a hold adds to that backlog


@dataclass(frozen=True, slots=True)
class Purchase:
    """The holds that were bought for the next round, and what is expected of that round."""

    depths: Sequence[int]
    hold_ms: float  # the price of the hold, padded to its deepest lane
    rows: int  # of the next pass
    tokens_per_ms: float
    # With no hold, the pass would have had only these drafts, which are none if running ahead is faster:
    copy_rows: int = 0
    copy_tokens: float = 0.0  # the tokens expected of those drafts
    saved_ms: float = 0.0  # the time that the holds are expected to save, compared with that pass


def worth(chances: Sequence[float], row_price: float) -> float:
    """The tokens that these drafts are expected to yield, less those that their rows would yield if spent elsewhere."""
    return sum([chance - row_price for chance in chances if chance > row_price])


def reserve(prospects: Sequence[Prospect], mandatory_rows: int, prices: Prices, last_hold_ms: float = 0.0) -> list[int]:
    """Sets rows aside for each lane's next drafts.

    Holds lengthen every round, which makes rows cheaper by comparison, so the last hold counts as overhead.
    """
    return allocate(
        [each.chances for each in prospects], mandatory_rows, prices.pass_ms, prices.overhead_ms + last_hold_ms
    )


def cap(prospects: Sequence[Prospect], reserved: Sequence[int], row_limit: int) -> list[int]:
    """Returns the depth on offer to each lane, cut so that the padded hold fits one pass."""
    depths = [0 if prospect.is_copy else rows for prospect, rows in zip(prospects, reserved, strict=True)]
    deepest = max(1, row_limit // max(1, len(depths) - depths.count(0)))
    return [depth if depth < deepest else deepest for depth in depths]


def pay(
    prospects: Sequence[Prospect],
    reserved: Sequence[int],
    offered: Sequence[int],
    mandatory_rows: int,
    prices: Prices,
    margin: float = 0.0,
    copy_margin: float = 0.0,
) -> Purchase:
    """Keeps the best k lanes, cut to the best depth, if that beats holding none by `margin`.

    With no hold, the copies are bought only if they beat plain decoding by `copy_margin`.

    Lanes take turns at holds. So while any is held, those left out run up a backlog that will have to be paid for, and
    a lane has only its turns in which to repay its catch-up.
    """
    copies = [each.chances[:rows] for each, rows in zip(prospects, reserved, strict=True) if rows and each.is_copy]
    base_tokens = mandatory_rows + sum(map(sum, copies))
    base_rows = mandatory_rows + sum(map(len, copies))
    pass_ms = prices.pass_ms
    hold_ms = prices.hold_ms
    copy_rate = base_tokens / (pass_ms[base_rows] + prices.overhead_ms)
    plain_rate = mandatory_rows / prices.plain_ms(mandatory_rows)
    base_rate = max(copy_rate, plain_rate)
    copies_pay = copy_rate > plain_rate

    offers = []
    for lane, depth in enumerate(offered):
        if depth:
            expected = list(accumulate(prospects[lane].chances[:depth]))
            catch_up_ms = prospects[lane].catch_up_ms
            loss_a_row = (catch_up_ms * base_rate - expected[-1]) / depth
            offers.append((loss_a_row, lane, depth, expected, catch_up_ms))
    offers.sort()  # the best first
    takers = sum([bool(each.chances) and not each.is_copy for each in prospects])
    fixed_ms = prices.overhead_ms + sum([each.deferred_ms for each in prospects])

    best_rate = base_rate * (1 + margin)
    best = (0, 0, base_rows, base_tokens)
    for cut in range(1, max(offered, default=0) + 1):
        tokens = base_tokens
        rows = base_rows
        other_ms = fixed_ms
        all_catch_up_ms = 0.0
        deepest = 0
        for kept, (_, lane, depth, expected, catch_up_ms) in enumerate(offers, 1):
            if depth > cut:
                depth = cut
            if depth > deepest:
                deepest = depth
            tokens += expected[depth - 1]
            rows += depth
            other_ms -= prospects[lane].deferred_ms
            all_catch_up_ms += catch_up_ms
            drafter_ms = hold_ms[kept][deepest] + all_catch_up_ms * takers / kept
            rate = tokens / (pass_ms[rows] + other_ms + drafter_ms)
            if rate > best_rate:
                best_rate = rate
                best = (kept, deepest, rows, tokens)

    kept, deepest, rows, tokens = best
    if not kept:
        copy_rows = rows - mandatory_rows if copy_rate > plain_rate * (1 + copy_margin) else 0
        return Purchase([0] * len(prospects), 0.0, rows, base_rate, copy_rows=copy_rows)
    depths = [0] * len(prospects)
    for _, lane, depth, _, _ in offers[:kept]:
        depths[lane] = min(depth, deepest)
    return Purchase(
        depths=depths,
        hold_ms=hold_ms[kept][deepest],
        rows=rows,
        tokens_per_ms=best_rate,
        copy_rows=base_rows - mandatory_rows if copies_pay else 0,
        copy_tokens=base_tokens - mandatory_rows if copies_pay else 0.0,
        saved_ms=tokens / base_rate - pass_ms[rows] - prices.overhead_ms - hold_ms[kept][deepest],
    )


def weakest_bought(prospects: Sequence[Prospect], purchase: Purchase) -> float:
    """The lowest chance among the drafts that were paid for."""
    return min(
        [each.chances[depth - 1] for each, depth in zip(prospects, purchase.depths, strict=True) if depth], default=1.0
    )


def price_of_a_row(purchase: Purchase, prices: Prices, weakest: float) -> float:
    """The tokens that one row's time would yield at the round's rate. A draft that is less likely than this does not
    pay.

    At a step in cost the next row is dear and the last was free, so the price is no more than the weakest chance
    bought.
    """
    low = max(1, purchase.rows - 1)
    high = min(prices.row_limit, purchase.rows + 1)
    slope = max(0.0, prices.pass_ms[high] - prices.pass_ms[low]) / max(1, high - low)
    return min(slope * purchase.tokens_per_ms, weakest)


def least_chance_to_go_on(purchase: Purchase, prices: Prices, weakest: float, acceptance: float) -> float:
    """The chance under which a chain should end, since its next draft would not repay a row and its share of a drafter
    pass.
    """
    lanes = len(purchase.depths) - purchase.depths.count(0)
    deepest = max(purchase.depths, default=0)
    if deepest < 2:
        return 0.0
    hold_ms = prices.hold_ms[lanes]
    pass_share = max(0.0, hold_ms[deepest] - hold_ms[1]) / (deepest - 1) / lanes * purchase.tokens_per_ms
    return min(price_of_a_row(purchase, prices, weakest) + pass_share, SHARE_OF_WEAKEST * weakest) / acceptance
