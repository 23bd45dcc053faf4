import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

# Tests share the cores, and OpenMP's threads spin while they wait for each other. It reads this as torch is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")
pytest.register_assert_rewrite("tests.support")

from tests.support.cluster import Cluster  # noqa: E402
from tests.support.heads import save_head  # noqa: E402
from tests.support.models import VOCABULARY, save_model  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children


def pytest_addoption(parser):
    parser.addoption("--cluster-context", default="", help="For `make cluster-test`: a cluster in place of its own.")
    parser.addoption("--cluster-registry", default="", help="A registry from which that cluster can pull.")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through torch's modules


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def similar(tmp_path_factory):
    """Agrees with `tiny` more often than not."""
    return save_model(tmp_path_factory.mktemp("similar"), noise=0.04)


@pytest.fixture(scope="session")
def unrelated(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("unrelated"), seed=1)


@pytest.fixture(scope="session")
def heads(tmp_path_factory):
    """For `tiny`, by architecture. Their taps differ, and two have a reduced vocabulary."""
    options = {"dflash": {"taps": (1,)}, "dspark": {"reduced": True}, "eagle3": {"taps": (1, 0), "reduced": True}}
    options["dflash2"] = {"taps": (2, 0), "selector_top_k": VOCABULARY}
    return {name: save_head(tmp_path_factory.mktemp(name), name, **own) for name, own in options.items()}


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.triton)])
def device(request):
    return request.param


@pytest.fixture
def cluster():
    cluster = Cluster()
    yield cluster
    cluster.close()


@pytest.fixture
def daemon():
    from tests.support.gateway import Daemon  # which needs packages that the GPU kit lacks

    started = []
    yield lambda *arguments, **options: started.append(Daemon(*arguments, **options)) or started[-1]
    for each in started:
        each.kill()


@pytest.fixture
def quick_polls(monkeypatch):
    for module in ("replicas.drafter", "replicas.drafter_pool", "engine.router", "replicas.health", "replicas.learner"):
        monkeypatch.setattr(f"draftlane.{module}.POLL_SECONDS", 0.05)


@pytest.fixture
def stored():
    return Path(__file__).with_name("stored")


@pytest.fixture
def patient_reads(monkeypatch):
    """A tiny model computes so quickly that a busy machine's disk would be given up on."""
    monkeypatch.setattr("draftlane_target.tiers.reading._GRACE_SECONDS", 30)


@pytest.fixture
def patient_holds(monkeypatch):
    """For tests that count drafts. On a busy machine a hold would be late, and its round would have none."""
    monkeypatch.setattr("draftlane.replicas.drafter._UNPRICED_LATE_SECONDS", 30)
