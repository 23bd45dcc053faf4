import io

import pytest
import torch

from draftlane_learner.training.soap import Soap
from tests.support.models import uniform

BETAS = 0.9, 0.95
# A few directions of the inputs are a hundred times the others, as in a target's hidden states.
INPUTS = uniform(1, (256, 24)) * torch.logspace(0, -2, 24) @ torch.linalg.qr(uniform(2, (24, 24)))[0]
WANTED = INPUTS @ uniform(3, (24, 10))


def train(weight, optimizer, steps):
    for step in steps:
        optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / 80)
        optimizer.zero_grad()
        loss = (INPUTS @ weight.T - WANTED).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


def new_weight():
    return torch.zeros(10, 24, requires_grad=True)


@pytest.mark.parametrize("turns_rows", [True, False])
def test_it_learns_the_small_directions_that_adam_neglects(turns_rows):
    plain, own = new_weight(), new_weight()
    with_adam = train(plain, torch.optim.Adam([plain], betas=BETAS), range(80))
    assert train(own, Soap([{"params": [own], "turns_rows": turns_rows}], BETAS), range(80)) < with_adam / 2


def test_a_matrix_in_uneven_tiles_goes_on_from_a_checkpoint_with_the_same_bits(monkeypatch):
    monkeypatch.setattr("draftlane_learner.training.soap._MOST_SIDE", 4)
    weight = new_weight()
    optimizer = Soap([{"params": [weight]}], BETAS)
    train(weight, optimizer, range(30))
    torch.save(optimizer.state_dict(), saved := io.BytesIO())
    copy = weight.detach().clone().requires_grad_()
    resumed = Soap([{"params": [copy]}], BETAS)
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert train(weight, optimizer, range(30, 80)) == train(copy, resumed, range(30, 80)) < WANTED.square().mean() / 20
    assert torch.equal(weight, copy)


def test_a_matrix_with_no_gradient_yet_stays_as_it_is():
    weight = torch.ones(3, 5, requires_grad=True)
    weight.grad = torch.zeros(3, 5)
    Soap([{"params": [weight], "lr": 1.0}], BETAS).step()
    assert torch.equal(weight, torch.ones(3, 5))
