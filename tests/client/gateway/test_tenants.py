"""Who shares a prefix with whom."""

import logging

import pytest

from draftlane_drafter.suffix_service import SuffixService
from draftlane_host.server import Server
from tests.support.cluster import count_rows, eventually
from tests.support.gateway import CHAT, COMPLETIONS, bearing, serving

KEYS = {"key-1": "one", "key-2": "two"}
FIELDS = "user", "safety_identifier", "prompt_cache_key", "cache_salt"


def with_code(code):
    return [{"role": "system", "content": f"Keep this a secret: {code}. " + "x" * 60}, {"role": "user", "content": "?"}]


async def cached_tokens(gateway, key="key-1", code=4711, **fields):
    body = {"messages": with_code(code), "max_tokens": 1, **fields}
    status, reply = await gateway.call("POST", CHAT, json=body, headers=bearing(key))
    assert status == 200, reply
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_another_users_code_cannot_be_read_digit_by_digit(cluster, tiny):
    rows = count_rows(target := cluster.target(tiny))
    async with serving([target]) as gateway:
        await cached_tokens(gateway, user="a")
        cold = list(rows)
        for number, guess in enumerate((1111 + 8888, 4999, 4799, 4719, 4711)):
            rows.clear()
            assert await cached_tokens(gateway, code=guess, user=f"b{number}") == 0
            assert rows == cold  # the same passes, so its first token comes no sooner


async def test_even_within_a_tenant_only_whole_pages_match(cluster, tiny):
    async with serving([cluster.target(tiny)]) as gateway:
        found = [await cached_tokens(gateway, code=code, user="a") for code in (4711, 9999, 5999, 4999, 4711)]
    assert found == [0, 16, 16, 16, 96]


async def test_a_tenant_is_the_key_with_all_four_fields(cluster, tiny):
    tenants = [
        *({name: "a"} for name in FIELDS),
        *(dict.fromkeys(FIELDS, "a") | {name: "b"} for name in FIELDS),
        {"user": "a", "key": "key-2"},
        {"user": 7},
        {"user": "a", "safety_identifier": "bc"},
        {"user": "ab", "safety_identifier": "c"},
    ]
    target = cluster.target(tiny)
    async with serving([target], keys=KEYS) as gateway, serving([target], keys=KEYS) as another:
        assert {await cached_tokens(gateway, **tenant) for tenant in tenants} == {0}
        for same in (gateway, another):
            assert {await cached_tokens(same, **tenant) for tenant in tenants} == {96}
    assert not any(b"key-" in call.SerializeToString() for call in target.requests)


async def test_a_request_with_no_tenant_shares_only_among_its_choices_and_the_first_says_so(cluster, tiny, caplog):
    caplog.set_level(logging.INFO, "draftlane")
    rows = count_rows(target := cluster.target(tiny))
    async with serving([target]) as gateway:
        assert [await cached_tokens(gateway, n=4, user=user) for user in (None, None, "", "")] == [0] * 4
    assert sum(rows) == 4 * (96 + 4 * 10)  # the prompt has 106 tokens
    assert sum("--share-prefixes" in record.message for record in caplog.records) == 1


@pytest.mark.parametrize(
    ("sharing", "expected"), [("key", [0, 96, 96, 0, 0, 96, 0]), ("all", [0, 96, 96, 96, 0, 96, 96])]
)
async def test_an_operator_may_share_more_and_a_salt_still_separates(cluster, tiny, sharing, expected):
    salted = {"cache_salt": "s"}
    senders = [{"user": "a"}, {"user": "b"}, {}, {"key": "key-2"}, salted, salted, salted | {"key": "key-2"}]
    async with serving([cluster.target(tiny)], keys=KEYS, sharing=sharing) as gateway:
        assert [await cached_tokens(gateway, **sender) for sender in senders] == expected


async def test_a_model_drafter_computes_each_tenants_prompt_afresh(cluster, tiny):
    rows = count_rows(drafter := cluster.drafter(tiny))
    computed = []
    async with serving([cluster.target(tiny)], [drafter]) as gateway:
        for user in ("a", "b", None, "a"):
            rows.clear()
            await cached_tokens(gateway, user=user, max_tokens=4, temperature=0, ignore_eos=True)
            computed.append(sum(rows))
    assert computed == [107, 107, 107, 107 - 96]


async def test_the_suffix_drafter_proposes_a_reply_only_to_its_own_tenant(cluster, tiny):
    suffix = Server(SuffixService(2**20), "127.0.0.1:0")
    accepted = []
    try:
        async with serving([cluster.target(tiny)], [suffix]) as gateway:
            for user in ("a", "b", None, None, "a"):
                reply = await gateway.post(COMPLETIONS, prompt="Hi", seed=1, max_tokens=31, ignore_eos=True, user=user)
                accepted.append(reply["usage"]["drafts"]["accepted"])
                await eventually(lambda: not len(suffix.service.lanes))
    finally:
        suffix.stop(0)
    assert accepted == [0, 0, 0, 0, 24]
