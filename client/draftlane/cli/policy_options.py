"""The options that say how to draft."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from draftlane.cli.options import parse_output_file
from draftlane.cli.trace_file import TraceFile
from draftlane.engine.trace import Trace
from draftlane.policy import Policy, PolicyKind, Switch
from draftlane.replicas.calibration import Calibration


@dataclass(frozen=True)
class DraftingOptions:
    policy: Annotated[PolicyKind, Option(help="How much to draft. No policy changes a token.")] = "priced"
    depth: Annotated[int | None, Option(help="The most drafts a round. [default: 8; 4 if fixed]")] = None
    slack: Annotated[int, Option(help="Priced: how far a chain may exceed the last one's rows.")] = Policy.slack
    floor: Annotated[float, Option(help="Floor: the least chance that gets a row.")] = Policy.floor
    copy_first: Annotated[bool, Option(help="Priced: skip the hold when a copy is worth more.")] = Policy.copy_first
    overlap: Annotated[Switch, Option(help="Draft during passes. auto: where it is priced to pay.")] = "auto"
    trees: Annotated[Switch, Option(help="Verify second choices too. auto: where it is priced to pay.")] = "auto"
    run_ahead: Annotated[Switch, Option(help="Let the target decode between Steps. auto: where that saves time.")] = (
        "auto"
    )
    calibration: Annotated[Path | None, Option(metavar="FILE", help="From `draftlane calibrate --out`.")] = None
    trace: Annotated[
        Path | None, Option(parser=parse_output_file, metavar="FILE", help="Append a JSON line a round.")
    ] = None

    def __post_init__(self) -> None:
        """Refuses bad values now, not after the models have loaded."""
        self.as_policy()
        self.stored_calibration()

    def as_policy(self) -> Policy:
        switches = {"overlap": self.overlap, "trees": self.trees, "run_ahead": self.run_ahead}
        return Policy(
            self.policy, self.depth, slack=self.slack, floor=self.floor, copy_first=self.copy_first, **switches
        )

    def stored_calibration(self) -> Calibration | None:
        return Calibration.load(self.calibration) if self.calibration else None

    @contextmanager
    def tracing(self) -> Iterator[Trace | None]:
        if not self.trace:
            yield None
            return
        with closing(TraceFile(self.trace)) as file:
            yield file.write
