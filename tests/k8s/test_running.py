"""The overlays and their `make` commands. The pods are local processes under real controllers, with tiny models.

tests/cluster runs the chart in real containers.
"""

import base64
import json
import re
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import trustme

from tests.k8s.api_server import until
from tests.k8s.node import HTTP, Node
from tests.k8s.sites import COMPONENTS, Site
from tests.support.models import byte_characters, save_model, save_tokenizer
from tests.support.paths import ROOT

pytestmark = [pytest.mark.k8s, pytest.mark.timeout(600)]

KEY = "a-key"
COMMIT = "c0" * 20


@pytest.fixture(scope="module")
def hub(tmp_path_factory, tiny, similar, unrelated, heads):
    """A hub cache that holds the overlay's revisions, and no others."""
    folder = tmp_path_factory.mktemp("hub")
    foreign = save_model(tmp_path_factory.mktemp("foreign"))
    save_tokenizer(foreign, byte_characters()[::-1])
    models = {("tests/other", COMMIT): similar, ("tests/foreign", COMMIT): foreign}
    models |= {("tests/good", COMMIT): tiny, ("tests/poor", COMMIT): unrelated, ("tests/head", COMMIT): heads["dspark"]}
    for role in ("target", "drafter"):
        text = (ROOT / f"k8s/overlays/cpu/{role}.yaml").read_text()
        models[re.search(r"MODEL, value: (\S+)}", text)[1], re.search(r"REVISION, value: (\w+)", text)[1]] = tiny
    for (name, revision), model in models.items():
        (repo := folder / f"models--{name.replace('/', '--')}" / "snapshots").mkdir(parents=True)
        (repo / revision).symlink_to(model)
        if revision == COMMIT:
            (repo.parent / "refs").mkdir()
            (repo.parent / "refs/main").write_text(revision)
    return folder


def add_secret(site, name, data):
    secret = {"metadata": {"name": name}, "data": {key: base64.b64encode(raw).decode() for key, raw in data.items()}}
    site.server.call(f"/api/v1/namespaces/{site.namespace}/secrets", "POST", secret)


def issue_certificates(site):
    """As cert-manager would."""
    authority = trustme.CA()
    for spec in (each["spec"] for each in site.render("Certificate") if not each["spec"].get("isCA")):
        issued = authority.issue_cert(*spec["dnsNames"])
        files = {"ca.crt": authority.cert_pem, "tls.crt": issued.cert_chain_pems[0], "tls.key": issued.private_key_pem}
        add_secret(site, spec["secretName"], {name: blob.bytes() for name, blob in files.items()})


@contextmanager
def running(site, hub, gateways=1, gateway_env=None):
    site.apply()
    if gateway_env:
        site.server.kubectl("-n", site.namespace, "set", "env", "deployment/draftlane-gateway", gateway_env)
        site.server.kubectl("-n", site.namespace, "scale", "deployment/draftlane-gateway", "--replicas=0")
        until(lambda: not site.pods("gateway"))
    site.server.kubectl("-n", site.namespace, "scale", "deployment/draftlane-gateway", f"--replicas={gateways}")
    add_secret(site, "draftlane-keys", {"api-key": KEY.encode()})
    issue_certificates(site)
    with Node(site, hub) as node:
        until(lambda: len(node.ready("gateway")) == gateways and node.ready("drafter"))
        until(lambda: all(attached_drafters(gateway) for gateway in node.ready("gateway")))
        yield node


def ask(gateway, path, body=None, key=KEY):
    url = f"http://{gateway.address}:{gateway.ports['http']}{path}"
    data = body and json.dumps(body).encode()
    with HTTP.open(urllib.request.Request(url, data, {"Authorization": f"Bearer {key}"})) as response:
        return json.load(response)


def complete(gateway, **options):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 24, "seed": 1, "ignore_eos": True}
    reply = ask(gateway, "/v1/chat/completions", body, **options)
    assert reply["usage"]["completion_tokens"] == 24
    return reply["choices"]


def attached_drafters(gateway):
    return [row["model"] for row in ask(gateway, "/admin/status")["drafters"] if row["attached"]]


class TestInPlaintext:
    @pytest.fixture(scope="class")
    @staticmethod
    def node(api_server, hub, tmp_path_factory):
        site = Site(api_server, tmp_path_factory.mktemp("site"), "cpu")
        with running(site, hub, gateways=2, gateway_env="DRAFTLANE_SERVE_CANDIDATE=nowhere:50051") as node:
            yield node

    def test_the_pods_serve_with_the_key_from_the_secret(self, node):
        first, second = node.ready("gateway")
        assert complete(first) == complete(second)
        with pytest.raises(urllib.error.HTTPError, match="401"):
            complete(first, key="wrong")
        assert all(pod.passes("livenessProbe") for pod in node.pods.values())

    def test_every_metric_that_a_component_names_is_scraped(self, node, site):
        objects = site("cpu", *COMPONENTS).render()
        (monitor,) = [each["spec"] for each in objects if each["kind"] == "PodMonitor"]
        complete(gateway := node.ready("gateway")[0])
        with pytest.raises(urllib.error.HTTPError):
            complete(gateway, key="wrong")
        scraped = "\n".join(
            pod.get(endpoint["port"], "/metrics")
            for pod in node.pods.values()
            for endpoint in monitor["podMetricsEndpoints"]
            if endpoint["port"] in pod.ports and monitor["selector"]["matchLabels"].items() <= pod.labels.items()
        )
        for kind in ("PrometheusRule", "ConfigMap", "ScaledObject"):
            text = json.dumps([each for each in objects if each["kind"] == kind])
            # An overlay has no learner, so tests/learner checks the dashboard's metrics of scopes.
            assert (named := set(re.findall(r"(?:vllm:|draftlane_(?!scope_))\w+", text)))
            assert named <= set(re.findall(r"^[\w:]+", scraped, re.M))

    @pytest.mark.parametrize("model", ["tests/head", "tests/other"])
    def test_a_swap_changes_the_drafter_alone_and_waits_for_every_gateway(self, node, model):
        site = node.site
        gateways = node.ready("gateway")
        before = site.generations()
        (target,) = node.ready("target")
        reply = complete(gateways[0])
        swap = site.make("swap-drafter", f"MODEL={model}")
        assert swap.returncode == 0, swap.stderr
        assert all(model in attached_drafters(gateway) for gateway in gateways)
        assert COMMIT in swap.stdout
        assert site.generations() == before | {"drafter": before["drafter"] + 1}
        assert (node.ready("target"), complete(gateways[0])) == ([target], reply)

    @pytest.mark.parametrize(
        ("model", "cause"), [("tests/foreign", "tokenizer"), ("tests/it's `not` there; true", "cannot start")]
    )
    def test_a_swap_that_no_gateway_attaches_is_rolled_back(self, node, model, cause):
        site = node.site
        gateway = node.ready("gateway")[0]
        before = site.deployments()
        attached = attached_drafters(gateway)[-1:]
        swap = site.make("swap-drafter", f"MODEL={model}", "ATTACH_TIMEOUT=8")
        assert swap.returncode
        assert all(word in swap.stderr for word in (cause, "rolled back")), swap.stderr
        assert all(now["spec"] == before[role]["spec"] for role, now in site.deployments().items())
        until(lambda: attached_drafters(gateway) == attached)

    @pytest.mark.parametrize(("gate", "passes"), [(0.01, True), (1000, False)])
    def test_the_load_test_job_hands_over_its_report_pass_or_fail(self, node, gate, passes):
        done = node.site.make("load-test", "STREAMS=1", "TOKENS=24", "ROUNDS=3", f"GATE={gate}", f"OUT=report {gate}")
        assert (done.returncode == 0) == passes, done.stdout + done.stderr
        report = json.loads((node.site.folder / f"report {gate}/report.json").read_text())
        assert report["complete"]
        assert {cell["tokens_equal"] for cell in report["cells"]} == {True}
        assert (node.site.folder / f"report {gate}/report.html").stat().st_size


def test_a_canary_on_two_gateways_is_promoted_only_if_better(site, hub):
    def send(gateway):
        while not done.is_set():
            assert complete(gateway) == expected

    site = site("cpu", "mtls")
    done = threading.Event()
    site.edit(
        "drafter.yaml", re.search(r"HuggingFaceTB/[\w-]+", (site.overlay / "drafter.yaml").read_text())[0], "tests/poor"
    )
    site.edit("drafter.yaml", re.search(r"[0-9a-f]{40}", (site.overlay / "drafter.yaml").read_text())[0], COMMIT)
    # With models this small no hold is priced to pay.
    with (
        running(site, hub, gateways=2, gateway_env="DRAFTLANE_SERVE_POLICY=fixed") as node,
        ThreadPoolExecutor() as pool,
    ):
        gateways = node.ready("gateway")
        before = site.generations()
        expected = complete(gateways[0])
        traffic = [pool.submit(send, gateway) for gateway in gateways]
        try:
            kept = site.make("swap-drafter", "MODEL=tests/good", "SHARE=0.5")
            until(lambda: not site.pods("canary"))
            rejected = site.make("swap-drafter", "MODEL=tests/poor", "SHARE=0.5")
        finally:
            done.set()
        assert [each.result() for each in traffic] == [None, None]
        assert (kept.returncode, "on 2 gateways" in kept.stdout) == (0, True), kept.stderr
        assert rejected.returncode
        assert "is worse" in rejected.stderr
        assert site.generations() == before | {"drafter": before["drafter"] + 1}
        assert [attached_drafters(gateway) for gateway in gateways] == [["tests/good"]] * 2


@pytest.mark.parametrize("target", ["swap-drafter", "load-test"])
def test_with_no_gateway_running_a_command_fails_and_changes_nothing(site, target):
    site = site()
    site.apply()
    done = site.make(target, "MODEL=tests/other")
    assert done.returncode
    assert "no gateway" in done.stderr
    assert set(site.generations().values()) == {1}
    assert not site.list("jobs", "apis/batch/v1")
