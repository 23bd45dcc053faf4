import asyncio
import json
import re
import signal
from itertools import pairwise

import pytest
from typer import BadParameter

from draftlane.cli.bench_options import parse_rates, parse_slo
from tests.support.cluster import eventually
from tests.support.command import Command, run
from tests.support.models import EOS, START, save_model, save_scripted_model, spelling

SMALL = "--tokens=24", "--rounds=2", "--streams=1,3"


def at(target, *drafters):
    return "--target", target.address, *(f"--drafter={drafter.address}" for drafter in drafters)


def report(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.mark.slow
def test_a_matrix_over_two_drafters_with_a_slow_link(cluster, tiny, similar, tmp_path):
    (prompts := tmp_path / "<b>$x^$[red].txt").write_text("one\ntwo\n")
    services = at(cluster.target(tiny), cluster.drafter(tiny), cluster.drafter(similar))
    command = run(
        "bench",
        *SMALL,
        *services,
        "--prompts",
        prompts,
        "--link-delay=6",
        "--out",
        tmp_path,
        "--trace",
        tmp_path / "trace",
    )
    assert (command.code, command.stderr) == (0, "")
    cells = report(tmp_path)["cells"]
    assert len({(cell["arm"], cell["temperature"], cell["streams"]) for cell in cells}) == len(cells) == 5 * 2 * 2
    assert all(
        cell["tokens_equal"] and cell["tokens_compared"] > 40 and cell["tokens_per_second"] > 0 for cell in cells
    )
    assert all((cell["ratio_to_plain"], cell["acceptance"]) == (1, None) for cell in cells if cell["arm"] == "plain")
    assert all(cell["acceptance"] == 1 for cell in cells if cell["arm"].startswith("fixed 1"))
    assert all(drafter["table"]["network_ms"] >= 6 for drafter in report(tmp_path)["calibration"]["drafters"])

    order = [json.loads(line)["arm"] for line in (tmp_path / "trace").read_text().splitlines()]
    assert sum(one != other for one, other in pairwise(order)) > 5 * 4 * 3
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;$x^$[red]" in page
    assert "<b>$x^$[red]" in command.stdout
    assert [source[:5] for source in re.findall(r'(?:src|href)="(.*?)"', page)] == ["data:"] * 4


@pytest.mark.slow
def test_streams_that_reach_end_of_text_are_refilled_with_new_prompts(cluster, tmp_path):
    target = cluster.target(save_scripted_model(tmp_path / "model", spelling(START, *b"abcde", EOS)))
    assert (
        run("bench", "--quick", "--streams=2", "--rounds=1", "--policy=floor", *at(target), "--out", tmp_path).code == 0
    )
    assert [cell["arm"] for cell in report(tmp_path)["cells"]] == ["plain", "floor"] * 2
    lanes = [w.lane for call in target.requests for w in call.windows]
    prompts = {(*lane.earlier_tokens, *lane.tokens) for lane in lanes if lane.sequence == 1}
    assert len(prompts) >= 2 * (2 * 32 // 6)


@pytest.mark.slow
async def test_an_interrupted_run_keeps_its_cells_and_resumes(cluster, tiny, tmp_path):
    flags = (
        "bench",
        "--tokens=200",
        "--rounds=2",
        "--streams=1,2",
        *at(cluster.target(tiny), cluster.drafter(tiny)),
        "--out",
        tmp_path,
    )
    command = Command(*flags)
    await eventually((tmp_path / "report.json").exists, seconds=100)
    command.process.send_signal(signal.SIGINT)
    (await asyncio.to_thread(command.finish)).assert_clean_failure("interrupted")
    before = report(tmp_path)
    assert not before["complete"]
    assert "not finished" in (tmp_path / "report.html").read_text()

    run(*flags, "--resume", "--tokens=9").assert_clean_failure("cannot resume", "tokens = 200")
    assert (resumed := run(*flags, "--resume")).code == 0, resumed.stderr
    after = report(tmp_path)
    assert (after["complete"], len(after["cells"])) == (True, 3 * 8)
    assert after["cells"][: len(before["cells"])] == before["cells"]


@pytest.mark.slow
def test_a_failed_gate_exits_1_an_undecided_one_3_and_a_mismatch_fails_regardless(cluster, tiny, unrelated, tmp_path):
    target = cluster.target(tiny)
    flags = "bench", "--quick", "--streams=1", *at(target, cluster.drafter(unrelated)), "--out", tmp_path
    (failed := run(*flags, "--gate=1000")).assert_clean_failure("priced", "below the gate of 1000")
    assert [cell["verdict"] for cell in report(tmp_path)["cells"]] == [None, "fail", "fail"] * 2
    (undecided := run(*flags, "--gate=0.99", "--max-seconds=0.001")).assert_clean_failure("too short", "--max-seconds")
    assert (failed.code, undecided.code) == (1, 3)
    assert (
        '<p class="answer">The test was too short to decide on drafting at 1 stream'
        in (tmp_path / "report.html").read_text()
    )
    before = report(tmp_path)["cells"]
    resumed = run(*flags, "--gate=0.01", "--gate-margin=0.001", "--resume")
    assert (resumed.code, "with a margin of 0.001" in resumed.stdout) == (0, True), resumed.stderr
    after = report(tmp_path)["cells"]
    assert [(cell["arm"], cell["runs"]) for cell in after] == [(cell["arm"], 2) for cell in before]
    assert run(*flags, "--gate=1000", "--resume").code == 1
    assert [cell["evidence"] for cell in report(tmp_path)["cells"]] == [cell["evidence"] for cell in after]

    def wrong_when_drafted(request, context, answer):
        reply = answer(request, context)
        if request.windows[0].drafts:
            reply.verdicts[0].tokens[-1] = (reply.verdicts[0].tokens[-1] + 1) % 256
        return reply

    target.intercept = wrong_when_drafted
    run(*flags).assert_clean_failure("fixed", "differs from plain")


@pytest.mark.slow
def test_arrivals_beside_streams_that_do_not_fit_the_cache(cluster, tiny, tmp_path):
    (prompts := tmp_path / "mine.txt").write_text("one\ntwo\n")
    services = at(cluster.target(tiny, cache_bytes=12 * 8192), cluster.drafter(tiny))
    load = "--streams=2", "--request-rate=20", "--slo=ttft:60000,tpot=60s", "--tokens=24", "--temperature=0"
    limits = "--rounds=2", "--max-seconds=8", "--fixed-depth=0"
    command = run("bench", *load, *limits, *services, "--prompts", prompts, "--out", tmp_path)
    assert (command.code, command.stderr.count("do not fit the cache")) == (0, 1), command.stderr
    cells = report(tmp_path)["cells"][1::2]
    assert [(cell["streams"], cell["request_rate"]) for cell in cells] == [(2, None), (None, 20)]
    assert all(cell["method"] == "blocks" and cell["tokens_equal"] and cell["goodput"] for cell in cells)
    assert "Latency against throughput" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *((parse_rates, text) for text in ("0", "inf", "1e9", "", "-1")),
        *((parse_slo, t) for t in ("5", "ttft:0", "x:1")),
    ],
)
def test_a_bad_rate_or_limit_is_refused(parse, text):
    with pytest.raises(BadParameter, match="is not a"):
        parse([text])


def test_a_prompt_too_long_for_the_target_is_named_by_its_line(cluster, tiny, tmp_path):
    (prompts := tmp_path / "mine.txt").write_text("short\n\n" + "long " * 200)
    command = run("bench", *SMALL, *at(cluster.target(tiny)), "--prompts", prompts, "--out", tmp_path)
    command.assert_clean_failure("mine.txt, line 3", "context of 512")


def test_a_second_run_keeps_the_first_ones_report(cluster, tiny, tmp_path):
    earlier = {"report.json": "{}", "report.html": "page", "calibration.json": "costs", "report.1.json": "oldest"}
    for name, text in earlier.items():
        (tmp_path / name).write_text(text)
    flags = "--quick", "--tokens=4", "--streams=1", "--rounds=1", "--out", tmp_path
    assert run("bench", *flags, *at(cluster.target(tiny))).code == 0
    assert report(tmp_path)["complete"]
    kept = "report.2.json", "report.2.html", "calibration.2.json", "report.1.json"
    assert [(tmp_path / name).read_text() for name in kept] == list(earlier.values())


@pytest.mark.slow
def test_an_agents_turns_reuse_their_histories_unless_the_cache_has_lost_them(cluster, tmp_path):
    model = save_model(tmp_path / "model", max_position_embeddings=16_384)
    load = "--workload=agent", "--streams=2", "--temperature=0", "--tokens=4", "--rounds=6", "--fixed-depth=0"
    shares = []
    for options in ({}, {"prefix_cache": False}):
        command = run("bench", *load, *at(cluster.target(model, cache_bytes=2**25, **options)), "--out", tmp_path)
        assert (command.code, "cached" in command.stdout) == (0, True), command.stderr
        shares.append([cell["cached_share"] for cell in report(tmp_path)["cells"]])
    assert min(shares[0]) > 0.6
    assert shares[1] == [0, 0]
