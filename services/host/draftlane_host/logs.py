"""A service's logs: one JSON object a line, or text on a terminal."""

import logging
import sys
import warnings
from typing import Any

import structlog


def configure_logs(role: str, level: str, **more: int) -> None:
    def with_role(logger: Any, method: str, event: Any) -> Any:
        return {"role": role, **more, **event}

    renderers: list[Any] = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    if sys.stderr.isatty():
        # A rich traceback would show local variables, and so prompts.
        renderers = [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
    structlog.configure(
        processors=[
            with_role,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    # The libraries' advice would break the one-object-a-line format, and none of it concerns an operator.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
