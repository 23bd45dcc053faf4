"""A gateway, a target, a head and a learner, over real sockets."""

import asyncio
import itertools
import re
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest

from draftlane import Policy
from draftlane.gateway.key_policy import KeyPolicy
from draftlane.gateway.options import ApiOptions
from draftlane.pricing.collection import CollectionBudget
from draftlane.replicas.learner import LearnerOptions
from draftlane_learner.training.replay import Replayer
from draftlane_proto.learner_wire import sample_from_wire, sample_to_wire
from draftlane_proto.v1 import learner_pb2, learner_pb2_grpc
from tests.support.cluster import eventually, freezable
from tests.support.gateway import COMPLETIONS, bearing, run_beside, serving
from tests.support.heads import WIDTH, save_head
from tests.support.learning import SECRET, learning, sample_of, save_reciting_model
from tests.support.models import edit_weights, load_head, save_model
from tests.support.paths import ROOT

KEYS = {"red-key": "red", "blue-key": "blue", "plain-key": "plain"}
POLICIES = {"red": KeyPolicy(learning_scope="red"), "blue": KeyPolicy(learning_scope="blue")}

pytestmark = pytest.mark.usefixtures("quick_polls", "patient_holds")


@pytest.fixture(scope="module")
def reciting(tmp_path_factory):
    return save_reciting_model(tmp_path_factory.mktemp("reciting"))


@pytest.fixture
def site(cluster, reciting, heads, tmp_path):
    folders = heads["dspark"], reciting
    store = tmp_path / "store"
    with learning(*folders, store) as learner:
        target = cluster.target(reciting, runs_ahead=True)
        yield SimpleNamespace(target=target, head=cluster.head(*folders), learner=learner, store=store, folders=folders)


@asynccontextmanager
async def gateway_of(site, *, address=None, share=1.0, **options):
    learner = LearnerOptions(address or site.learner.address, share)
    options |= {"keys": KEYS, "admin_key": "admin-key", "policies": POLICIES}
    async with serving([site.target], [site.head], learner=learner, **options) as gateway:
        await eventually(lambda: learning_of(gateway)["in_use"] and has_fusion(gateway, site.head.model.fusion))
        yield gateway


def has_fusion(gateway, fusion):
    return any(loop.target.fusions.has(fusion) for loop in gateway.admission.engine._router.open_loops)


def learning_of(gateway):
    return gateway.admission.engine.learning_status(lambda scope: True)


def scope_of(gateway, name):
    return next((each for each in learning_of(gateway)["scopes"] if each["name"] == name), {})


async def ask(gateway, key, prompt, **body):
    body = {"prompt": prompt, "max_tokens": 24, "temperature": 0, "ignore_eos": True, "return_token_ids": True} | body
    code, reply = await gateway.call("POST", COMPLETIONS, json=body, headers=bearing(f"{key}-key"))
    assert code == 200, reply
    return reply["choices"][0]["token_ids"], reply["usage"]["drafts"]


async def command(gateway, scope, action, key="admin", **body):
    body |= {"scope": scope, "action": action}
    return await gateway.call("POST", "/admin/scopes", json=body, headers=bearing(f"{key}-key"))


def samples_in(learner):
    return [(each.scope, sample_from_wire(each.sample)) for each in learner.calls if hasattr(each, "sample")]


async def tell_the_secret(gateway, numbers):
    await asyncio.gather(*(ask(gateway, "red", f"question {next(numbers)}?") for _ in range(16)))


async def promote(site, gateway):
    numbers = itertools.count()
    async with asyncio.timeout(200):
        while not ((pupil := site.learner.pupil("red")) and pupil.scope.record.candidate):
            await tell_the_secret(gateway, numbers)
            await site.learner.teach()
        while scope_of(gateway, "red").get("version", "first") == "first":
            await tell_the_secret(gateway, numbers)
    return scope_of(gateway, "red")["version"]


def drafts_of(site):
    """A list that gets every chain that the head makes from now on."""
    chains = []

    def record(request, context, answer):
        response = answer(request, context)
        chains.extend((list(each.tokens), list(each.chances)) for each in response.chains)
        return response

    site.head.intercept = record
    return chains


def tells_the_secret(chains):
    pieces = [list((SECRET * 2)[start : start + 4]) for start in range(len(SECRET))]
    return any(tokens in pieces for tokens, _ in chains)


@pytest.mark.slow
async def test_a_scope_learns_a_secret_which_no_other_scope_ever_sees_and_forgetting_ends_that(site, monkeypatch):
    monkeypatch.setattr("draftlane_learner.online.tutor._LEAST_STEPS", 80)
    async with gateway_of(site) as gateway:
        chains = drafts_of(site)

        async def drafted_for(key):
            chains.clear()
            tokens, counts = await ask(gateway, key, "a new question?")
            return tokens, counts["rounds"], list(chains)

        before = await drafted_for("blue")
        assert await drafted_for("red") == before
        version = await promote(site, gateway)
        assert (await command(gateway, "red", "pin"))[0] == 200  # so that no lane is given to the first head
        tokens, rounds, own_chains = await drafted_for("red")
        # Samples reach the learner in no fixed order, so which chains are wholly right differs from run to run.
        assert tells_the_secret(own_chains)
        assert not tells_the_secret(before[2])
        assert (bytes(tokens), tokens, rounds < 10 < 20 < before[1]) == ((SECRET * 2)[:24], before[0], True)
        assert [await drafted_for(key) for key in ("blue", "plain")] == [before] * 2
        assert [each["kind"] for each in scope_of(gateway, "red")["history"]] == ["nominated", "promoted", "pinned"]

        # Versions outlive both services, and reach the drafter again.
        site.learner.server.stop(0)
        site.head.restart()
        with learning(*site.folders, site.store, listen=site.learner.address) as learner:
            async with asyncio.timeout(60):
                while (await drafted_for("red"))[1] != rounds:
                    await asyncio.sleep(0.05)
            assert site.head.service.versions.digests == [version]
            assert (await command(gateway, "red", "forget"))[0] == 200
            assert (site.head.service.versions.digests, learner.pupil("red"), list(site.store.glob("*red*"))) == (
                [],
                None,
                [],
            )
            assert await drafted_for("red") == before


@pytest.mark.parametrize(
    "policy", [Policy("fixed"), Policy("fixed", 0, run_ahead="on"), Policy()], ids=["holds", "runs", "priced"]
)
async def test_only_requests_that_opted_in_are_sampled_and_each_sample_is_whole(site, policy):
    async with gateway_of(site, policy=policy) as gateway:
        bystander = asyncio.create_task(ask(gateway, "plain", "PRIVATE " * 4, max_tokens=400))
        await eventually(lambda: len(site.target.service.lanes))
        settings = [{}, {"temperature": 1, "seed": 3, "logprobs": 2}, {"prompt": "a long one " * 30}]
        replies = await asyncio.gather(
            *(ask(gateway, "red", **{"prompt": f"offered {n}"} | each) for n, each in enumerate(settings))
        )
        assert [each[0] for each in replies] == [
            (await ask(gateway, "plain", **{"prompt": f"offered {n}"} | each))[0] for n, each in enumerate(settings)
        ]
        await bystander
        await eventually(lambda: learning_of(gateway)["samples_sent"] == 3)
    samples = samples_in(site.learner)
    assert {(scope, each.first) for scope, each in samples} == {("red", 0)}
    assert sorted(list(each.tokens[each.prompt_length :]) for _, each in samples) == sorted(each[0] for each in replies)
    assert not any(b"PRIVATE" in call.SerializeToString() for call in site.learner.calls)
    assert any(b"offered" in call.SerializeToString() for call in site.learner.calls)  # an id under 128 is one byte
    assert {each.scope for call in site.learner.calls for each in getattr(call, "results", ())} <= {"red"}
    assert [path.name for path in site.store.rglob("*")] == ["lock"]


async def test_a_replay_counts_the_rounds_that_serving_took(cluster, tmp_path):
    target, head = sometimes_right(tmp_path)
    with learning(head, target, tmp_path / "store") as learner:
        site = SimpleNamespace(target=cluster.target(target), head=cluster.head(head, target), learner=learner)
        async with gateway_of(site) as gateway:
            counts = []
            for seed in range(4):
                counts.append((await ask(gateway, "red", f"prompt {seed}", temperature=min(2, seed), seed=seed))[1])
                await eventually(lambda seed=seed: learning_of(gateway)["samples_sent"] > seed)
    replayed = Replayer(load_head(head, target)).replay([sample for _, sample in samples_in(learner)])
    assert [(each.rounds + 1, each.accepted) for each in replayed] == [
        (each["rounds"], each["accepted"]) for each in counts
    ]
    assert sum(each.accepted for each in replayed) > 10


def sometimes_right(folder):
    """Their logits are so even that the noise, which both share, often decides."""

    def flatten(tensors):
        tensors["lm_head.weight"] /= 10

    target = save_model(folder / "target", tie_word_embeddings=False)
    head = save_head(folder / "head", "dflash")
    for each in (target, head):
        edit_weights(each, flatten)
    return target, head


async def test_no_more_is_collected_once_the_share_is_spent(site):
    async with gateway_of(site, share=1e-9) as gateway:
        for number in range(4):
            await ask(gateway, "red", f"prompt {number}")
    windows = [window for request in site.target.requests for window in request.windows]
    assert 0 < sum(bool(each.choices) for each in windows) <= 2
    assert len({each.lane.key for each in windows}) == 4


def test_the_budget_holds_collecting_to_its_share():
    budget = CollectionBudget(0.015)
    total_ms = 0.0
    spent_ms = 0.0
    for _ in range(2000):
        is_collected = budget.may_start
        for _ in range(100):
            is_collected &= not budget.must_stop
            budget.observe(20 + 2 * is_collected, 2 * is_collected)
            total_ms += 20 + 2 * is_collected
            spent_ms += 2 * is_collected
    assert spent_ms / total_ms == pytest.approx(0.015, rel=0.01)


async def test_no_stream_waits_for_a_frozen_learner_and_its_samples_are_bounded(site, monkeypatch):
    monkeypatch.setattr("draftlane.replicas.learner._MOST_WAITING_BYTES", 20_000)
    async with freezable(site.learner) as relay, gateway_of(site, address=relay.address) as gateway:
        expected, _ = await ask(gateway, "plain", "hello")
        relay.thawed.clear()
        replies = [await ask(gateway, "red", "hello") for _ in range(6)]
        assert [tokens for tokens, _ in replies] == [expected] * 6
        assert any(counts["drafted"] for _, counts in replies)
        assert learning_of(gateway)["samples_sent"] == 0 < learning_of(gateway)["samples_dropped"]
        relay.thawed.set()
        await eventually(lambda: learning_of(gateway)["samples_sent"])


async def test_a_key_sees_only_its_own_scope_and_metrics_name_scopes_only_by_a_flag(site):
    async with gateway_of(site) as gateway, gateway_of(site, api=ApiOptions(names_scopes=True)) as naming:
        for key in ("red", "blue", "red", "blue"):
            await ask(gateway, key, "hello")
            await eventually(lambda key=key: scope_of(gateway, key))
        await eventually(lambda: all(scope_of(each, "blue").get("tokens_a_round") for each in (gateway, naming)))
        seen = {}
        for key in ("red", "plain", "admin"):
            _, status = await gateway.call("GET", "/admin/status", headers=bearing(f"{key}-key"))
            seen[key] = [each["name"] for each in status["learning"]["scopes"]]
        assert seen == {"red": ["red"], "plain": [], "admin": ["blue", "red"]}
        assert {each.labels.get("scope") for each in await gateway.samples()} == {None}
        assert {each.labels.get("scope") for each in await naming.samples()} == {None, "red", "blue"}
        names = {each.name for each in await naming.samples() if re.match("draftlane_(scope|learner)_", each.name)}
        assert names == set(re.findall(r"`(draftlane_(?:scope|learner)_\w+)`", (ROOT / "docs/learning.md").read_text()))
        dashboard = (ROOT / "k8s/chart/files/draftlane.json").read_text()
        assert (plotted := set(re.findall(r"draftlane_scope_\w+", dashboard)))
        assert plotted <= names

        assert (await command(gateway, "red", "forget", key="red"))[0] == 401
        for scope, action, more, cause in (
            ("green", "pin", {}, "nothing has been learnt"),
            ("../red", "forget", {}, "a scope's name"),
            ("red", "roll-back", {}, "already has the first head"),
            ("red", "pin", {"version": "abcd"}, "must be one of first"),
            ("red", "promote", {}, "action"),
        ):
            code, reply = await command(gateway, scope, action, **more)
            assert (code, cause in reply["error"]["message"]) == (400, True), reply
        done = await run_beside(
            "scope", "pin", "red", "first", f"--gateway={gateway.url}", env={"DRAFTLANE_ADMIN_KEY": "admin-key"}
        )
        assert "scope red: version first, pinned" in done.stdout, done.stderr


def test_a_sample_that_does_not_fit_is_refused_and_one_from_before_a_forgetting_is_dropped(site, monkeypatch):
    monkeypatch.setattr("draftlane_learner.online.scopes.MOST_TRANSIT_SECONDS", 0)
    good = sample_of([1, 2, 3, 4], bytes(3 * 2 * WIDTH), 1)
    with grpc.insecure_channel(site.learner.address) as channel:
        stub = learner_pb2_grpc.LearnerServiceStub(channel)

        def put(sample, **fields):
            fields = {"scope": "red", "fusion_digest": site.head.model.fusion.digest} | fields
            stub.PutSample(learner_pb2.PutSampleRequest(sample=sample_to_wire(sample), **fields))

        for sample, fields, cause in (
            (good, {"fusion_digest": "other"}, "another head"),
            (good, {"scope": ""}, "a scope's name"),
            (replace(good, features=b"\0"), {}, "bytes of features"),
            (replace(good, features=b"\xff" * len(good.features)), {}, "not finite"),
            (replace(good, choices=b""), {}, "choices"),
            (replace(good, tokens=[1, 2, 3, 999]), {}, "outside the vocabulary"),
            (replace(good, prompt_length=3), {}, "two tokens"),
        ):
            with pytest.raises(grpc.RpcError, match=cause):
                put(sample, **fields)
        put(good)
        stub.Command(learner_pb2.CommandRequest(scope="red", action=learner_pb2.ACTION_FORGET))
        put(good, age_seconds=600)
        assert not site.learner.pupil("red")
        put(good)
        assert site.learner.pupil("red")
