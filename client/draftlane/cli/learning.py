"""`draftlane learner`, and the gateway's options for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from draftlane.cli.options import parse_address, parse_size
from draftlane.cli.services import ServiceOptions, serve
from draftlane.replicas.learner import DEFAULT_SHARE, LearnerOptions
from draftlane_proto.sampling import check_range
from draftlane_proto.scopes import check_scope

_PORT = 50053
_REPLAY_CACHE_SHARE = 0.1


def _parse_learner(text: str) -> str:
    return parse_address(text if ":" in text.rpartition("]")[2] else f"{text}:{_PORT}")


@dataclass(frozen=True)
class LearningOptions:
    learner: Annotated[
        str | None,
        Option(parser=_parse_learner, metavar="HOST[:PORT]", help="A running learner, for the requests that opt in."),
    ] = None
    learning_scope: Annotated[
        str | None,
        Option(metavar="NAME", help="On a gateway with no API key: learn from every request, as this scope."),
    ] = None
    learning_share: Annotated[float, Option(help="The most of a target's time that collecting samples may take.")] = (
        DEFAULT_SHARE
    )
    scope_metrics: Annotated[
        bool, Option("--scope-metrics", help="Name each scope in /metrics, which needs no key.")
    ] = False

    def __post_init__(self) -> None:
        check_range("--learning-share", self.learning_share, 0, 1, above=True)
        if self.learning_scope is not None:
            check_scope(self.learning_scope)
        if (self.learning_scope or self.scope_metrics) and not self.learner:
            raise BadParameter("--learning-scope and --scope-metrics need --learner")

    def for_engine(self) -> LearnerOptions | None:
        return LearnerOptions(self.learner, self.learning_share) if self.learner else None

    def check_keys(self, *, has_api_keys: bool) -> None:
        if self.learning_scope and has_api_keys:
            raise BadParameter(
                "--learning-scope is for a gateway with no API key: set learning_scope in a key's policy"
            )


def learner(
    options: ServiceOptions,
    model: Annotated[str, Option(help="The head that the drafters serve, or the model whose MTP layer they serve.")],
    store: Annotated[
        Path, Option(metavar="DIR", help="Where versions are kept. They can reveal what they were taught.")
    ],
    target_model: Annotated[str | None, Option(help="If --model is a head: the model that it was made for.")] = None,
    target_revision: Annotated[str | None, Option(help="The hub revision of --target-model.")] = None,
    listen: Annotated[
        str, Option(parser=parse_address, metavar="HOST:PORT", help="Where to serve gRPC. Port 0 takes any free port.")
    ] = f"127.0.0.1:{_PORT}",
    quantize: Annotated[
        Literal["auto", "none", "int8"], Option(help="As the drafters have it, for replaying. auto is int8 on a CPU.")
    ] = "auto",
    sample_memory: Annotated[
        int, Option(parser=parse_size, metavar="SIZE", help="The memory for the samples of all scopes.")
    ] = "2GiB",  # type: ignore[assignment]
    session_tokens: Annotated[
        int, Option(min=1, help="The new tokens that a scope needs before it is trained again.")
    ] = 4096,
    kept_versions: Annotated[int, Option(min=1, max=64, help="How many promoted versions each scope keeps.")] = 4,
) -> None:
    """Serve a learner, which trains a head for each scope on its traffic, and promotes what proves better."""
    check_range("--sample-memory", sample_memory, 2**20)
    own: dict[str, Any] = {
        "cache_fraction": options.kv_cache_fraction or _REPLAY_CACHE_SHARE,
        "prefix_cache": False,
        "quantize": None if quantize == "none" else quantize,
        "cpu_arithmetic": "fastest",
        "target_model": target_model,
        "target_revision": target_revision,
        "learning": {
            "store": str(store),
            "sample_bytes": sample_memory,
            "session_tokens": session_tokens,
            "kept_versions": kept_versions,
        },
    }
    serve("learner", "draftlane_learner.online.service:LearnerService.load", model, listen, options, 0, "", **own)
