"""A pass tells the device only what has changed, and the device's page tables stay true all the same."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftlane_drafter.model_service import DrafterService
from draftlane_proto.messages import Ahead, Hold, Leaf, Window
from draftlane_proto.sampling import Sampling
from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.page_tables import DevicePageTables
from draftlane_runtime.backend.select import open_backend
from draftlane_runtime.cache.fork import Fork
from draftlane_runtime.cache.pages import PagePool, PageTable
from draftlane_runtime.runner import Span
from draftlane_target.service import TargetService
from tests.support.cluster import plain_entry
from tests.support.models import load, logits_in_chunks, same_bits, some_tokens, table

LANE = st.integers(0, 5)
PAGES = st.integers(0, 8)
CALL = st.tuples(
    st.lists(st.tuples(st.sampled_from(["resize", "put"]), LANE, PAGES), max_size=4),
    st.lists(st.tuples(LANE, st.none() | PAGES), max_size=4),  # lanes in the pass, or branches that leave them there
)


@given(st.lists(CALL, max_size=25))
def test_tables_stay_true_through_rollback_sharing_branches_and_more_lanes_than_slots(calls):
    inputs = InputBatch(open_backend("cpu", 0, 1, None), 4, 160)
    pool = PagePool(99)
    lanes = {}
    tables = DevicePageTables(inputs, 200)
    for number, (changes, spans) in enumerate(calls):
        for change, lane, count in changes:
            pages = lanes.setdefault(lane, PageTable())
            if change == "resize":
                pool.resize(pages, 16 * count)
            elif count < len(pages) and pool.resize(spare := PageTable(), 1):
                pool.freeze(spare[0], lambda: None)
                pool.share(pages, count, spare[0])
        tables.begin_call()
        expected = []
        for lane, index in spans:
            pages = lanes.setdefault(lane, PageTable())
            fork = index is not None and Fork(pages, min(index, len(pages)), [100 + number, 150])
            expected.append((tables.place(fork or pages), [*pages[:index], *fork.own] if fork else list(pages)))
        inputs.backend.run(inputs.finish([]))
        assert [(start, inputs.on_device.words[start:][: len(own)].tolist()) for start, own in expected] == expected


@pytest.mark.parametrize("call", ["step", "hold", "hold ahead"])
def test_what_goes_to_the_device_does_not_grow_with_the_lane(tiny, call):
    sizes = []
    for length in (40, 40 + 25 * 16):
        model = load(tiny, max_rows=512)
        tokens = some_tokens(length + 1)
        service = (TargetService if call == "step" else DrafterService)(model)
        uploads = []
        run = model.backend.run
        model.backend.run = lambda each: uploads.append(len(each.upload)) or run(each)  # noqa: B023
        for entry in (plain_entry("a", tokens[:-1]), plain_entry("a", tokens, length)):
            entry.sampling = Sampling(frequency_penalty=1)
            uploads.clear()
            if call == "step":
                service.verifier.step([Window(entry, True, [1, 2], [Leaf(0, 3), Leaf(1, 3)])])
            else:
                service.propose([Hold(entry, 1, ahead=Ahead([1], [1, 1]) if call == "hold ahead" else None)])
        sizes.append(uploads)
    assert sizes[0] == sizes[1] != []


def test_more_page_copies_than_a_pass_has_rows_all_take_effect(tiny, device):
    model = load(tiny, device=device, max_rows=2)
    tokens = some_tokens(3)
    expected = logits_in_chunks(model, tokens, [1])[2:]
    model.runner.forward([Span(tokens[:2], 0, table(10), 0)])
    for page in range(10, 15):
        model.pages.copy(page, page + 1)
    assert same_bits(model.runner.forward([Span(tokens[2:], 2, table(15), 1)]).cpu(), expected)
    assert model.runner.cache.tokens[15, :3].tolist() == tokens


def test_a_pass_that_is_refused_leaves_no_table_half_sent(tiny):
    model = load(tiny)
    tokens = some_tokens(20)
    pages = table(7, 3)
    expected = logits_in_chunks(model, tokens, [20])
    with pytest.raises(ValueError, match="outside the runner's limits"):
        model.runner.forward([Span(tokens, 0, pages, 0), Span([1], 0, table(10**6), 0)])
    assert same_bits(model.runner.forward([Span(tokens, 0, pages, 20)]), expected)
    assert model.runner.cache.tokens[3, :4].tolist() == tokens[16:]
