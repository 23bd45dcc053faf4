"""`draftlane probe` and `draftlane check-model`. The probes' own code is imported only when one runs."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from draftlane.chat.options import PLAIN_CHAT
from draftlane.cli.inputs.text import reading
from draftlane.cli.options import import_service_code, parse_device, parse_fraction, parse_size
from draftlane.cli.progress import counted_progress
from draftlane.cli.services import DEFAULT_TARGET, MOST_ROWS, CacheDtype, CpuArithmetic, Quantization
from draftlane.cli.tables import print_table
from draftlane.errors import DraftlaneError
from draftlane.text.chat_template import ChatTemplate
from draftlane.text.reasoning import name_reasoning_format

_MOST_TEXT_MIB = 256
_RUNNER = "draftlane_target.probes.runner"

_Revision = Annotated[str | None, Option(help="A hub branch, tag or commit.")]
_Device = Annotated[str, Option(parser=parse_device, metavar="DEVICE", help="auto, cpu, cuda or cuda:N.")]
_AsJson = Annotated[bool, Option("--json", help="Print one JSON object in place of the table.")]


def probe(
    name: Annotated[
        Literal["margin", "sampler", "prefix", "tree", "quality"],
        Argument(help="margin, sampler, prefix, tree or quality."),
    ],
    model: Annotated[str, Option("--model", "--target-model", help="A hub name or a folder.")] = DEFAULT_TARGET,
    revision: _Revision = None,
    device: _Device = "auto",
    kv_cache_dtype: CacheDtype = "fp16",
    cpu_arithmetic: CpuArithmetic = "auto",
    quantize: Quantization = "none",
    text: Annotated[Path | None, Option(metavar="FILE", help="For quality: what both models read.")] = None,
    tokens: Annotated[int, Option(min=2, help="For quality: the most of the text to read.")] = 4096,
    reference: Annotated[
        str | None, Option(help="For quality: the model that --model was quantized from. [default: --model]")
    ] = None,
    repeats: Annotated[int | None, Option(min=1, help="The number of timed runs. [default: prefix 5, tree 15]")] = None,
    as_json: _AsJson = False,
) -> None:
    """Check row invariance, or what quantization costs, in this process, on your model and hardware."""
    own: dict[str, object] = {"repeats": repeats}
    if name == "quality":
        if not text:
            raise BadParameter("probe quality needs --text")
        with reading(text, _MOST_TEXT_MIB) as content:
            own = {"text": content, "most_tokens": tokens, "reference": reference}
    elif text or reference:
        raise BadParameter("--text and --reference are for probe quality")
    options = {"revision": revision, "device": device, "cache_dtype": kv_cache_dtype, "cpu_arithmetic": cpu_arithmetic}
    with counted_progress(f"probe {name}", None):
        found = import_service_code(_RUNNER).run_probe(
            name, model, options | {"quantize": None if quantize == "none" else quantize}, **own
        )
    _show(found, as_json)


def check_model(
    model: Annotated[str, Argument(help="A hub name or a folder.")],
    weights: Annotated[
        bool, Option("--weights", help="Load it too: run the start-up check, and compare logits with transformers.")
    ] = False,
    revision: _Revision = None,
    device: _Device = "auto",
    max_context: Annotated[
        int | None, Option(min=2, help="The most tokens in a prompt and its reply. [default: the model's]")
    ] = None,
    kv_cache_dtype: CacheDtype = "fp16",
    quantize: Quantization = "none",
    device_memory: Annotated[
        int, Option(parser=parse_size, metavar="SIZE", help="One GPU's memory, for which to size a target.")
    ] = "80GiB",  # type: ignore[assignment]
    kv_cache_fraction: Annotated[
        float | None, Option(parser=parse_fraction, metavar="FRACTION", help="As the target would be given it.")
    ] = None,
    max_rows: Annotated[int | None, Option(min=1, max=MOST_ROWS, help="As the target would be given it.")] = None,
    tensor_parallel_size: Annotated[int, Option(min=1, max=256, help="As the target would be given it.")] = 1,
    as_json: _AsJson = False,
) -> None:
    """Say, without its weights, whether a model is served, and how much memory it needs."""
    options: dict[str, object] = {
        "revision": revision,
        "device": device,
        "max_context": max_context,
        "cache_dtype": kv_cache_dtype,
    }
    options |= {"quantize": None if quantize == "none" else quantize}
    options |= {"cache_fraction": kv_cache_fraction, "max_rows": max_rows}
    with counted_progress("checking", None):
        found = import_service_code(_RUNNER).run_check(
            model, options, with_weights=weights, device_bytes=device_memory, ranks=tensor_parallel_size
        )
    if found.chat_template:
        _add_formats(found)
    _show(found, as_json)


def _add_formats(found: Any) -> None:
    template = ChatTemplate(found.chat_template, {"bos_token": "", "eos_token": ""})
    calls = template.call_format(PLAIN_CHAT).name
    reasoning = name_reasoning_format(template.literal_text)
    found.facts |= {"tool_call_parser": calls, "reasoning_parser": reasoning}
    found.summary = [
        *found.summary,
        f"Its template gets the tool call parser {calls}, and the reasoning parser {reasoning}.",
    ]


def _show(found: Any, as_json: bool) -> None:
    if as_json:
        print(json.dumps(found.as_json()))
    else:
        print_table(found.headings, found.rows)
        print(*found.summary, sep="\n")
    if found.failure:
        raise DraftlaneError(found.failure)
