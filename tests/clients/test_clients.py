"""Other people's clients, unmodified, against the default pair."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

pytestmark = [pytest.mark.clients, pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTION = [{"role": "user", "content": "What is the temperature in Oslo right now?"}]
ORDER = "Give this order as JSON: we need 3 lamps, by air."
RESULT = "It is 17 degrees in Oslo."
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class GetTemperature(BaseModel):
    """Get the current temperature in a city."""

    city: str


class Order(BaseModel):
    product: str
    quantity: int
    shipping: Literal["air", "sea"]


TOOL = openai.pydantic_function_tool(GetTemperature)


def check_order(order):
    assert ("lamp" in order.product.lower(), order.quantity, order.shipping) == (True, 3, "air")


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as made:
        yield made


def chat(client, stream, **options):
    options |= {"model": MODEL, "temperature": 0, "max_tokens": 100}
    if not stream:
        return client.chat.completions.parse(**options).choices[0]
    with client.chat.completions.stream(**options) as events:
        return events.get_final_completion().choices[0]


def respond(client, stream, **options):
    options |= {"model": MODEL, "temperature": 0, "max_output_tokens": 100}
    if not stream:
        return client.responses.parse(**options)
    with client.responses.stream(**options) as events:
        return events.get_final_response()


@both_ways
def test_openai_runs_a_tool_loop(client, stream):
    first = chat(client, stream, messages=QUESTION, tools=[TOOL])
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.parsed_arguments) == ("tool_calls", GetTemperature(city="Oslo"))
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = chat(client, stream, messages=[*QUESTION, first.message, result], tools=[TOOL])
    assert ("17" in second.message.content, second.finish_reason) == (True, "stop")


@both_ways
def test_openai_parses_into_a_model(client, stream):
    check_order(
        chat(client, stream, messages=[{"role": "user", "content": ORDER}], response_format=Order).message.parsed
    )


@both_ways
def test_openai_responses_run_a_tool_loop_and_parse(client, stream):
    first = respond(client, stream, input=QUESTION, tools=[TOOL])
    (call,) = first.output
    assert call.parsed_arguments == GetTemperature(city="Oslo")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert "17" in respond(client, stream, input=[*QUESTION, call, result], tools=[TOOL]).output_text
    check_order(respond(client, stream, input=ORDER, text_format=Order).output_parsed)


def test_langchain_binds_tools_and_structures_output(url):
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=url, api_key="none", model=MODEL, temperature=0, max_tokens=100, max_retries=0)
    asked = (bound := model.bind_tools([GetTemperature])).invoke(QUESTION)
    (call,) = asked.tool_calls
    assert (call["name"], call["args"]) == ("GetTemperature", {"city": "Oslo"})
    first, *rest = bound.stream(QUESTION)
    assert sum(rest, first).tool_calls == [call]
    assert "17" in bound.invoke([*QUESTION, asked, ToolMessage(RESULT, tool_call_id=call["id"])]).content
    for method in ("json_schema", "function_calling"):
        check_order(model.with_structured_output(Order, method=method).invoke(ORDER))


def test_litellm_runs_a_tool_loop(url):
    import litellm

    options = {"model": f"hosted_vllm/{MODEL}", "api_base": url, "tools": [TOOL], "temperature": 0, "max_tokens": 100}
    asked = litellm.completion(messages=QUESTION, **options).choices[0].message
    (call,) = asked.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "name": call.function.name, "content": RESULT}
    assert (
        "17"
        in litellm.completion(messages=[*QUESTION, asked.model_dump(), result], **options).choices[0].message.content
    )


def test_litellm_falls_back_to_a_longer_context(url, short_url):
    import litellm

    places = {"short": ("HuggingFaceTB/SmolLM2-135M-Instruct", short_url), "long": (MODEL, url)}
    deployments = [
        {"model_name": name, "litellm_params": {"model": f"hosted_vllm/{model}", "api_base": base}}
        for name, (model, base) in places.items()
    ]
    router = litellm.Router(deployments, context_window_fallbacks=[{"short": ["long"]}], num_retries=0)
    for words, name in ((1, "short"), (80, "long")):
        reply = router.completion("short", [{"role": "user", "content": "word " * words}], max_tokens=2)
        assert reply.model.endswith(places[name][0])


FACTS = [
    ("The capital of France is", ["Paris", "Rome", "a large fish"]),
    ("Water freezes at zero degrees", ["Celsius", "Fahrenheit", "of separation"]),
    ("Two plus three equals", ["five", "six", "twenty-two"]),
    ("The planet closest to the Sun is", ["Mercury", "Venus", "Neptune"]),
    ("Bees make", ["honey", "steel girders", "milk"]),
    ("In Spanish, “thank you” is", ["“gracias”", "“merci”", "“danke schön”"]),
    ("The author of Hamlet was", ["William Shakespeare", "Jane Austen", "Homer"]),
    ("The 37th prime number is", ["157", "100", "163"]),
]


def test_lm_evaluation_harness_scores_as_its_transformers_back_end_does(url, tmp_path):
    import lm_eval

    (data := tmp_path / "facts.jsonl").write_text("\n".join(json.dumps({"text": t, "choices": c}) for t, c in FACTS))
    task = {"task": "facts", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)}}
    task |= {"doc_to_text": "{{text}}", "doc_to_choice": "{{choices}}", "doc_to_target": 0}
    task["metric_list"] = [{"metric": name} for name in ("acc", "acc_norm")]

    def evaluate(back_end, arguments):
        found = lm_eval.simple_evaluate(
            back_end, arguments, tasks=[dict(task)], batch_size=4, device="cpu", bootstrap_iters=0
        )
        scores, is_greedy = zip(
            *(each for sample in found["samples"]["facts"] for each in sample["filtered_resps"]), strict=True
        )
        return [found["results"]["facts"][f"{name},none"] for name in ("acc", "acc_norm")], scores, is_greedy

    ours = evaluate("local-completions", {"model": MODEL, "base_url": f"{url}/completions"})
    theirs = evaluate("hf", {"pretrained": MODEL, "dtype": "float32"})
    print("largest difference:", max(abs(a - b) for a, b in zip(ours[1], theirs[1], strict=True)), "scores:", ours[0])
    assert (ours[0], ours[2], len(ours[1])) == (theirs[0], theirs[2], 24)
    assert ours[1] == pytest.approx(theirs[1], abs=0.01)  # our cache is in fp16
