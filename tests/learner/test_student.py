"""The head that is trained is the head that is served."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from draftlane_learner.offline.export import write_student
from draftlane_learner.training.lessons import Excerpt, Lesson
from draftlane_learner.training.replay import Replayed, Replayer
from draftlane_learner.training.student import Student
from draftlane_learner.training.trainer import Trainer, count_tokens
from tests.support.heads import ARCHITECTURES, KEPT, Pair, save_head
from tests.support.learning import sample_of
from tests.support.models import VOCABULARY, load_head, some_tokens, uniform
from tests.support.mtp import MTP_LAYOUTS, save_with_mtp
from tests.support.quantized import FORMATS, quantize_checkpoint

CPU = torch.device("cpu")
TOKENS = some_tokens(37)
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 9}
HEADS = {
    "dflash": ("dflash", {}),
    "dflash, causal in a window": ("dflash", {"layer": SLIDING}),
    "dflash, a window": ("dflash", {"layer": SLIDING, "sliding_window_non_causal": True}),
    "dflash, scaled and capped": ("dflash", {"input_embedding_scale": 3.0, "final_logit_softcapping": 2.0}),
    "dflash2": ("dflash2", {"selector_top_k": VOCABULARY}),
    "dspark": ("dspark", {"reduced": True}),
    "dspark, neighbours rotated": ("dspark", {"rope_is_neox_style": False}),
    "eagle3": ("eagle3", {"qk_norm": False, "reduced": True, "norm_before_residual": True}),
    "eagle3.1": ("eagle3", {"fc_norm": True, "norm_output": True}),
}


def sample_from(pair, tokens, prompt_length=5):
    (features,) = pair.features(tokens)
    return sample_of(tokens, features.vectors, prompt_length)


def check_against_the_runner(pair):
    student = Student(pair.head.model.stored, CPU)
    chain, served = pair.chain_with_logits(TOKENS, student.depth)
    other = Excerpt(sample_from(pair, some_tokens(20, seed=3)), np.array([7, 18]))
    own = Excerpt(sample_from(pair, [*TOKENS, *chain.tokens]), np.array([20, len(TOKENS) - 1, len(TOKENS)]))
    scores = student.scores(Lesson.of([other, own], student.depth, CPU))
    ids = student.token_ids
    torch.testing.assert_close(scores[3, :, : len(ids)].detach(), served[:, ids], atol=1e-3, rtol=0)
    scores.square().sum().backward()
    assert [name for name, each in student.parameters.items() if each.grad is None or not each.grad.any()] == []
    return student


@pytest.mark.parametrize("name", HEADS)
def test_its_logits_are_the_drafters_and_every_weight_has_a_gradient(name, tiny, tmp_path):
    architecture, options = HEADS[name]
    student = check_against_the_runner(Pair(tiny, save_head(tmp_path, architecture, **options)))
    assert not {"fc.weight", "embed_tokens.weight", "lm_head.weight"} & student.parameters.keys()


@pytest.mark.parametrize("family", MTP_LAYOUTS)
def test_so_are_an_mtp_layers(family, tmp_path):
    check_against_the_runner(Pair(save_with_mtp(tmp_path, family), tmp_path))


def test_a_quantized_mtp_layer_is_trained_and_written_in_floats(tmp_path):
    model = save_with_mtp(tmp_path / "model", "qwen3_next")
    meant = quantize_checkpoint(model, *FORMATS["fp8 block"][:2])
    pair = Pair(model, model)
    student = Student(pair.head.model.stored, CPU)
    write_student(out := tmp_path / "out", student)
    written = load_file(out / "model.safetensors")
    own = {layer: weight for layer, weight in meant.items() if layer.startswith("mtp.")}
    assert len(own) > 9
    assert all(torch.equal(written[f"{layer}.weight"], weight.bfloat16()) for layer, weight in own.items())
    assert not load_head(out, out).quantization
    sample = sample_from(pair, TOKENS)
    assert Replayer(pair.head.model).replay([sample], student.version())[0].tokens == len(sample.anchors)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_training_teaches_it_a_reply_and_the_written_head_drafts_as_the_version_does(
    architecture, tiny, heads, tmp_path
):
    pair = Pair(tiny, heads[architecture])
    samples = [sample_from(pair, [*some_tokens(5, seed=seed), *b"a secret, a secret, a secret"]) for seed in range(3)]
    student = Student(pair.head.model.stored, CPU)
    student.adapt_vocabulary(count_tokens(samples, VOCABULARY), uniform(1, (VOCABULARY, 72)) / 4)
    trainer = Trainer(student, is_from_nothing=False)
    for step in range(40):
        trainer.step(samples, np.random.default_rng(step), rate=1, focus=0.3)
    replayer = Replayer(pair.head.model)
    before, after = (Replayed.total(replayer.replay(samples, each)) for each in (None, student.version()))
    assert before.tokens_a_round < 1.2 < 2 < after.tokens_a_round
    write_student(tmp_path, student)
    assert Replayed.total(Replayer(Pair(tiny, tmp_path).head.model).replay(samples)) == after


@pytest.mark.parametrize("name", ["dspark", "deepseek_v3"])
def test_it_trains_in_bf16_where_the_device_can(name, tiny, heads, tmp_path, monkeypatch):
    monkeypatch.setattr("draftlane_learner.training.trainer._multiplies_bf16", lambda device: True)
    pair = Pair(tiny, heads[name]) if name in heads else Pair(save_with_mtp(tmp_path, name), tmp_path)
    samples = [sample_from(pair, [*TOKENS[:5], *b"ceceecceec"])]
    trainer = Trainer(Student(pair.head.model.stored, CPU), is_from_nothing=False)
    first, *_, last = [trainer.step(samples, np.random.default_rng(step), rate=1, focus=0) for step in range(20)]
    assert last > first + 0.1


def test_common_tokens_take_the_places_of_the_highest_unused_ones(tiny, heads):
    student = Student(load_head(heads["dspark"], tiny).stored, CPU)
    counts = torch.zeros(VOCABULARY, dtype=torch.long).index_put(
        (torch.tensor([1, 4, 7, 258]),), torch.tensor([9, 2, 1, 1])
    )
    output = uniform(1, (VOCABULARY, 72))
    student.adapt_vocabulary(counts, output)
    assert set(student.token_ids.tolist()) == set(KEPT.tolist()) - {255, 257} | {1, 4}
    whole = student.whole()
    assert torch.equal(whole["lm_head.weight"][1], output[1])
    assert torch.equal(whole["t2d"].nonzero()[:, 0], whole["d2t"] + torch.arange(len(KEPT)))


def test_a_token_that_a_grammar_or_a_bias_chose_is_taught_in_place_of_the_likeliest():
    sample = sample_of([9, 9, 10, 11, 12], bytes(4 * 2), 2)
    sample.tokens[3] = 13  # which is the third choice there
    lesson = Lesson.of([Excerpt(sample, np.array([2]))], 3, CPU)
    assert lesson.wanted_tokens[0, :2, 0].tolist() == [13, 12]
    assert lesson.wanted_chances[0, :2, 0].tolist() == [1, 1]
    assert lesson.is_in_reply.tolist() == [[True, True, False]]
