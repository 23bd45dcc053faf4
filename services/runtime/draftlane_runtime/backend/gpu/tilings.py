"""Chooses a tiling for each bucket. A faster one is used only once this device has shown that it gives the same bits.

Their sums are in the same order, but the order inside a tensor core's instruction is the hardware's own.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from draftlane_runtime.backend.gpu.attention import CHUNK_KEYS, ROUND_KEYS, Attention
from draftlane_runtime.backend.gpu.device import Device
from draftlane_runtime.backend.gpu.launch import Op, launch_all, tiles
from draftlane_runtime.backend.gpu.matmul import Product, Tiling
from draftlane_runtime.cache.pages import PAGE_TOKENS, pages_for

_LARGE = Tiling(128, 128, 64, warps=8, stages=4)
_WIDE = Tiling(128, 256, 64, warps=8, stages=3)
_AMPLE_SHARED_BYTES = 160 * 2**10
_MOST_SPREAD_ROWS = 256
_COMPARED_ROWS = 130  # more than a tile


def fastest(product: Product, rows: int, device: Device) -> Tiling:
    """Chooses a tiling without timing any: the largest tile that still leaves a program for about each processor."""
    small = product.small_tiling
    width = len(product.weight.data)
    if rows <= small.rows or width < _LARGE.columns or product.itemsize > 2:
        return small

    def programs(tiling: Tiling) -> float:
        return tiles(rows, tiling.rows) * tiles(width, tiling.columns) / device.processors

    is_ample = device.shared_bytes >= _AMPLE_SHARED_BYTES
    fits_registers = product.weight.scales is None and not product.add
    if is_ample and product.splits == 1 and fits_registers and programs(_WIDE) >= 1.5:
        return _WIDE
    return _LARGE._replace(stages=4 if is_ample else 3, in_turn=product.splits > 1 and programs(_LARGE) >= 0.9)


class Tilings:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.same_bits: dict[str, bool] = {}  # by what was compared

    def multiply(self, product: Product, buckets: Sequence[int]) -> list[Op]:
        by_tiling = defaultdict[Tiling, set[int]](set)
        weight = product.weight
        stored = f"{weight.kind} by {weight.group}{' with zeros' * (weight.zeros is not None)} to " * bool(weight.kind)
        stored += str(weight.dtype)
        for bucket in buckets:
            tiling = fastest(product, bucket, self._device)
            name = f"{'x'.join(map(str, weight.shape))} {stored}{' gated' * weight.gated}: {tiling}"
            if tiling != product.small_tiling and not self._allows(name, partial(self.compare, product, tiling)):
                tiling = product.small_tiling
            by_tiling[tiling].add(bucket)
        return [product.multiply(tiling, its_buckets) for tiling, its_buckets in by_tiling.items()]

    def attend(self, attention: Attention, buckets: Sequence[int]) -> tuple[Op, list[Op]]:
        """The plan, and a layer's launches."""
        many = {bucket for bucket in buckets if bucket > _MOST_SPREAD_ROWS}
        name = f"attention {tuple(attention.cache.pages.shape[1:])}, window {attention.window}: in turn"
        if not (many and self._allows(name, partial(self._compare_attention, attention))):
            return attention.plan(), attention.spread()
        attention = replace(attention, spread_rows=_MOST_SPREAD_ROWS)
        return attention.plan(), [*attention.spread(set(buckets) - many), *attention.in_turn(many)]

    def compare(self, product: Product, tiling: Tiling) -> bool:
        """Compares a tiling with the small one, on the real weights and random rows.

        The output is fp32, which hides no difference.
        """
        x = self._random_like(product.x)
        out = x.new_empty(len(x), product.out.stride(0), dtype=torch.float32)[:, : product.out.shape[1]]
        trial = replace(product, count=self._vector([len(x)]), x=x, out=out, add=False)
        return self._same(out, *([trial.multiply(each), *trial.join()] for each in (trial.small_tiling, tiling)))

    def _compare_attention(self, attention: Attention) -> bool:
        """Compares attention's two tilings at the length where the splits come round again, if the context reaches so
        far.
        """
        cache = attention.cache
        length = min(attention.cache.max_context, ROUND_KEYS + CHUNK_KEYS + PAGE_TOKENS)
        qkv = self._random_like(attention.qkv)
        out = self._random_like(attention.out, torch.float32)
        rows = min(length, len(qkv) // 4)
        pages = self._random((pages_for(length), *cache.pages.shape[1:]), cache.pages.dtype)
        table, lanes, positions = map(self._vector, (range(len(pages)), [0] * rows, range(length - rows, length)))
        trial = replace(attention, count=self._vector([rows]), qkv=qkv, out=out, last_keys=None, spread_rows=len(qkv))
        trial = replace(trial, cache=replace(cache, pages=pages, page_tables=table, lanes=lanes, positions=positions))
        return self._same(out[:rows], [trial.plan(), *trial.spread()], trial.in_turn())

    def _allows(self, name: str, compare: Callable[[], bool]) -> bool:
        if name not in self.same_bits:
            self.same_bits[name] = compare()
        return self.same_bits[name]

    def _same(self, out: Tensor, *rivals: Sequence[Op]) -> bool:
        outputs = []
        for index, ops in enumerate(rivals):
            out.fill_(index)
            self._device.queue(partial(launch_all, ops, len(out)))()
            outputs.append(out.contiguous().view(torch.int32).clone())
        return torch.equal(*outputs)

    def _random_like(self, rows: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._random((min(len(rows), _COMPARED_ROWS), rows.stride(0)), dtype or rows.dtype)[:, : rows.shape[1]]

    def _random(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(self._device.place, dtype)

    def _vector(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device.place)
