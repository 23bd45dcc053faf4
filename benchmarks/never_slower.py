"""The load test with drafters that cannot pay: a useless model and an untrained head, for the 360M.

Further flags go to `draftlane bench`.
"""

import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import useless_drafter
from benchmarks.load_test import run_load_test
from draftlane_learner.offline.export import write_checkpoint
from draftlane_learner.offline.new_head import HeadShape, fusion_for, new_head
from draftlane_runtime.loading.target_tables import TargetTables

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"


def write_untrained_head(folder: Path) -> None:
    """Writes a random head with the shape, and so the costs, of one that `draftlane train-head` trains."""
    torch.manual_seed(0)
    target = TargetTables(TARGET, None)
    tap_scales = torch.ones(len(fusion_for(target).taps) * target.shape.hidden_size)
    token_mass = torch.rand(target.shape.vocab_size)
    write_checkpoint(folder, *new_head(target, HeadShape(), token_mass=token_mass, tap_scales=tap_scales))


def main(flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        useless_drafter.main(model := Path(folder, "useless-model"))
        write_untrained_head(head := Path(folder, "useless-head"))
        models = f"--target-model={TARGET}", f"--drafter-model={model}", f"--drafter-model={head}"
        run_load_test(Path(folder, "report"), [*models, "--streams=8,16", *flags])


if __name__ == "__main__":
    main(sys.argv[1:])
