"""Writes a drafter that costs what the default one does and is almost never right: its vocabulary is shuffled."""

import shutil
from pathlib import Path

import torch
import typer
from safetensors.torch import load_file, save_file

from draftlane.cli.services import DEFAULT_DRAFTER
from draftlane_runtime.loading.checkpoint import find_checkpoint


def main(folder: Path) -> None:
    checkpoint = find_checkpoint(DEFAULT_DRAFTER, None)
    (file,) = checkpoint.fetch_weights(lambda *_: None)
    shutil.copytree(checkpoint.folder, folder, ignore=shutil.ignore_patterns(file.name))
    tensors = load_file(file)
    embedding = tensors["model.embed_tokens.weight"]
    order = torch.randperm(len(embedding), generator=torch.Generator().manual_seed(0))
    # A head of its own: with a tied one, repeating the last token would survive the shuffle.
    save_file(tensors | {"lm_head.weight": embedding[order]}, folder / file.name)


if __name__ == "__main__":
    typer.run(main)
