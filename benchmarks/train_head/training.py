"""DSpark's loss, and a loop that can be stopped and resumed."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from benchmarks.train_head.model import BLOCK, DRAFT_VOCABULARY, Head
from benchmarks.train_head.replies import Reply

_REPLIES_A_STEP = 4
_ANCHORS_A_REPLY = 48
_LEARNING_RATE = 1.5e-3
_WARM_UP_STEPS = 50
_STEPS_A_CHECKPOINT = 100
_SLOT_WEIGHTS = torch.exp(-torch.arange(BLOCK) / 4)


def new_head(target: Any, replies: Sequence[Reply]) -> Head:
    """Makes an untrained head. It keeps the tokens that the target finds likeliest, over a sample of its replies."""
    torch.manual_seed(0)
    mass = torch.zeros(target.config.vocab_size)
    squares = []
    for reply in replies:
        start = reply["prompt_length"] - 1
        mass += (reply["last_hidden"][start::8].float() @ target.lm_head.weight.data.T).softmax(1).sum(0)
        mass += torch.bincount(reply["tokens"][start + 1 :], minlength=len(mass))
        squares.append(reply["taps"][start:].float().square().mean(0))
    return Head(target, mass.topk(DRAFT_VOCABULARY).indices.sort().values, torch.stack(squares).mean(0).rsqrt())


def train(head: Head, replies: Sequence[Reply], steps: int, checkpoint: Path) -> None:
    optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    first_step = 0
    losses = []
    if checkpoint.exists():
        first_step, weights, moments = torch.load(checkpoint)
        head.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step in range(first_step + 1, steps + 1):
        torch.manual_seed(step)
        rate = _LEARNING_RATE * min(step / _WARM_UP_STEPS, (1 + math.cos(math.pi * step / steps)) / 2)
        optimizer.param_groups[0]["lr"] = rate
        # The L1 term has almost no gradient while the two distributions are far apart, so it comes in gradually.
        l1_share = 0.9 * min(1.0, 2 * step / steps)
        chosen = torch.randint(len(replies), (_REPLIES_A_STEP,)).tolist()
        loss = torch.stack([_loss(head, replies[index], l1_share) for index in chosen]).mean()
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
        if step % _STEPS_A_CHECKPOINT == 0 or step == steps:
            save_whole((step, head.state_dict(), optimizer.state_dict()), checkpoint)
            print(f"step {step} of {steps}: loss {sum(losses) / len(losses):.3f}", flush=True)
            losses.clear()


def save_whole(content: object, path: Path) -> None:
    torch.save(content, partial := path.with_suffix(".partial"))
    partial.replace(path)


def _loss(head: Head, reply: Reply, l1_share: float) -> Tensor:
    start = reply["prompt_length"] - 1
    length = len(reply["taps"])
    anchors = start + torch.randperm(length - start)[:_ANCHORS_A_REPLY]
    rows = anchors[:, None] + torch.arange(BLOCK)
    distinct, places = torch.unique(rows.clamp(max=length - 1), return_inverse=True)
    wanted = (reply["last_hidden"][distinct].float() @ head.output.T).softmax(1)[places]
    logits, confidences = head(reply["taps"][: anchors.max()], reply["tokens"], anchors)
    logprobs = logits.log_softmax(2)
    cross_entropy = -(wanted * logprobs).sum(2)
    l1 = (logprobs.exp() - wanted).abs().sum(2)
    doubt = binary_cross_entropy_with_logits(confidences, 1 - l1.detach() / 2, reduction="none")
    weights: Tensor = _SLOT_WEIGHTS * (rows < length)
    losses: Tensor = (1 - l1_share) * cross_entropy + l1_share * l1 + doubt
    return (weights * losses).sum() / weights.sum()
