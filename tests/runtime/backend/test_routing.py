import pytest
import torch

from draftlane_runtime.backend.interface import Routing
from draftlane_runtime.backend.select import open_backend
from tests.support.programs import Recorder


@pytest.mark.parametrize("sigmoid", [False, True])
def test_ties_go_to_the_lower_index_and_a_nan_still_chooses_experts(device, sigmoid):
    kernels = open_backend(device, 0, 1, None)
    nan = torch.nan
    logits = kernels.activations(4, 5)
    recorder = Recorder(kernels, 4)
    chosen, weights, *_ = recorder.program.route(
        logits, Routing(per_row=3, scales=kernels.vector(torch.ones(5)), sigmoid=sigmoid)
    )
    logits.copy_(torch.tensor([[0, 0, 0, 0, 0], [1, 2, 1, 2, 1], [-3, -2, -1, 0, 1], [nan] * 5]))
    recorder.run(4)
    assert chosen.tolist() == [[0, 1, 2], [1, 3, 0], [4, 3, 2], [0, 1, 2]]
    shares = (torch.sigmoid if sigmoid else torch.exp)(logits.gather(1, chosen.long()))
    torch.testing.assert_close(weights, shares / shares.sum(1, keepdim=True), equal_nan=True)
