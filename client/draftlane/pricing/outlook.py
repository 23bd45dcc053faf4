"""What pricing would do with a drafter of a given acceptance: the answer to "will it pay?"."""

from draftlane.pricing.holds import Prospect, Purchase, cap, pay, reserve
from draftlane.pricing.prices import Prices


def best_purchase(prices: Prices, lanes: int, acceptance: float, max_depth: int) -> Purchase:
    prospects = [Prospect([acceptance**depth for depth in range(1, max_depth + 1)])] * lanes
    purchase = Purchase((), 0.0, lanes, 0.0)
    for _ in range(3):  # as in successive rounds, each reservation knows the hold before it
        reserved = reserve(prospects, lanes, prices, purchase.hold_ms)
        purchase = pay(prospects, reserved, cap(prospects, reserved, prices.row_limit), lanes, prices)
    return purchase


def speed_up(prices: Prices, lanes: int, acceptance: float, max_depth: int) -> float:
    plain = lanes / prices.plain_ms(lanes)
    return best_purchase(prices, lanes, acceptance, max_depth).tokens_per_ms / plain


def break_even(prices: Prices, lanes: int, max_depth: int) -> float | None:
    """The lowest acceptance, in hundredths, at which any hold pays. None if even perfect drafts do not."""
    paying = (step / 100 for step in range(1, 101) if best_purchase(prices, lanes, step / 100, max_depth).hold_ms)
    return next(paying, None)


def padding_waste(prices: Prices, lanes: int, max_depth: int) -> float:
    """The share of a padded hold's price that buys nothing, when its lanes want depths spread evenly up to the most."""
    depths = [max_depth - lane % max_depth for lane in range(lanes)]
    return 1 - sum(prices.hold_ms[lanes][depth] for depth in depths) / lanes / prices.hold_ms[lanes][max_depth]
