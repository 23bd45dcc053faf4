"""The flags for cache tiers."""

from pathlib import Path

import pytest
from typer import BadParameter

from draftlane.cli.deployment import DeploymentOptions
from draftlane.cli.services import ServiceOptions, TierOptions, WeightsOptions, target
from draftlane_proto.errors import DraftlaneError
from draftlane_target.service import TargetService
from draftlane_target.tiers.host import host_tier_bytes
from tests.support.models import load


def test_a_started_target_gets_them_and_a_running_one_refuses_them():
    given = {"host_cache_size": 0, "disk_cache": Path("a b"), "disk_cache_ttl": 60.0}
    flags = DeploymentOptions(**given).children()["target"]
    assert {"--host-cache-size=0", "--disk-cache=a b", "--disk-cache-ttl=60.0"} < set(flags)
    with pytest.raises(BadParameter, match="--host-cache-size is for a target that this command starts"):
        DeploymentOptions(target=["127.0.0.1:1"], **given)


def test_those_that_contradict_each_other_are_refused():
    with pytest.raises(BadParameter, match="need --disk-cache"):
        TierOptions(disk_cache_size=1)
    with pytest.raises(BadParameter, match="--no-prefix-cache"):
        target(ServiceOptions(prefix_cache=False), TierOptions(host_cache_size=1), WeightsOptions())


def test_a_folder_that_cannot_be_used_is_refused_before_the_model_is_looked_for(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DraftlaneError, match="cannot keep a disk cache"):
        TargetService.load("no such model", {"disk_cache": str(tmp_path / "file")}, print)


def test_by_default_only_a_gpu_has_a_host_tier_and_one_that_does_not_fit_is_refused(tiny, monkeypatch):
    model = load(tiny, **TierOptions().as_model_options())
    assert host_tier_bytes(model) == 0
    model.backend.kind = "sm90"
    assert host_tier_bytes(model) == 2 * model.plan.cache_bytes
    monkeypatch.setattr("draftlane_target.tiers.host.spare_memory_bytes", lambda: 4000)
    assert host_tier_bytes(model) == 1000
    with pytest.raises(DraftlaneError, match="lower --host-cache-size"):
        host_tier_bytes(load(tiny, host_cache_bytes=2**30))
