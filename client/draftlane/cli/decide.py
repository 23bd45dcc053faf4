"""`draftlane decide`."""

import asyncio
import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.inputs.questions import MAX_FILE_MIB, read_questions
from draftlane.cli.inputs.text import reading
from draftlane.cli.tables import printable
from draftlane.coordinator import Coordinator
from draftlane.decisions import MIN_MASS, THRESHOLD, Decision
from draftlane.errors import DraftlaneError
from draftlane.policy import PLAIN
from draftlane_proto.sampling import check_range


def decide(
    questions: Annotated[Path, Argument(help='Lines like {"question": "...", "candidates": ["...", "..."]}.')],
    services: DeploymentOptions,
    context: Annotated[str | None, Option(help="What every question is about.")] = None,
    context_file: Annotated[Path | None, Option(metavar="FILE", help="A file that holds the context.")] = None,
    threshold: Annotated[float, Option(help="Abstain if the likeliest candidate's share is below this.")] = THRESHOLD,
    min_mass: Annotated[float, Option(help="Abstain if the candidates together hold less than this.")] = MIN_MASS,
    raw: Annotated[bool, Option("--raw", help="Skip the chat template: candidates continue the question.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Choose among fixed answers to questions about one context."""
    if (context is None) == (context_file is None):
        raise BadParameter("give either --context or --context-file")
    check_range("--threshold", threshold, 0, 1)
    check_range("--min-mass", min_mass, 0, 1)
    if context_file:
        with reading(context_file, MAX_FILE_MIB) as text:
            context = text.strip()
        if not context:
            raise DraftlaneError(f"{context_file} is empty")
    asked = read_questions(questions)

    async def run() -> list[Decision]:
        async with (
            deploy(services.without_drafters()) as at,
            Coordinator.connect(at.targets, policy=PLAIN, tls=at.tls) as coordinator,
        ):
            return await coordinator.decide(context or "", asked, threshold=threshold, min_mass=min_mass, raw=raw)

    decisions = asyncio.run(run())
    if as_json:
        print(json.dumps({"decisions": list(map(asdict, decisions))}))
    else:
        print(*map(_describe, decisions), sep="\n\n")


def _describe(decision: Decision) -> str:
    lines = [decision.question, *(f"  {each.probability:5.3f}  {each.text}" for each in decision.candidates)]
    outcome = f"abstains: {decision.reason}" if decision.reason else f"choice: {decision.choice}"
    return "\n".join(map(printable, [*lines, f"  mass {decision.mass:.3g}; {outcome}"]))
