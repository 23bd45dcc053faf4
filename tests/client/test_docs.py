import asyncio
import re
import subprocess
import sys

import openai

from benchmarks import figures
from draftlane.gateway.options import ApiOptions
from draftlane.pricing.holds import Prospect, cap, pay, reserve
from draftlane.pricing.prices import Prices
from tests.support.gateway import serving
from tests.support.models import load, save_tokenizer
from tests.support.paths import ROOT


def test_the_python_example_runs(cluster, tiny):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/python-api.md").read_text(), re.DOTALL)[1]
    for port, node in ((50051, cluster.target(tiny)), (50052, cluster.drafter(tiny))):
        example = example.replace(f"127.0.0.1:{port}", node.address)
    assert re.search(rb" \d+ \d+\n$", subprocess.check_output([sys.executable, "-c", example]))


async def test_the_example_of_decisions_runs(cluster, tiny):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/decide.md").read_text(), re.DOTALL)[1]
    async with serving([cluster.target(tiny)], name="MODEL") as gateway:
        transport = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", http_client=transport) as client:
            await asyncio.to_thread(exec, example, names := {"client": client})
    assert [answer.type for answer in names["answers"]] == ["predicate", "choice"]


async def test_the_training_loop_runs_for_three_steps(cluster, tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)[1], names := {})
    api = ApiOptions(weights_folders=[str(tmp_path)], processed_logprobs=True)
    target = cluster.target(tiny, weights_folders=api.weights_folders)
    async with serving([target], [cluster.drafter(tiny)], api=api) as gateway:
        await asyncio.to_thread(names["train"], str(tiny), str(tmp_path), gateway.url)
        assert await gateway.metric("vllm:spec_decode_num_accepted_tokens_total")
    fingerprints = re.findall(r"now serving (\S+)", capsys.readouterr().out)
    save_tokenizer(tmp_path / "step-2")
    assert (len(set(fingerprints)), fingerprints[-1]) == (3, load(tmp_path / "step-2").numerics_id)


def test_every_python_example_has_a_test_that_runs_it():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    examples = {page.name: count for page in pages if (count := page.read_text().count("```python"))}
    tested = "python-api.md", "decide.md", "training.md", "drafters.md", "architecture.md"  # see who else names them
    assert examples == dict.fromkeys(tested, 1)


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], page.name


def test_each_part_of_the_figures_replaces_its_own_table_and_nothing_else():
    page = figures.PAGE.read_text()
    published = set(re.findall("<!-- (.*) -->", page)) - {"end"}
    assert {"gate", "comparison"} < published < set(figures.PARTS)
    assert all(figures.with_table(page, part, "new") == page for part in set(figures.PARTS) - published)
    for part in published:
        before, _, after = figures.with_table(page, part, "\\1 new\n").partition("\\1 new\n")
        assert (page.startswith(before), page.endswith(after)) == (True, True)
        assert page[len(before) : -len(after)].startswith("On ")
        assert "<!--" not in page[len(before) : -len(after)]


def test_the_worked_round_is_what_pricing_does():
    def decide(delay_ms):
        hold_ms = [[13 * depth + delay_ms for depth in range(9)]] * 3
        prices = Prices([140 + 20 * max(0, rows - 6) for rows in range(33)], hold_ms, 0)
        prospects = [Prospect([0.9, 0.8, 0.7, 0.6, 0.5]), Prospect([0.6, 0.3])]
        reserved = reserve(prospects, 2, prices)
        purchase = pay(prospects, reserved, cap(prospects, reserved, 32), 2, prices)
        return reserved, purchase.depths, round(1000 * purchase.tokens_per_ms, 1)

    assert decide(0) == ([4, 0], [4, 0], 26.0)
    assert decide(250) == ([4, 0], [0, 0], 14.3)
