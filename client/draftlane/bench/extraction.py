"""The workloads that have schemas: records to be read out of short texts, as JSON or as tool calls."""

from typing import Any

from draftlane.bench.workloads import Workload, read_built_in
from draftlane.chat.messages import Message
from draftlane.chat.options import ChatOptions, Tool
from draftlane.chat.structured import StructuredOutput

_TEXT = {"type": "string"}
_COUNT = {"type": "integer"}
_NUMBER = {"type": "number"}
_FLAG = {"type": "boolean"}
_FIELDS: dict[str, dict[str, Any]] = {
    "order": {
        "order_id": _TEXT,
        "product_name": _TEXT,
        "quantity": _COUNT,
        "unit_price": _NUMBER,
        "currency": _TEXT,
        "destination_city": _TEXT,
        "destination_country": _TEXT,
        "shipping_method": {"enum": ["standard", "express", "freight"]},
        "is_gift": _FLAG,
    },
    "incident": {
        "incident_id": _TEXT,
        "affected_service": _TEXT,
        "region": _TEXT,
        "duration_minutes": _COUNT,
        "root_cause": _TEXT,
        "owning_team": _TEXT,
        "severity": {"enum": ["low", "medium", "high", "critical"]},
        "is_resolved": _FLAG,
    },
    "booking": {
        "booking_reference": _TEXT,
        "airline": _TEXT,
        "flight_number": _TEXT,
        "departure_city": _TEXT,
        "arrival_city": _TEXT,
        "departure_date": _TEXT,
        "passenger_count": _COUNT,
        "cabin_class": {"enum": ["economy", "premium", "business", "first"]},
        "is_refundable": _FLAG,
    },
}
_SCHEMAS = {kind: {"type": "object", "properties": own, "required": list(own)} for kind, own in _FIELDS.items()}


def json_workload() -> Workload:
    rows = read_built_in("json")
    asked = [f"{row['text']}\n\nGive this {row['kind']} as JSON: {', '.join(_FIELDS[row['kind']])}." for row in rows]
    terms = [{"structured_output": StructuredOutput(json=_SCHEMAS[row["kind"]])} for row in rows]
    return Workload("json", [[Message("user", text)] for text in asked], terms=terms)


def tools_workload() -> Workload:
    """A workload in which every reply must call a tool. Its prompts are cut to fit any context."""
    rows = read_built_in("json")
    tools = {kind: Tool(f"save_{kind}", parameters=schema) for kind, schema in _SCHEMAS.items()}
    chats = [ChatOptions(tools=[tools[row["kind"]], Tool("skip")], tool_choice="required") for row in rows]
    terms = [{"chat": chat, "truncate_prompt_tokens": -1} for chat in chats]
    return Workload("tools", [[Message("user", f"Save this. {row['text']}")] for row in rows], terms=terms)
