"""SOAP (arXiv 2409.11321): AdamW on a matrix whose rows and columns are turned to the eigenvectors of its gradients.

A target's hidden states vary far more in some directions than in others, and plain AdamW hardly learns from the rest.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_MOST_SIDE = 1024  # a larger matrix is cut into tiles, since finding eigenvectors takes the cube of a side
_COVARIANCE_STEPS = 3  # between one gradient that is added to the covariances and the next
_COVARIANCE_DECAY = 0.9
_EARLY_TURNS = 1, 4, 10, 25  # the steps at which new eigenvectors are found, while they still change quickly
_STEPS_A_TURN = 50
_EPSILON = 1e-9
_RIDGE = 1e-9  # of a covariance's trace

_Bases = Sequence[Tensor | None]  # of the rows and of the columns. With None, that side is not turned


class Soap(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float]) -> None:
        """A group whose rows are a vocabulary should have `turns_rows` false."""
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0, "betas": betas, "turns_rows": True, "steps": 0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            group["steps"] += 1
            for matrix in group["params"]:
                tiles, gradients = (_tiles(each, cuts_rows=group["turns_rows"]) for each in (matrix, matrix.grad))
                if not self.state[matrix]:
                    self.state[matrix]["tiles"] = [_new_state(each, turns_rows=group["turns_rows"]) for each in tiles]
                for tile, gradient, state in zip(tiles, gradients, self.state[matrix]["tiles"], strict=True):
                    _follow_gradients(state, gradient, group["steps"])
                    direction = _direction(state, gradient, group["steps"], group["betas"])
                    tile.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])


def _tiles(matrix: Tensor, *, cuts_rows: bool) -> list[Tensor]:
    down, across = (math.ceil(side / _MOST_SIDE) for side in matrix.shape)
    return [tile for band in matrix.chunk(down if cuts_rows else 1) for tile in band.chunk(across, 1)]


def _new_state(tile: Tensor, *, turns_rows: bool) -> dict[str, Any]:
    sides = len(tile) if turns_rows else 0, tile.shape[1]
    return {
        "covariances": [tile.new_zeros(side, side) if side else None for side in sides],
        "bases": [torch.eye(side, device=tile.device) if side else None for side in sides],
        "mean": tile.new_zeros(tile.shape),  # in the bases, like the next
        "mean_square": tile.new_zeros(tile.shape),
    }


def _follow_gradients(state: dict[str, Any], gradient: Tensor, step: int) -> None:
    if step % _COVARIANCE_STEPS == 1:
        for covariance, side in zip(state["covariances"], (gradient, gradient.T), strict=True):
            if covariance is not None:
                covariance.addmm_(side, side.T, beta=_COVARIANCE_DECAY)
    if step in _EARLY_TURNS or not step % _STEPS_A_TURN:
        bases = [None if each is None else _eigenvectors(each) for each in state["covariances"]]
        turns = [None if old is None else old.T @ new for old, new in zip(state["bases"], bases, strict=True)]
        state["bases"] = bases
        state["mean"] = _turned(state["mean"], turns)
        state["mean_square"] = _turned(state["mean_square"], [None if each is None else each**2 for each in turns])


def _eigenvectors(covariance: Tensor) -> Tensor:
    scaled = covariance / covariance.trace().clamp(min=torch.finfo(covariance.dtype).tiny)
    scaled.diagonal().add_(_RIDGE)
    vectors: Tensor = torch.linalg.eigh(scaled).eigenvectors
    return vectors


def _direction(state: dict[str, Any], gradient: Tensor, step: int, betas: tuple[float, float]) -> Tensor:
    turned = _turned(gradient, state["bases"])
    mean = state["mean"].lerp_(turned, 1 - betas[0]) / (1 - betas[0] ** step)
    mean_square = state["mean_square"].lerp_(turned**2, 1 - betas[1]) / (1 - betas[1] ** step)
    back = [None if each is None else each.T for each in state["bases"]]
    return _turned(mean.div_(mean_square.sqrt_().add_(_EPSILON)), back)


def _turned(matrix: Tensor, bases: _Bases) -> Tensor:
    rows, columns = bases
    if rows is not None:
        matrix = rows.T @ matrix
    return matrix if columns is None else matrix @ columns
