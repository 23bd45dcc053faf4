import re
import subprocess
import sys

from draftlane.pricing.holds import Prospect, cap, pay, reserve
from draftlane.pricing.prices import Prices
from tests.support.paths import ROOT


def test_the_python_example_runs(cluster, tiny):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/python-api.md").read_text(), re.DOTALL)[1]
    for port, node in ((50051, cluster.target(tiny)), (50052, cluster.drafter(tiny))):
        example = example.replace(f"127.0.0.1:{port}", node.address)
    assert re.search(rb" \d+ \d+\n$", subprocess.check_output([sys.executable, "-c", example]))


def test_the_worked_round_is_what_pricing_does():
    def decide(delay_ms):
        hold_ms = [[13 * depth + delay_ms for depth in range(9)]] * 3
        prices = Prices([140 + 20 * max(0, rows - 6) for rows in range(33)], hold_ms, 0)
        prospects = [Prospect([0.9, 0.8, 0.7, 0.6, 0.5]), Prospect([0.6, 0.3])]
        reserved = reserve(prospects, 2, prices)
        purchase = pay(prospects, reserved, cap(prospects, reserved, 32), 2, prices)
        return reserved, purchase.depths, round(1000 * purchase.tokens_per_ms, 1)

    assert decide(0) == ([4, 0], [4, 0], 26.0)
    assert decide(250) == ([4, 0], [0, 0], 14.3)
