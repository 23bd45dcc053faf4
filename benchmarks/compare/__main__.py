"""`make compare`."""

import asyncio
import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import BadParameter, Option

from benchmarks.compare.contest import Contest
from benchmarks.compare.engine import Engine, Prompt
from benchmarks.compare.histories import AGENT_STREAMS, Histories
from benchmarks.compare.libraries import STOPPED, Library, library_engines
from benchmarks.compare.peers.worker import Setup
from benchmarks.compare.presentation import plot, tables
from benchmarks.compare.quality import Quality
from benchmarks.compare.runs import QUALITY, Record, Runs, digest
from benchmarks.compare.servers import OURS, Server, own_engines
from benchmarks.compare.summary import summarise
from draftlane.bench.workloads import built_in_workloads
from draftlane.chat.messages import Message
from draftlane.cli.deployment import DeploymentOptions
from draftlane.cli.inputs.prompts import read_workloads
from draftlane.cli.options import parse_streams, parse_url, with_option_groups
from draftlane.cli.services import DEFAULT_DRAFTER, DEFAULT_TARGET, CpuArithmetic
from draftlane.cli.tables import printable
from draftlane.errors import DraftlaneError
from draftlane.protocol import TokenizerFiles
from draftlane.text.tokenizer import PromptEncoder
from draftlane_proto.stored import move_aside, read_stored, write_stored
from draftlane_runtime.backend.cpu.kernels import instruction_sets
from draftlane_runtime.errors import ModelError
from draftlane_runtime.loading.checkpoint import find_checkpoint
from draftlane_runtime.loading.tokenizer import read_vocabulary
from draftlane_runtime.machine import processor_name, usable_threads

FORMAT_VERSION = 1
_ANY_LENGTH = 2**20
_PEERS = Path(__file__).with_name("peers") / "requirements.txt"


class Part(StrEnum):
    WAVES = "waves"
    AGENT = "agent"
    CONTEXT = "context"


@dataclass(frozen=True)
class Terms:
    """A resumed run must have the same ones."""

    target_model: str = DEFAULT_TARGET
    drafter_model: str = DEFAULT_DRAFTER
    tokens: Annotated[int, Option(min=2, help="In each reply.")] = 128
    long_prompt_tokens: Annotated[int, Option(min=64, max=2**15, help="For the time to the first token.")] = 512
    cpu_arithmetic: Annotated[CpuArithmetic, Option()] = "auto"


def main(
    terms: Terms,
    prompts: Annotated[list[Path] | None, Option(metavar="FILE", help="May be repeated.")] = None,
    streams: str = "1,4,8,16",
    rounds: Annotated[int, Option(min=1)] = 4,
    bits: Annotated[list[int] | None, Option(help="16 or 8. May be repeated. [default: both]")] = None,
    temperature: Annotated[list[float] | None, Option(min=0, help="May be repeated. [default: 0 and 1]")] = None,
    part: Annotated[list[Part] | None, Option(help="May be repeated. [default: all]")] = None,
    context_tokens: Annotated[int, Option(min=256, max=2**15, help="For the part 'context'.")] = 7000,
    least_share: Annotated[
        float, Option(min=0, max=1, help="Of the best peer's speed in trials, to be timed. 0 times all in every round.")
    ] = 0.85,
    retune: Annotated[bool, Option("--retune", help="Forget the peers' trials on this processor.")] = False,
    peer_url: Annotated[
        list[str] | None, Option(parser=parse_url, metavar="URL", help="An OpenAI-compatible server. May be repeated.")
    ] = None,
    peer_extra: Annotated[
        dict[str, Any] | None, Option(parser=json.loads, metavar="JSON", help="Fields for requests to --peer-url.")
    ] = None,
    without: Annotated[
        list[str] | None, Option(help="Make no runs of this library or engine. May be repeated.")
    ] = None,
    peers_python: Annotated[Path, Option(help="Has OpenVINO GenAI and llama.cpp.")] = Path(".venv-peers/bin/python"),
    out: Annotated[Path, Option(metavar="DIR")] = Path("comparison"),
    resume: Annotated[bool, Option("--resume", help="Keep the finished runs in --out.")] = False,
) -> None:
    """Run Draftlane and its peers in turn, and write comparison.md, .svg and .json."""
    if not isinstance(peer_extra or {}, dict):
        raise BadParameter("it must be a JSON object", param_hint="'--peer-extra'")
    if not set(classes := list(dict.fromkeys(bits or [16, 8]))) <= {16, 8}:
        raise BadParameter("it must be 16 or 8", param_hint="'--bits'")
    if unknown := {each.partition(", ")[0] for each in without or ()} - {OURS, *Library}:
        raise BadParameter(f"{min(unknown)!r} is not one of {', '.join([OURS, *Library])}", param_hint="'--without'")
    widths = parse_streams(streams)
    file = out / "comparison.json"
    given = read_workloads(prompts) if prompts else built_in_workloads()
    about = asdict(terms) | {"hardware": f"{processor_name()}, {usable_threads()} threads", "peer_extra": peer_extra}
    about["prompts"] = {each.name: hashlib.sha256(ascii(each.conversations).encode()).hexdigest() for each in given}
    records = _earlier_records(file, about) if resume and file.exists() else []
    out.mkdir(parents=True, exist_ok=True)
    if not resume:
        move_aside(file, file.with_suffix(".md"), file.with_suffix(".svg"))

    memory = out / f"trials-{digest([about, instruction_sets(), _PEERS.read_text()])}.json"
    if memory.exists() and not retune:
        records += [each for each in _kept(read_stored(memory, "trials", FORMAT_VERSION)) if each not in records]

    setup = _fetch_models(terms, out)
    encode = _encoder(setup.target)
    workloads = {each.name: list(map(encode, each.conversations)) for each in given}
    text = "\n".join(message.content for each in given for messages in each.conversations for message in messages)
    prompt_of_length = partial(_prompt_of_length, text=text, encode=encode)

    def save(record: Record) -> None:
        write_stored(file, "comparison", FORMAT_VERSION, {"about": about, **summarise(records), "runs": records})
        trials = [each for each in records if each["round"] is None and each["family"] in set(Library)]
        write_stored(memory, "trials", FORMAT_VERSION, {"runs": trials})
        done = (
            "KL divergence {kl_divergence:.2g}"
            if record["workload"] == QUALITY
            else "{tokens} tokens in {seconds:.2f} s"
        )
        result = record.get("failure") or done.format_map(record)
        cell = " ".join(f"{name}={record[name]}" for name in ("round", "workload", "temperature", "streams", "setting"))
        print(printable(f"{record['engine']}: {cell}: {result}"), file=sys.stderr, flush=True)

    def wanted(engines: list[Engine]) -> list[Engine]:
        return [each for each in engines if not {each.family, f"{each.family}, {each.mode}"} & set(without or ())]

    async def compare(bits: int) -> list[Engine]:
        async with AsyncExitStack() as stack:
            ours = wanted(await own_engines(stack, _services(terms, bits), quality))
            peers = library_engines(stack, peers_python, setup, out, bits, quality)
            urls = dict.fromkeys(peer_url or ()) if bits == classes[0] else {}
            peers += [Engine(url, "", Server(url, peer_extra or {}, {}).run, bits=bits) for url in urls]
            contest = Contest(
                ours=ours,
                peers=wanted(peers),
                workloads=workloads,
                long_prompt=prompt_of_length(terms.long_prompt_tokens),
                streams=widths,
                temperatures=temperature or [0.0, 1.0],
                tokens=terms.tokens,
                least_share=least_share,
                runs=runs,
            )
            await contest.tune()
            if Part.WAVES in parts:
                await contest.hold(rounds)
            if Part.AGENT in parts:
                width = min(widths, key=lambda each: abs(each - AGENT_STREAMS))
                histories = Histories(runs=runs, ours=ours, rounds=rounds, least_share=least_share)
                await histories.agent(contest.best_settings(width), encode, width)
        return [*ours, *contest.peers]

    async def compare_in_context(bits: int) -> list[Engine]:
        """No engine drafts here, and each cache has as many bits as the weights."""
        services = _services(terms, bits).without_drafters()
        if bits == 8:
            services = replace(services, kv_cache_dtype="fp8")
        async with AsyncExitStack() as stack:
            ours = [each for each in await own_engines(stack, services, quality) if each.mode == "plain"]
            peers = wanted(library_engines(stack, peers_python, setup, out, bits, quality))
            histories = Histories(runs=runs, ours=ours, rounds=rounds, least_share=least_share)
            await histories.long_context(peers, prompt_of_length, context_tokens, terms.tokens)
        return [*ours, *(each for each in peers if each.context_settings)]

    quality = Quality(setup.target)
    runs = Runs(records, save)
    parts = set(part or Part)
    engines = []
    for each in classes:
        if parts - {Part.CONTEXT}:
            engines += asyncio.run(compare(each))
        if Part.CONTEXT in parts:
            engines += asyncio.run(compare_in_context(each))
    names = list(dict.fromkeys(engine.name for engine in engines))
    summary = summarise(records)
    print(markdown := tables(summary, names))
    file.with_suffix(".md").write_text(markdown, encoding="utf-8")
    plot(summary, names, file.with_suffix(".svg"))


def _earlier_records(file: Path, about: dict[str, Any]) -> list[Record]:
    stored = read_stored(file, "comparison", FORMAT_VERSION)
    for name, value in about.items():
        if (earlier := stored.get("about", {}).get(name)) != value:
            raise DraftlaneError(f"cannot resume {file}: it was run with {name} = {earlier}, not {value}")
    return _kept(stored)


def _kept(stored: dict[str, Any]) -> list[Record]:
    """What failed is tried again, unless it was only too slow."""
    return [record for record in stored["runs"] if record.get("failure") in (None, STOPPED)]


def _fetch_models(terms: Terms, out: Path) -> Setup:
    target, drafter = (find_checkpoint(name, None) for name in (terms.target_model, terms.drafter_model))
    files = [file.absolute() for checkpoint in (target, drafter) for file in checkpoint.fetch_weights(lambda *_: None)]
    pair = hashlib.sha256(ascii([(file, file.stat().st_mtime_ns) for file in files]).encode()).hexdigest()[:12]
    return Setup(
        target.folder.absolute(), drafter.folder.absolute(), out.absolute() / f"models-{pair}", usable_threads()
    )


def _services(terms: Terms, bits: int) -> DeploymentOptions:
    return DeploymentOptions(
        target_model=terms.target_model,
        drafter_model=[terms.drafter_model],
        cpu_arithmetic=terms.cpu_arithmetic,
        quantize="int8" if bits == 8 else None,
        kv_cache_size=2**31,  # as OpenVINO has
        device="cpu",
    )


def _encoder(model: Path) -> Callable[[Sequence[Message]], Prompt]:
    known = read_vocabulary(model)
    encoder = PromptEncoder(
        TokenizerFiles(known.tokenizer_json, known.chat_template, known.special_tokens, frozenset())
    )
    return lambda messages: Prompt(messages, encoder.encode(messages, _ANY_LENGTH))


def _prompt_of_length(tokens: int, text: str, encode: Callable[[Sequence[Message]], Prompt]) -> Prompt:
    """The shortest start of the text, repeated if need be, that has this many tokens."""
    text = text * (1 + 32 * tokens // len(text))
    low = 1
    high = 32 * tokens
    while low < high:
        middle = (low + high) // 2
        low, high = (
            (middle + 1, high) if len(encode([Message("user", text[:middle])]).tokens) < tokens else (low, middle)
        )
    return encode([Message("user", text[:low])])


if __name__ == "__main__":
    try:
        typer.run(with_option_groups(main))
    except (DraftlaneError, ModelError, OSError) as error:
        sys.exit(f"error: {error}")
