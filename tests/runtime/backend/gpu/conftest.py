import pytest
import torch

from draftlane_runtime.backend.select import open_backend

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@pytest.fixture
def kernels():
    return open_backend("cuda", 0, None, None)


@pytest.fixture(params=DTYPES)
def dtype_name(request):
    return request.param


@pytest.fixture
def dtype(dtype_name):
    return DTYPES[dtype_name]
