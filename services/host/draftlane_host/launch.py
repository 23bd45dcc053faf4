"""What a service process is started with."""

from dataclasses import dataclass
from typing import Any

from draftlane_proto.tls import Tls


@dataclass(frozen=True, kw_only=True)
class Launch:
    role: str
    loader: str  # "module:name" of a Loader
    model: str
    model_options: dict[str, Any]  # the fields of ModelOptions
    listen: str
    health_listen: str | None
    metrics_listen: str | None
    tls: Tls | None
    drain_seconds: float
    lane_idle_seconds: float
    stall_seconds: float
    log_level: str
    served_model_name: str = ""
    version: str
    num_ranks: int = 1
    rank_seconds: float = 10.0
    exit_with_stdin: bool  # exit when stdin closes, so that a child never outlives its parent
