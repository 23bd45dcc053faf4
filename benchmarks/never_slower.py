"""The load test with drafters that cannot pay: a useless model and an untrained head, for the 360M.

Further flags go to `draftlane bench`.
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks import useless_drafter
from benchmarks.load_test import run_load_test
from benchmarks.train_head.model import DRAFT_VOCABULARY, TAPS, Head
from benchmarks.train_head.prompts import TARGET


def write_untrained_head(folder: Path) -> None:
    """Writes a random head with the shape, and so the costs, of the one that `benchmarks.train_head` trains."""
    torch.manual_seed(0)
    target = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    kept_tokens = torch.randperm(target.config.vocab_size)[:DRAFT_VOCABULARY].sort().values
    folder.mkdir()
    Head(target, kept_tokens, torch.ones(len(TAPS) * target.config.hidden_size)).save(folder, TARGET)


def main(flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        useless_drafter.main(model := Path(folder, "useless-model"))
        write_untrained_head(head := Path(folder, "useless-head"))
        models = f"--target-model={TARGET}", f"--drafter-model={model}", f"--drafter-model={head}"
        run_load_test(Path(folder, "report"), [*models, "--streams=8,16", *flags])


if __name__ == "__main__":
    main(sys.argv[1:])
