"""A random model with experts, of 2 GB: what its passes cost, and a load test with a good drafter and a poor one.

Further flags go to `draftlane bench`.
"""

import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from benchmarks.load_test import run_load_test
from benchmarks.random_models import write_model

_STARTS = [f"t{1000 + n * 2411 % 14_000}" for n in range(500)]
_WRONG_SHARE = 0.7  # of the poor drafter's guesses, though it is as sure of those as of the others


def _spoil(drafter: Path) -> None:
    file = drafter / "model-0.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    head = tensors["lm_head.weight"]
    wrong = torch.randperm(len(head), generator=torch.Generator().manual_seed(0))[: int(_WRONG_SHARE * len(head))]
    head[wrong] = head[wrong.roll(1)]
    save_file(tensors, file)


def _start_replies_apart(model: Path) -> None:
    """A reply counts up from its prompt's last token. Streams that wrote the same tokens would share their experts."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(_STARTS)
    tokenizer.chat_template = "{{ messages[-1].content }}"
    tokenizer.save_pretrained(model)


def main(flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, shape in {"experts": "experts", "good": "for experts", "poor": "for experts"}.items():
            write_model(Path(folder, name), shape, torch.bfloat16, "cpu")
            _start_replies_apart(Path(folder, name))
        _spoil(Path(folder, "poor"))
        Path(folder, "prompts.txt").write_text("".join(f"Count from {start}\n" for start in _STARTS))
        costs = "benchmarks.pass_cost", "--model=experts", "--rows=2,4,8,16,64", "--rounds=30"
        root = str(Path(__file__).parents[1])
        with chdir(folder):  # so that the tables have the models' short names
            subprocess.run(["env", f"PYTHONPATH={root}", sys.executable, "-m", *costs], check=True)
            models = "--target-model=experts", "--drafter-model=good", "--drafter-model=poor"
            run_load_test(Path("report"), [*models, "--prompts=prompts.txt", *flags])


if __name__ == "__main__":
    main(sys.argv[1:])
