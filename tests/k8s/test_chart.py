"""The chart, by helm and a real API server, and the kustomize folders that are generated from it."""

import io
import json
import re
import secrets
import subprocess
import tarfile

import pytest
import yaml

from draftlane.cli.main import with_variables
from k8s.scripts import manifests
from tests.k8s.api_server import until
from tests.k8s.sites import COMPONENTS, OVERLAYS, STRICT
from tests.support.paths import ROOT

pytestmark = pytest.mark.k8s

CHART = ROOT / "k8s/chart"
RELEASED = "0afd6e4"
KEYS = {"keys": {"secret": "keys", "apiKeys": "api-keys", "policies": "policies.toml", "adminKey": "admin-key"}}
ROUTE = {"httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}]}}
S3 = {"s3": {"uri": "s3://bucket/a model/", "endpoint": "https://s3.example.com", "region": "eu", "secret": "s3"}}


def on(*switches):
    return {name: {"enabled": True} for name in switches}


def model(name="a", target=(), **others):
    return {"name": name, "target": {"model": f"team/{name}", **dict(target)}, **others}


PAIR = [
    model("a", drafter={"model": "team/small"}, candidate={"kind": "suffix", "share": 0.1}),
    model("b", {"device": "cpu", "replicas": 2, "flags": {"max-context": 2_000_000}}, servedName="$(HOME)"),
]
POOLED = {**on("inferencePool"), "models": [each | {"endpointPicker": {"name": "picker"}} for each in PAIR]}
HEAD = {"model": "team/head", "head": True}
SHARED_PAGES = {"size": "1TiB", "ttlSeconds": 2_592_000, "volume": {"persistentVolumeClaim": {"claimName": "pages"}}}
OWN_PAGES = {"diskCache": {"size": "20GiB"}}
OUTPUTS = {"volume": {"persistentVolumeClaim": {"claimName": "outputs"}}, "mountPath": "/outputs"}
TRAINED = model("a", adapters={"modules": {"sql": "team/sql", "own": "/outputs/own"}, **OUTPUTS}, newWeights=OUTPUTS)
LEARNING = {"learner": {"enabled": True}}
SETTINGS = {
    "defaults": {},
    **{switch: on(switch) for switch in (*manifests.SWITCHES.values(), "dashboard")},
    "two models": {"models": PAIR, **on("autoscaling", "loadTest", "mtls"), **KEYS},
    "ingress": {"ingress": {"enabled": True, "className": "a", "host": "example.com", "tlsSecret": "tls"}, **KEYS},
    "route": ROUTE | KEYS,
    "pool": POOLED | ROUTE | KEYS | on("mtls", "autoscaling", "loadTest"),
    "s3": {"models": [model("a", {"weights": S3}, drafter=HEAD)]},
    "volume": {
        "models": [model("a", {"weights": {"volume": {"persistentVolumeClaim": {"claimName": "w"}}}}, drafter=HEAD)]
    },
    "tiers": {"models": [model("a", {"hostCache": "8GiB", "diskCache": SHARED_PAGES}), model("b", OWN_PAGES)]},
    "adapters": {"models": [TRAINED, model("b")], "hubSecret": "hub"},
    "pooled adapters": on("inferencePool") | {"models": [TRAINED | {"endpointPicker": {"name": "picker"}}]},
    "learner": {"models": [model("a", {"weights": S3}, drafter=HEAD, **LEARNING), model("b")], **on("mtls"), **KEYS},
    "mtp learner": {
        "models": [
            model(drafter={"kind": "mtp"}, learner={"enabled": True, "device": "cpu", "volume": OUTPUTS["volume"]})
        ]
    },
    "nodes": {"models": [model("a", {"gpus": 8, "nodes": 2})], **on("modelCache", "autoscaling")},
    "placement": {
        "imagePullSecrets": [{"name": "registry"}],
        "hubSecret": "hub",
        "mtls": {"enabled": True, "existingSecrets": {"target": "a", "drafter": "b", "gateway": "c"}},
        "networkPolicy": {"apiFrom": [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]},
        "gateway": {"replicas": 2, "nodeSelector": {"pool": "cpu"}, "env": [{"name": "A", "value": "b"}]},
        "models": [model("a", {"tolerations": [{"key": "a", "operator": "Exists"}], "podAnnotations": {"a": "b"}})],
    },
    "no policies": {"networkPolicy": {"enabled": False}},
    "image volume": {"models": [model("a", {"weights": {"image": "registry.example.com/weights:1"}})]},
}


def helm(*arguments, values):
    command = "helm", *map(str, arguments), "--kube-version=1.30.0", "--values=-"
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values, release="one"):
    done = helm("template", release, CHART, values=values)
    assert done.returncode == 0, done.stderr
    return list(filter(None, yaml.safe_load_all(done.stdout)))


def of_kind(objects, kind):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] == kind}


def variables(values, name):
    (container,) = of_kind(render(values), "Deployment")[name]["spec"]["template"]["spec"]["containers"]
    return {each["name"]: each.get("value") for each in container["env"]}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_switch_passes_the_lint_and_strict_validation_and_names_only_real_flags(api_server, name):
    linted = helm("lint", "--strict", CHART, values=SETTINGS[name])
    assert linted.returncode == 0, linted.stdout
    namespace = f"test-{secrets.token_hex(4)}"
    api_server.kubectl("create", "namespace", namespace)
    api_server.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/warn=restricted")
    until(lambda: api_server.call(f"/api/v1/namespaces/{namespace}/serviceaccounts")["items"])
    text = yaml.safe_dump_all(render(SETTINGS[name]))
    api_server.kubectl("create", f"--namespace={namespace}", "--dry-run=server", "-f-", *STRICT, stdin=text)
    known = {option.envvar for command in with_variables().commands.values() for option in command.params}
    used = {line.split()[-1] for line in text.splitlines() if "- name: DRAFTLANE_" in line}
    assert used - known == {"DRAFTLANE_API_KEY"} & used


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (on("ingress"), "needs API keys"),
        (ROUTE, "needs API keys"),
        (on("ingress") | {"keys": {"secret": "keys", "apiKey": ""}}, "apiKey"),
        (on("httpRoute") | KEYS, "parentRefs"),
        (POOLED | on("ingress") | KEYS, "use httpRoute"),
        (on("inferencePool"), "endpointPicker"),
        ({"models": [model(), model()]}, "two models"),
        ({"models": [model("a" * 60)]}, "longer than 63"),
        ({"models": [model("a", {"replica": 2})]}, "replica"),
        ({"models": [model("a", {"cache": 80})]}, "cache"),
        ({"models": [model("a", {"nodes": 2})]}, "enable modelCache"),
        ({"models": [model("a", {"weights": S3 | {"image": "a"}})]}, "weights"),
        ({"models": [model("a", drafter={"kind": "model"})]}, "model"),
        ({"models": [model("a", drafter={"kind": "mtp", "revision": "b"})]}, "revision"),
        ({"models": [model("a", {"diskCache": {"ttlSeconds": 5}})]}, "size"),
        ({"models": [model("a", drafter={"kind": "suffix", **OWN_PAGES})]}, "diskCache"),
        ({"models": [model("a", adapters={"mountPath": "/outputs"})]}, "volume"),
        ({"models": [model("a", drafter={"kind": "suffix"}, **LEARNING)]}, "head: true"),
        ({"models": [model(name, drafter=HEAD, **LEARNING) for name in "ab"]}, "one learner"),
        ({"models": [model("a", drafter=HEAD, learner={"enabled": True, "replicas": 2})]}, "replicas"),
        ({"monitor": {"enabled": True}}, "monitor"),
    ],
)
def test_bad_values_are_refused_with_their_cause(values, cause):
    done = helm("template", "one", CHART, values=values)
    assert done.returncode
    assert cause in done.stderr


def test_an_ingress_and_a_route_expose_only_the_api():
    objects = render(SETTINGS["ingress"] | ROUTE)
    ((ingress,), (route,)) = (of_kind(objects, kind).values() for kind in ("Ingress", "HTTPRoute"))
    expected = {"/v1", "/tokenize", "/detokenize"}
    assert {each["path"] for rule in ingress["spec"]["rules"] for each in rule["http"]["paths"]} == expected
    assert {each["path"]["value"] for rule in route["spec"]["rules"] for each in rule["matches"]} == expected


def test_two_releases_share_no_name_and_select_none_of_each_others_pods():
    values = SETTINGS["two models"] | on("monitoring", "dashboard", "modelCache") | ROUTE
    ours, theirs = render(values), render(values, "two")
    assert not {each["metadata"]["name"] for each in ours} & {each["metadata"]["name"] for each in theirs}
    specs = [each.get("spec", {}) for each in ours]
    selectors = [spec[key] for spec in specs for key in ("selector", "podSelector") if key in spec]
    assert {each.get("matchLabels", each)["app.kubernetes.io/instance"] for each in selectors} == {"one"}


def test_a_disk_cache_is_on_its_volume_or_else_on_the_pods_own():
    found = variables(SETTINGS["tiers"], "one-draftlane-a-target")
    names = "HOST_CACHE_SIZE", "DISK_CACHE", "DISK_CACHE_SIZE", "DISK_CACHE_TTL"
    assert [found[f"DRAFTLANE_TARGET_{name}"] for name in names] == ["8GiB", "/pages", "1TiB", "2592000"]
    deployments = of_kind(render(SETTINGS["tiers"]), "Deployment")
    for name, source in (("a", SHARED_PAGES["volume"]), ("b", {"emptyDir": {}})):
        pod = deployments[f"one-draftlane-{name}-target"]["spec"]["template"]["spec"]
        assert {"name": "pages", **source} in pod["volumes"]
        assert {"name": "pages", "mountPath": "/pages"} in pod["containers"][0]["volumeMounts"]


def test_the_gateway_reads_adapters_and_the_target_reads_new_weights():
    gateway, target, other = (
        variables(SETTINGS["adapters"], f"one-draftlane-{name}") for name in ("gateway", "a-target", "b-target")
    )
    flags = [gateway[f"DRAFTLANE_SERVE_{name}"] for name in ("LORA_MODULES", "LORA_DIR", "WEIGHTS_DIR")]
    assert (flags, "HF_TOKEN" in gateway) == (["own=/outputs/own sql=team/sql", "/outputs", "/outputs"], True)
    own = {"DRAFTLANE_TARGET_ENABLE_LORA": "true", "DRAFTLANE_TARGET_WEIGHTS_DIR": "/outputs"}
    assert {name: value for name, value in target.items() if name not in other} == own
    deployments = of_kind(render(SETTINGS["adapters"]), "Deployment")
    for name, volume in (("gateway", "adapters-0"), ("a-target", "new-weights")):
        pod = deployments[f"one-draftlane-{name}"]["spec"]["template"]["spec"]
        assert {"name": volume, **OUTPUTS["volume"]} in pod["volumes"]
        assert {"name": volume, "mountPath": "/outputs", "readOnly": True} in pod["containers"][0]["volumeMounts"]


@pytest.mark.parametrize(("name", "claim"), [("learner", "one-draftlane-a-learner"), ("mtp learner", "outputs")])
def test_a_learner_loads_the_drafters_head_and_keeps_its_versions_on_a_claim(name, claim):
    learner, drafter = (variables(SETTINGS[name], f"one-draftlane-a-{role}") for role in ("learner", "drafter"))
    for flag in ("MODEL", "TARGET_MODEL"):
        assert learner.get(f"DRAFTLANE_LEARNER_{flag}") == drafter.get(f"DRAFTLANE_DRAFTER_{flag}")
    gateway = variables(SETTINGS[name], "one-draftlane-gateway")
    assert (gateway["DRAFTLANE_SERVE_LEARNER"], learner["DRAFTLANE_LEARNER_STORE"]) == (
        "one-draftlane-a-learner:50051",
        "/store",
    )
    pod = of_kind(render(SETTINGS[name]), "Deployment")["one-draftlane-a-learner"]["spec"]["template"]["spec"]
    assert {"name": "store", "persistentVolumeClaim": {"claimName": claim}} in pod["volumes"]


def test_values_reach_the_flags_as_they_were_written():
    gateway = variables({"models": PAIR}, "one-draftlane-gateway")
    assert gateway["DRAFTLANE_SERVE_MODEL_DRAFTER"] == "team/a=one-draftlane-a-drafter:50051"
    assert gateway["DRAFTLANE_SERVE_CANDIDATE_SHARE"] == "team/a=0.1"
    target = variables({"models": PAIR}, "one-draftlane-b-target")
    assert target["DRAFTLANE_TARGET_MAX_CONTEXT"] == "2000000"
    assert target["DRAFTLANE_TARGET_SERVED_MODEL_NAME"] == "$$(HOME)"


@pytest.mark.parametrize(
    ("name", "target_path", "path_for_a_head"),
    [("s3", "/models/s3/bucket/a model", "/models/s3/bucket/a model"), ("volume", "/weights", "/target-weights")],
)
def test_weights_are_read_where_they_were_put_and_keep_their_name(name, target_path, path_for_a_head):
    target, head = (variables(SETTINGS[name], f"one-draftlane-a-{role}") for role in ("target", "drafter"))
    assert (target["DRAFTLANE_TARGET_MODEL"], target["DRAFTLANE_TARGET_SERVED_MODEL_NAME"]) == (target_path, "team/a")
    assert (head["DRAFTLANE_DRAFTER_MODEL"], head["DRAFTLANE_DRAFTER_TARGET_MODEL"]) == ("team/head", path_for_a_head)


@pytest.mark.parametrize(("drafter", "kind"), [({"kind": "mtp"}, "mtp"), ({"replicas": 2}, "auto")])
def test_a_drafter_with_no_model_reads_the_targets_checkpoint(drafter, kind):
    for target, path in (({"revision": "abc"}, "team/a"), ({"weights": S3}, "/models/s3/bucket/a model")):
        found = variables({"models": [model("a", target, drafter=drafter)]}, "one-draftlane-a-drafter")
        own = [found.get(f"DRAFTLANE_DRAFTER_{name}") for name in ("KIND", "MODEL", "REVISION")]
        assert own == [kind, path, target.get("revision")]


@pytest.mark.parametrize("values", [{"models": PAIR}, POOLED], ids=["one gateway", "pool"])
@pytest.mark.parametrize("component", ["drafter", "candidate"])
def test_a_new_drafter_or_candidate_changes_its_own_deployment_alone(values, component):
    first, second = values["models"]
    changed = first | {component: first[component] | {"kind": "model", "model": "team/other"}}
    before = render(values)
    after = render(values | {"models": [changed, second]})
    assert [each["metadata"]["name"] for each in after if each not in before] == [f"one-draftlane-a-{component}"]


@pytest.mark.parametrize(("replicas", "most_unavailable"), [(1, 0), (2, 1)])
def test_by_default_a_change_of_a_gpu_target_is_no_outage(replicas, most_unavailable):
    objects = render({"models": [model("a", {"replicas": replicas})]})
    spec = of_kind(objects, "Deployment")["one-draftlane-a-target"]["spec"]
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 1, "maxUnavailable": most_unavailable}
    assert spec["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 1


def test_the_generated_files_are_current():
    assert [path for path, text in manifests.generate().items() if path.read_text() != text] == [], "make manifests"


def in_order(value, field=""):
    """Leaves out the order of lists that are merged by name, and labels that are empty."""
    if isinstance(value, dict):
        return {key: in_order(each, key) for key, each in value.items() if each != {} or key != "labels"}
    if isinstance(value, list):
        items = [in_order(each) for each in value]
        return sorted(items, key=lambda each: each["name"]) if field in ("env", "volumes", "volumeMounts") else items
    return value


@pytest.mark.parametrize("overlay", OVERLAYS)
@pytest.mark.parametrize("components", [[], list(manifests.SWITCHES)], ids=["alone", "with all"])
def test_an_overlay_is_the_chart_with_its_values(site, overlay, components):
    made = {(each["kind"], each["metadata"]["name"]): each for each in site(overlay, *components).render()}
    made = {key: each for key, each in made.items() if each["metadata"].pop("namespace", None)}
    charted = manifests.render(overlay, *(manifests.SWITCHES[name] for name in components))
    for key, (_, manifest) in charted.items():
        named = re.sub(r'"image": "(.*?)"', r'"image": "registry.example.com/\1:dev"', json.dumps(manifest))
        assert in_order(made.pop(key)) == in_order(json.loads(named))
    assert not made


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_applies_over_a_released_install(site, overlay, tmp_path):
    archive = subprocess.run(["git", "archive", RELEASED, "k8s"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout has no history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "released", filter="data")
    components = set(COMPONENTS) - {"load-test", "shared-model-cache"}  # a Job is run once, and a claim must be bound
    site = site(overlay, *components)
    file = tmp_path / "released/k8s/overlays" / overlay / "kustomization.yaml"
    text = file.read_text().replace("namespace: draftlane", f"namespace: {site.namespace}")
    for name in components:
        text = text.replace(f"# - ../../components/{name}", f"- ../../components/{name}")
    file.write_text(text)
    released = site.server.kubectl("apply", "-k", file.parent, "--output=name").stdout.split()
    site.apply()
    assert set(site.generations().values()) == {2}
    assert set(released) <= set(site.server.kubectl("get", "-k", site.overlay, "--output=name").stdout.split())
