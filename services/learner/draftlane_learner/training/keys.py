"""Attention for many anchors of a text at once. It stands where a head's KV cache does when it is served."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftlane_learner.training.lessons import Lesson


@dataclass
class LayerKeys:
    """An anchor's rows see the context before the anchor, and their own block or chain."""

    lesson: Lesson
    context_positions: Tensor  # those that the context's keys were rotated by
    kv_heads: int
    head_dim: int  # or the width of a latent
    context: tuple[Tensor, Tensor] | None = None  # keys and values, as [rows, heads, width]
    own: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # as [anchors, rows, heads, width], for each pass
    queries: Tensor | None = None  # of the latest pass

    def store(self, keys: Tensor, values: Tensor, *, is_context: bool) -> None:
        if is_context:
            self.context = keys, values
        else:
            by_anchor = len(self.lesson.anchors), -1
            self.own.append((torch.unflatten(keys, 0, by_anchor), torch.unflatten(values, 0, by_anchor)))

    def attend(self, queries: Tensor, scale: float, window: int | None, *, sees_whole_block: bool) -> Tensor:
        """`queries` are [rows, heads, width], for the rows that were stored last."""
        assert self.context
        lesson = self.lesson
        own_keys, own_values = (torch.cat(each, 1) for each in zip(*self.own, strict=True))
        num_anchors, num_own, kv_heads, _ = own_keys.shape
        # In the sums: a is an anchor, r one of its rows, h a head of keys, g a query in its group, and k a key.
        grouped = (queries * scale).reshape(num_anchors, len(queries) // num_anchors, kv_heads, -1, queries.shape[2])
        offsets = torch.arange(num_own, device=queries.device)  # from the anchor
        last = offsets[num_own - grouped.shape[1] :, None]
        if sees_whole_block:
            last = torch.full_like(last, num_own - 1)
        first = last + 1 - (window or 2**30)
        own_scores = torch.einsum("arhgd,akhd->hgark", grouped, own_keys)
        own_scores = own_scores.masked_fill((offsets < first) | (offsets > last), -torch.inf)

        by_anchor = (torch.split(each, list(lesson.num_anchors)) for each in (lesson.anchors, grouped))
        by_position = (torch.split(each, list(lesson.num_context)) for each in (self.context_positions, *self.context))
        from_context = []
        own_shares = []
        for anchors, own_queries, positions, keys, values, own in zip(
            *by_anchor, *by_position, torch.split(own_scores, list(lesson.num_anchors), 2), strict=True
        ):
            distances = positions - anchors[:, None, None]
            scores = torch.einsum("arhgd,khd->hgark", own_queries, keys)
            scores = scores.masked_fill((distances >= 0) | (distances < first), -torch.inf)
            shares = torch.cat([scores, own], 4).softmax(4)
            from_context.append(torch.einsum("hgark,khd->arhgd", shares[..., :-num_own], values))
            own_shares.append(shares[..., -num_own:])
        attended = torch.cat(from_context) + torch.einsum("hgark,akhd->arhgd", torch.cat(own_shares, 2), own_values)
        return attended.reshape(len(queries), -1)


@dataclass(frozen=True)
class KeysView:
    """Is to LayerKeys what a CacheView is to a cache."""

    keys: LayerKeys
    is_context: bool
