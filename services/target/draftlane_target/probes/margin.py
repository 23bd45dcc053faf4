"""Does a neighbour in the batch move a prompt's logits, and by enough to change its next token?

If no logit moves by more than ε, the argmax is sure to stay wherever the top two are over 2ε apart.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from draftlane_proto.errors import DraftlaneError
from draftlane_runtime.cache.pages import PageTable
from draftlane_runtime.loading.quantization.registry import read_format
from draftlane_runtime.model import Model
from draftlane_runtime.runner import Span
from draftlane_target.probes.finding import Finding, largest_change
from draftlane_target.probes.reference import load_reference
from draftlane_target.probes.texts import PROMPTS, UNRELATED, Texts

Batch = Sequence[Sequence[int]]


def _ours(model: Model, batch: Batch) -> Tensor:
    """The logits after the last prompt of the batch."""
    tables = [PageTable() for _ in batch]
    if not all(model.pages.resize(table, len(tokens)) for table, tokens in zip(tables, batch, strict=True)):
        raise DraftlaneError("there is too little memory for this probe's cache")
    logits = model.runner.forward([Span(tokens, 0, table, 1) for table, tokens in zip(tables, batch, strict=True)])
    for table in tables:
        model.pages.resize(table, 0)
    return logits[-1].to("cpu", copy=True)


def _stock(reference: Any, batch: Batch) -> Tensor:
    """transformers' logits after the last prompt of a batch, which is padded on the left as `generate` does."""
    width = max(map(len, batch))
    device = reference.device
    ids = torch.tensor([[0] * (width - len(tokens)) + list(tokens) for tokens in batch], device=device)
    mask = torch.tensor([[0] * (width - len(tokens)) + [1] * len(tokens) for tokens in batch], device=device)
    with torch.inference_mode():
        out = reference(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0), logits_to_keep=1)
    logits: Tensor = out.logits[-1, -1].float().cpu()
    return logits


def _compare(alone: Tensor, batched: Tensor, texts: Texts) -> dict[str, Any]:
    (first, second), tokens = (each.tolist() for each in alone.nan_to_num().topk(2))
    epsilon = largest_change(alone, batched)
    return {
        "top_tokens": list(map(texts.spell, tokens)),
        "margin": first - second,
        "epsilon": epsilon,
        "two_epsilon": min(2 * epsilon, 1e308),
        "stable": bool(alone.argmax() == batched.argmax()),
        "guaranteed": first - second > 2 * epsilon,
    }


def run(model: Model, repeats: int | None) -> Finding:
    stock: Any = None
    if not read_format(model.checkpoint.raw_config):  # for which transformers would need its maker's library
        stock = load_reference(model.checkpoint.folder, model.runner.max_context)
        stock.to(model.runner.logits.device)
    texts = Texts(model)
    prompts = list[dict[str, Any]]()
    other = texts.encode(UNRELATED, first=True)
    for prompt in PROMPTS:
        tokens = texts.encode(prompt, first=True)
        ours = _compare(_ours(model, [tokens]), _ours(model, [other, tokens]), texts)
        theirs = stock and _compare(_stock(stock, [tokens]), _stock(stock, [other, tokens]), texts)
        prompts.append({"prompt": prompt, "draftlane": ours, "transformers": theirs})

    engines = ["draftlane", "transformers"] if stock else ["draftlane"]
    largest = {engine: max(each[engine]["epsilon"] for each in prompts) for engine in engines}
    rows = [
        [
            *(each["prompt"][:28], engine, *map(repr, found["top_tokens"])),
            *(f"{found[name]:.3g}" for name in ("margin", "epsilon", "two_epsilon")),
            *("yes" if found[name] else "no" for name in ("stable", "guaranteed")),
        ]
        for each in prompts
        for engine, found in ((engine, each[engine]) for engine in engines)
    ]
    return Finding(
        failure=f"batching moved a logit by {largest['draftlane']:.3g}" if largest["draftlane"] else None,
        facts={
            "max_abs_logit_delta": largest["draftlane"],
            "transformers": stock and {"dtype": str(stock.dtype), "max_abs_logit_delta": largest["transformers"]},
            "prompts": prompts,
        },
        headings=("prompt", "engine", "first", "second", "margin", "ε", "2ε", "stable", "guaranteed"),
        rows=rows,
        summary=[
            f"Largest ε: {largest['draftlane']:.3g}"
            + (f"; transformers in {stock.dtype}: {largest['transformers']:.3g}" if stock else "")
        ],
    )
