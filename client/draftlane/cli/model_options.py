"""The options that say what requests call the model, and how their replies are read."""

from dataclasses import dataclass
from typing import Annotated, Literal

from typer import Option

from draftlane.cli.policy_options import DraftingOptions
from draftlane.engine.router import EngineOptions
from draftlane.engine.trace import Trace
from draftlane.gateway.options import ApiOptions
from draftlane_proto.sampling import check_range


@dataclass(frozen=True)
class ServedModelOptions:
    served_model_name: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="All targets count as this one model. Repeat it for other names. [default: each target's own]",
        ),
    ] = None
    tool_call_parser: Annotated[
        str,
        Option(
            help="The format of tool calls: deepseek_v3, deepseek_v31, gemma4, glm45, granite, hermes, kimi_k2, lfm2, "
            "llama3_json, minimax_m2, mistral, openai, phi4_mini_json or qwen3_coder. auto goes by the chat template."
        ),
    ] = "auto"
    reasoning_parser: Annotated[
        str,
        Option(
            help="The format of thinking: qwen3, deepseek_r1, mistral, gemma4, openai_gptoss or none. "
            "auto goes by the template."
        ),
    ] = "auto"
    generation_config: Annotated[
        Literal["auto", "none"], Option(help="Whether the model's generation_config.json gives sampling defaults.")
    ] = "auto"
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"],
        Option(help="Whether a reply's log-probabilities are the model's own, or from after the sampling settings."),
    ] = "raw_logprobs"
    patience: Annotated[float, Option(help="Seconds that a request waits for a target.")] = 30

    def __post_init__(self) -> None:
        """Refuses bad values now, not after the models have loaded."""
        check_range("--patience", self.patience, 0)
        self.for_api()

    def for_api(self) -> ApiOptions:
        return ApiOptions(
            tool_call_parser=self.tool_call_parser,
            reasoning_parser=self.reasoning_parser,
            uses_generation_config=self.generation_config == "auto",
            processed_logprobs=self.logprobs_mode == "processed_logprobs",
        )

    def for_engine(self, drafting: DraftingOptions, trace: Trace | None) -> EngineOptions:
        return EngineOptions(
            policy=drafting.as_policy(),
            calibration=drafting.stored_calibration(),
            trace=trace,
            patience=self.patience,
            served_names=list(filter(None, self.served_model_name or ())),
        )
