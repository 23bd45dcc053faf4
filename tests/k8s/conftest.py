import json

import pytest

from tests.k8s.api_server import ApiServer
from tests.k8s.sites import Site

# These get a stand-in definition that takes any spec, so only their metadata is checked.
WITHOUT_CRD = {
    "Certificate": "cert-manager.io/v1",
    "Issuer": "cert-manager.io/v1",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "PodMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "ScaledObject": "keda.sh/v1alpha1",
}


def stand_in(kind, api_version):
    (group, version) = api_version.split("/")
    plural = kind.lower() + "s"
    schema = {
        "type": "object",
        "properties": {"spec": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
    }
    versions = [{"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": versions,
        },
    }


@pytest.fixture(scope="session")
def api_server(tmp_path_factory, pytestconfig):
    server = ApiServer(tmp_path_factory.mktemp("control-plane"))
    pytestconfig.get_terminal_writer().line(f"\nChecked without their CRDs: {', '.join(WITHOUT_CRD)}")
    try:
        server.start()
        server.kubectl("create", "-f-", stdin="".join(json.dumps(stand_in(*each)) for each in WITHOUT_CRD.items()))
        server.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield server
    finally:
        server.stop()


@pytest.fixture
def site(api_server, tmp_path):
    return lambda overlay="cpu", *components: Site(api_server, tmp_path, overlay, components)
