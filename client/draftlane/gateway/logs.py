"""The gateway's log, in the form of the services'."""

import logging
import sys
from typing import Any

import structlog


def configure_logs(level: str) -> None:
    renderers: list[Any] = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    if sys.stderr.isatty():
        # A rich traceback would show local variables, and so prompts and keys.
        renderers = [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[_with_fields, structlog.stdlib.add_log_level, structlog.processors.TimeStamper("iso")],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *renderers],
        )
    )
    logging.getLogger().addHandler(handler)
    logging.getLogger("uvicorn").setLevel(logging.ERROR)  # it would warn of each malformed request
    logging.getLogger("draftlane").setLevel(level.upper())


def _with_fields(logger: Any, level: str, event: Any) -> Any:
    return {"role": "gateway", **event, **getattr(event["_record"], "fields", {})}
