"""`python -m benchmarks.train_head FOLDER`. Run it again with the same folder to go on from where it stopped."""

from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks.train_head.evaluation import evaluate
from benchmarks.train_head.model import TAPS
from benchmarks.train_head.prompts import EVALUATED_TOKENS, TARGET, training_prompts, unseen_prompts
from benchmarks.train_head.replies import Reply, Teacher
from benchmarks.train_head.training import new_head, save_whole, train

_BATCH = 80
_REPLY_TOKENS = 160
_TEMPERATURE = 0.7


def main(folder: Path, steps: Annotated[int, typer.Option(min=1)] = 2400) -> None:
    (work := folder / "work").mkdir(parents=True, exist_ok=True)
    teacher = Teacher(TARGET, TAPS)
    prompts = training_prompts()

    def replies_to(some: list[str], name: str, max_tokens: int, temperature: float) -> list[Reply]:
        if not (path := work / f"{name}.pt").exists():
            save_whole(teacher.reply(some, max_tokens, temperature), path)
            print(f"wrote {path}", flush=True)
        return list(torch.load(path, mmap=True))

    replies = []
    for number, start in enumerate(range(0, len(prompts), _BATCH)):
        torch.manual_seed(number)
        replies += replies_to(prompts[start : start + _BATCH], f"replies-{number}", _REPLY_TOKENS, _TEMPERATURE)
    train(head := new_head(teacher.model, replies), replies, steps, work / "checkpoint.pt")
    head.save(folder, TARGET)
    for name, unseen in unseen_prompts().items():
        replies = replies_to(unseen, name, EVALUATED_TOKENS, 0)
        print(f"{name}: {evaluate(head, replies)}\n{name}, features zeroed: {evaluate(head, replies, zeroed=True)}")


if __name__ == "__main__":
    typer.run(main)
