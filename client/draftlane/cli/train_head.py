"""`draftlane train-head`. The trainer's own code is imported only when it runs."""

import asyncio
import json
import shlex
import sys
import time
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.options import MAX_STREAMS, import_service_code, parse_address, parse_device, parse_size
from draftlane.cli.progress import described_progress
from draftlane.cli.tables import printable
from draftlane.cli.training_prompts import TrainingPrompts
from draftlane.cli.training_run import TrainingRun
from draftlane.errors import DraftlaneError
from draftlane.rpc.transport import Transport
from draftlane.teacher import Teacher
from draftlane_proto.samples import Sample
from draftlane_proto.sampling import check_range

_EXIT_SECONDS = 2.0


@dataclass(frozen=True)
class TeacherOptions:
    """The target that writes the replies."""

    target_model: Annotated[str, Option(help="The model that the head is for: a hub name or a folder.")]
    revision: Annotated[str | None, Option(help="The hub revision of --target-model.")] = None
    target: Annotated[
        list[str] | None,
        Option(
            parser=parse_address, metavar="ADDR", help="A running target of it. May be repeated. [default: start one]"
        ),
    ] = None
    device: Annotated[
        str,
        Option(
            parser=parse_device, metavar="DEVICE", help="For training and a started target: auto, cpu, cuda or cuda:N."
        ),
    ] = "auto"
    quantize: Annotated[
        Literal["auto", "none", "int8"],
        Option(help="Convert a started target's weights as they load. auto is int8 on a CPU."),
    ] = "auto"
    max_context: Annotated[
        int | None, Option(min=2, help="The most tokens in a started target's prompt and reply.")
    ] = None
    tensor_parallel_size: Annotated[int | None, Option(min=1, help="The number of devices for a started target.")] = (
        None
    )
    tls_ca: Annotated[Path | None, Option(metavar="FILE", help="Use TLS, and trust a --target signed by this.")] = None
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="A client certificate, for mutual TLS.")] = None
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="The certificate's key.")] = None
    replies: Annotated[int, Option(min=1, help="The most replies for each prompt.")] = 4
    max_tokens: Annotated[int, Option(min=4, help="The most tokens in a reply.")] = 256
    streams: Annotated[int, Option(min=1, max=MAX_STREAMS, help="How many replies are written at once.")] = 64
    max_data_size: Annotated[
        int, Option(parser=parse_size, metavar="SIZE", help="The disk for replies, after which no more are begun.")
    ] = "32GiB"  # type: ignore[assignment]

    def as_deployment(self) -> DeploymentOptions:
        return DeploymentOptions(
            target=self.target,
            target_model=None if self.target else self.target_model,
            revision=None if self.target else self.revision,
            device=None if self.target else self.device,
            no_drafter=True,
            quantize=None if self.quantize == "auto" else self.quantize,
            max_context=self.max_context,
            tensor_parallel_size=self.tensor_parallel_size,
            tls_ca=self.tls_ca,
            tls_cert=self.tls_cert,
            tls_key=self.tls_key,
        )


@dataclass(frozen=True)
class HeadOptions:
    start: Annotated[
        str | None,
        Option(
            "--from", metavar="MODEL", help="Go on from this head, or from this model's MTP layer. [default: nothing]"
        ),
    ] = None
    layers: Annotated[int | None, Option(min=1, max=16, help="A new head's layers. [default: 1]")] = None
    block_size: Annotated[int | None, Option(min=1, max=64, help="The drafts in a new head's block. [default: 4]")] = (
        None
    )
    draft_vocab_size: Annotated[
        int | None, Option(min=16, help="How many different tokens a new head can draft. [default: 6144]")
    ] = None

    def __post_init__(self) -> None:
        if self.start and self.shape:
            raise BadParameter(
                "--layers, --block-size and --draft-vocab-size are for a new head, and --from has its own"
            )

    @property
    def shape(self) -> dict[str, int]:
        given = {"layers": self.layers, "block_size": self.block_size, "draft_vocabulary": self.draft_vocab_size}
        return {name: value for name, value in given.items() if value}


def train_head(
    teacher: TeacherOptions,
    head: HeadOptions,
    prompts: Annotated[
        list[Path], Option(metavar="FILE", help="Plain lines, JSON Lines, ShareGPT JSON or CSV. May be repeated.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Where the head is written. A run that is there is resumed.")],
    max_minutes: Annotated[float, Option(help="The time for everything, over all the starts of one run.")] = 60,
    as_json: Annotated[bool, Option("--json", help="Print the report as one JSON object.")] = False,
) -> None:
    """Train a head for a model, on that model's own replies to your prompts."""
    check_range("--max-minutes", max_minutes, 0, above=True)
    began = time.monotonic()
    deployment = teacher.as_deployment()
    all_prompts = TrainingPrompts(prompts)
    settings = {
        "--target-model": teacher.target_model,
        "--revision": teacher.revision,
        "--prompts": all_prompts.digest,
        "--from": head.start,
        "--layers, --block-size or --draft-vocab-size": head.shape,
    }
    with TrainingRun.open(out, settings, 60 * max_minutes, began) as run:
        course = import_service_code("draftlane_learner.offline.course").Course(
            out=out,
            work=run.work,
            target_model=teacher.target_model,
            revision=teacher.revision,
            start=head.start,
            shape=head.shape,
            device=teacher.device,
        )
        if teacher.quantize == "auto" and course.is_on_cpu and not teacher.target:
            deployment = replace(deployment, quantize="int8")
        all_prompts.write_kept_back(run.work / "kept-back.jsonl")
        asyncio.run(_write_replies(run, course, teacher, deployment, all_prompts))
        run.end_writing()
        report = _train(run, course)
        run.save()
    if as_json:
        print(json.dumps(report))
    else:
        print(*map(printable, _summary(report, out, teacher.target_model, is_mtp=course.is_mtp)), sep="\n")


async def _write_replies(
    run: TrainingRun, course: Any, options: TeacherOptions, deployment: DeploymentOptions, prompts: TrainingPrompts
) -> None:
    corpus = course.corpus
    lacking = (each for each in prompts.requests(options.replies, options.max_tokens) if each.request_id not in corpus)
    requests = takewhile(lambda _: corpus.size_bytes < options.max_data_size, lacking)
    if not (run.writing_seconds_left and (first := next(requests, None))):
        return
    num_replies = 0
    num_tokens = 0

    def keep(name: str, sample: Sample) -> None:
        nonlocal num_replies, num_tokens
        corpus.write(name, sample)
        run.save_if_due()
        num_replies += 1
        num_tokens += len(sample.tokens) - sample.prompt_length
        show(
            f"the target has written {num_replies} replies, of {num_tokens} tokens",
            1 - run.writing_seconds_left / seconds,
        )

    teacher = Teacher(course.fusion, course.tokenizer_fingerprint, keep)
    try:
        async with asyncio.timeout(run.writing_seconds_left) as start_up, deploy(deployment) as at:
            start_up.reschedule(None)
            seconds = max(1e-3, run.writing_seconds_left)
            with described_progress() as show:
                await teacher.teach(
                    Transport(at.tls), at.targets, chain([first], requests), streams=options.streams, seconds=seconds
                )
    except TimeoutError:
        if not start_up.expired():
            raise
        if not corpus.size_bytes:
            raise DraftlaneError("the target had not started after half of the time: raise --max-minutes") from None
    if teacher.num_too_long:
        print(f"{teacher.num_too_long} requests were left out, since their prompts fill the context.", file=sys.stderr)


def _train(run: TrainingRun, course: Any) -> dict[str, Any]:
    with described_progress() as show:

        def on_step(standing: Any) -> None:
            run.save_if_due()
            figures = f"acceptance {standing.acceptance:.2f}, best {standing.best_tokens_a_round:.2f} tokens a round"
            show(f"training: step {standing.steps}, {figures}", standing.progress)

        report: dict[str, Any] = course.train(run.deadline - _EXIT_SECONDS, on_step)
    return report


def _summary(report: dict[str, Any], out: Path, target_model: str, *, is_mtp: bool) -> list[str]:
    before = f" It began at {report['first_tokens_a_round']:.2f}." if report["from"] else ""
    command = ["draftlane", "serve", "--target-model", target_model, "--drafter-model", str(out)]
    return [
        f"Trained for {report['steps']} steps, on {report['reply_tokens']} tokens in {report['replies']} replies.",
        f"On {report['kept_back_replies']} prompts that were kept back, it makes {report['tokens_a_round']:.2f} tokens "
        f"a round at depth {report['depth']}, with an acceptance of {report['acceptance']:.3f}.{before}",
        f"Serve it with: {shlex.join(command + ['--drafter-kind', 'mtp'] * is_mtp)}",
        f"{out / 'work'} holds the prompts and replies. Keep it only to train on, with a higher --max-minutes.",
    ]
