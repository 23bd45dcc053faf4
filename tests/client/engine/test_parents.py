"""Which served model an adapter is taken to be for."""

from types import SimpleNamespace

import pytest

from draftlane import InvalidRequestError
from draftlane.engine.adapters import Base, choose_parent

BASES = {
    "chat": Base(["RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8-dynamic", "chat"], is_from_hub=True),
    "Qwen/Qwen3-8B": Base(["Qwen/Qwen3-8B"], is_from_hub=True),
}
FOLDER = {"own": Base(["/weights", "own"], is_from_hub=False)}


def parent(made_for, bases):
    return choose_parent(SimpleNamespace(name="a", base=made_for), bases)


@pytest.mark.parametrize(
    ("made_for", "bases", "expected"),
    [
        ("meta-llama/Llama-3.1-8B-Instruct", BASES, "chat"),
        ("unsloth/Qwen3-8B-unsloth-bnb-4bit", BASES, "Qwen/Qwen3-8B"),
        ("/data/models/Qwen3-8B/", BASES | FOLDER, "Qwen/Qwen3-8B"),
        ("team/anything", FOLDER, "own"),
        ("/runs/7/merged", {"chat": BASES["chat"]}, "chat"),
    ],
)
def test_a_copy_or_a_quantized_form_is_the_same_base(made_for, bases, expected):
    assert parent(made_for, bases) == expected


@pytest.mark.parametrize("made_for", ["meta-llama/Llama-3.1-8B", "Qwen/Qwen3-8B-Base", "/runs/7/merged"])
def test_an_adapter_for_another_base_or_an_unknown_one_of_several_is_refused(made_for):
    with pytest.raises(InvalidRequestError, match=f"made for {made_for}, and this gateway serves chat, Qwen"):
        parent(made_for, BASES)
