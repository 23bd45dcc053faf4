"""Against the `speculators` package's own models, on transformers' hidden states.

A feature crosses the network as bf16, and a last bit that rounds the other way moves a logit by more than the bound. So
our features are first checked against the reference's, to that rounding, and then stand in for them.
"""

from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from draftlane_learner.offline.export import write_checkpoint, write_student
from draftlane_learner.offline.new_head import HeadShape, new_head
from draftlane_learner.training.student import Student
from draftlane_runtime.loading.target_tables import TargetTables
from tests.support.heads import (
    BLOCK,
    DFLASH2,
    KEPT,
    LAYER,
    MASK,
    RANK,
    WIDTH,
    Pair,
    as_floats,
    head_tensors,
    speculators_config,
    write_head,
)
from tests.support.models import VOCABULARY, edit_config, load_head, save_model, some_tokens, uniform

pytestmark = pytest.mark.references

LAYERS = 7
TAPS = (5, 1, 3)
TOKENS = some_tokens(41)
OUTPUTS = [tap - 1 for tap in TAPS]
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
DSPARK = {"markov_rank": RANK, "markov_head_type": "vanilla", "enable_confidence_head": True}
Z_LAB = {"block_size": BLOCK, "num_target_layers": LAYERS, "auto_map": {"AutoModel": "dflash.DFlashDraftModel"}}
NESTED = {"target_layer_ids": OUTPUTS, "mask_token_id": MASK}
IMAGE_ROPE = LAYER["rope_parameters"] | {"mrope_section": [4, 3, 3]}
CLASSES = {"dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark", "eagle3": "Eagle3"}
BORROWED = "embed_tokens.weight", "lm_head.weight"

# The reference's architecture and settings. Then, for another maker: its name, its config, and the tensors it omits.
CASES = {
    "speculators dflash": ("dflash", {}),
    "speculators dflash, reduced, from the anchor": ("dflash", {"reduced": True, "sample_from_anchor": True}),
    "speculators dflash, causal": ("dflash", {"layer": SLIDING | {"sliding_window": 64}}),
    "speculators dflash, a window": (
        "dflash",
        {"layer": SLIDING | {"sliding_window": 9}, "sliding_window_non_causal": True},
    ),
    "speculators dspark": ("dspark", {}),
    "speculators dspark, reduced": ("dspark", {"reduced": True, "confidence_head_with_markov": False}),
    "speculators dspark, after the anchor": ("dspark", {"sample_from_anchor": False}),
    "speculators eagle3": ("eagle3", {"qk_norm": False, "reduced": True, "norm_before_residual": True}),
    "speculators eagle3, one norm": ("eagle3", {"norm_before_fc": True}),
    "speculators eagle3.1": ("eagle3", {"fc_norm": True, "norm_output": True}),
    "speculators eagle3, a rope for images": ("eagle3", {"layer": {"rope_parameters": IMAGE_ROPE}}),
    "speculators dflash2": ("dflash2", {}),
    "speculators dflash2, a window": (
        "dflash2",
        {"layer": SLIDING | {"sliding_window": 64}, "sample_from_anchor": True},
    ),
    "speculators dflash, the final state": ("dflash", {"taps": (1, LAYERS)}),
    "z-lab dflash2": ("dflash2", {}, "DFlash2DraftModel", Z_LAB | {"dflash_config": NESTED | DFLASH2}, BORROWED),
    "AngelSlim": (
        "eagle3",
        {"qk_norm": False, "reduced": True, "taps": (2, 3, 4)},
        "Eagle3LlamaForCausalLM",
        {"draft_vocab_size": len(KEPT)},
        BORROWED[:1],
    ),
    "z-lab": ("dflash", {}, "DFlashDraftModel", Z_LAB | {"dflash_config": NESTED}, BORROWED),
    "SpecForge dspark": ("dspark", {}, "DSparkDraftModel", Z_LAB | {"dflash_config": NESTED | DSPARK}, BORROWED),
    "DeepSpec dspark": ("dspark", {}, "Qwen3DSparkModel", {"block_size": BLOCK, **NESTED, **DSPARK}, ()),
    "DeepSpec dflash": (
        "dflash",
        {"sample_from_anchor": True},
        "Qwen3DSparkModel",
        {"block_size": BLOCK, "markov_rank": 0, **NESTED},
        (),
    ),
    "DeepSpec eagle3": ("eagle3", {}, "Qwen3Eagle3Model", {"target_layer_ids": OUTPUTS}, ()),
    "SpecForge eagle3": (
        "eagle3",
        {"qk_norm": False, "reduced": True},
        "LlamaForCausalLMEagle3",
        {"draft_vocab_size": len(KEPT), "eagle_config": {"eagle_aux_hidden_state_layer_ids": OUTPUTS}},
        (),
    ),
    "SafeAILab": (
        "eagle3",
        {"qk_norm": False, "reduced": True, "taps": (2, 3, 4)},
        "LlamaForCausalLM",
        {"draft_vocab_size": len(KEPT)},
        BORROWED[:1],
    ),
}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS, tie_word_embeddings=False)


def build(folder, target, architecture, options, name=None, config=None, omitted=()):
    """Returns the reference, and writes the same head to the folder."""
    import speculators

    options = dict(options)
    taps = options.pop("taps", TAPS)
    theirs = load_file(target / "model.safetensors")
    tensors = head_tensors(architecture, len(taps), **options)
    settings = speculators_config(architecture, taps, **options)
    tensors["embed_tokens.weight"] = theirs["model.embed_tokens.weight"].float()
    if not options.get("reduced"):
        tensors["lm_head.weight"] = theirs["lm_head.weight"].float()
    kind = getattr(speculators.models, f"{CLASSES[architecture]}DraftModel")
    own = kind.config_class(**settings)
    own.transformer_layer_config._attn_implementation = "eager"
    reference = kind(own).requires_grad_(False).eval()
    missing, unexpected = reference.load_state_dict(tensors, strict=False)
    assert (unexpected, [name for name in missing if not name.startswith("verifier_")]) == ([], [])
    if not name:
        reference.save_pretrained(folder)
        return reference
    layer = LAYER | {key: settings["transformer_layer_config"][key] for key in ("model_type", "num_hidden_layers")}
    first = "midlayer." if name.startswith("Llama") else "layers.0."
    tensors = {key.replace("layers.0.", first): each for key, each in tensors.items() if key not in omitted}
    write_head(folder, layer | {"architectures": [name]} | config, tensors)
    if name == "LlamaForCausalLM":
        (folder / "model.safetensors").unlink()
        torch.save(tensors, folder / "pytorch_model.bin")
    return reference


def errors(reference, target, folder):
    """Of the features, in units of their row's last bf16 bit; of the logits; and of the chances."""
    pair = Pair(target, folder)
    depth = BLOCK - 1
    (chain, logits) = pair.chain_with_logits(TOKENS, depth)
    features = as_floats(pair.features(TOKENS)).view(-1, WIDTH)
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32).requires_grad_(False)
    tokens = torch.tensor([TOKENS + chain.tokens + [0] * BLOCK])
    last = len(TOKENS) - 1
    found = {"logits": []}
    states = model(tokens, output_hidden_states=True).hidden_states
    taps = torch.cat([states[tap] for tap in reference.target_layer_ids], 2)
    documents = torch.zeros_like(tokens)

    def stand_in(module, inputs, theirs):
        bit = theirs[0, :last].abs().amax(1, keepdim=True) * 2**-7
        found["features"] = ((features - theirs[0, :last]).abs() / bit).max().item()
        theirs[0, :last] = features

    reference.fc.register_forward_hook(stand_in)
    reference.norm.register_forward_hook(lambda _, inputs, out: found.update(hidden=out))
    if (architecture := reference.config.speculators_model_type) == "eagle3":
        reference.lm_head.register_forward_hook(lambda _, inputs, out: found["logits"].append(out[0, last - 1]))
        reference(taps[:, :-1], tokens[:, 1:], documents[:, 1:], ttt_steps=depth)
        expected = torch.stack(found["logits"])
        chances = chain.chances
    else:
        anchor = torch.arange(tokens.shape[1])[None] == last
        slots = slice(not reference.config.sample_from_anchor, None)
        with patch(f"speculators.models.{architecture}.core.compute_metrics", return_value=(0, {})) as scored:
            reference(taps, tokens, anchor, states[-1], documents, max_anchors=1)
        if architecture == "dflash2":
            unary = scored.call_args.kwargs["unary_logits"][0, slots][:depth]
            before = tokens[0, last : last + depth]
            candidates, scores = reference.candidate_selector.select(unary, found["hidden"][0, slots][:depth], before)
            expected = torch.full_like(unary, -torch.inf).scatter(1, candidates, scores)
        else:
            expected = scored.call_args.args[0][0, slots][:depth]
        chances = chain.chances
        if architecture == "dspark":
            chances = scored.call_args.args[2][0, slots][:depth].sigmoid().cumprod(0).tolist()
    ids = KEPT if reference.use_draft_vocab else torch.arange(logits.shape[1])
    assert logits.isfinite().sum() == expected.isfinite().sum()
    assert not torch.cat([logits, expected], 1).isnan().any()
    assert chain.tokens == logits.argmax(1).tolist()
    chance_error = max(abs(ours - theirs) for ours, theirs in zip(chain.chances, chances, strict=True))
    return found["features"], (logits[:, ids] - expected).nan_to_num(0).abs().max().item(), chance_error


@pytest.mark.parametrize("case", CASES)
def test_draft_logits_match_the_reference(case, deep, tmp_path):
    features, logits, chances = errors(build(tmp_path, deep, *CASES[case]), deep, tmp_path)
    print(f"{features:.2f} {logits:.1e} {chances:.1e}")
    assert (features < 1, logits < 1e-3, chances < 1e-4) == (True, True, True)


@pytest.mark.parametrize("architecture", CLASSES)
def test_a_shifted_tap_fails(architecture, deep, tmp_path):
    reference = build(tmp_path, deep, architecture, {})
    edit_config(tmp_path, **{"eagle_" * (architecture == "eagle3") + "aux_hidden_state_layer_ids": [5, 1, 4]})
    assert errors(reference, deep, tmp_path)[0] > 10


@pytest.mark.parametrize("architecture", ["dflash", "dflash2", "dspark"])
def test_a_shifted_slot_fails(architecture, deep, tmp_path):
    reference = build(tmp_path, deep, architecture, {})
    edit_config(tmp_path, sample_from_anchor=not reference.config.sample_from_anchor)
    assert errors(reference, deep, tmp_path)[1] > 0.1


def test_features_a_position_late_fail_for_eagle(deep, tmp_path, monkeypatch):
    from draftlane_drafter import head_service

    tokens_at = head_service._tokens_at
    monkeypatch.setattr(head_service, "_tokens_at", lambda lane, new, start, n: tokens_at(lane, new, start - 1, n))
    assert errors(build(tmp_path, deep, "eagle3", {}), deep, tmp_path)[1] > 0.01


def test_liquids_dspark_rotates_neighbours_and_reads_a_hybrid_target(tmp_path, monkeypatch):
    """SGLang runs it as DSpark with GPT-J's rope, so the reference gets transformers' code for that rope."""
    from speculators.models.dflash import model_definitions
    from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb

    def rotate(queries, keys, cosines, sines, *_):
        half = queries.shape[-1] // 2
        angles = [(sines[:, -x.shape[2] :, :half], cosines[:, -x.shape[2] :, :half]) for x in (queries, keys)]
        pairs = zip((queries, keys), angles, strict=True)
        return [apply_rotary_pos_emb(x.transpose(1, 2), *each).transpose(1, 2) for x, each in pairs]

    monkeypatch.setattr(model_definitions, "apply_rotary_pos_emb", rotate)
    kinds = ["conv", "full_attention"] * 3 + ["conv"]
    shape = {"num_hidden_layers": LAYERS, "layer_types": kinds, "num_attention_heads": 6, "head_dim": 12}
    target = save_model(tmp_path / "target", "lfm2", tie_word_embeddings=False, **shape)
    config = {"block_size": BLOCK, "dflash_config": NESTED | {"num_target_layers": LAYERS}, **DSPARK}
    head = tmp_path / "head"
    reference = build(head, target, "dspark", {}, "Lfm2DSparkDraftModel", config, BORROWED)
    assert errors(reference, target, head)[1] > 0.01
    edit_config(head, rope_is_neox_style=False)
    features, logits, chances = errors(reference, target, head)
    assert (features < 1, logits < 1e-3, chances < 1e-4) == (True, True, True)


def test_z_labs_head_for_gemma_scales_its_embedding_and_caps_its_logits(tmp_path):
    """The reference gets both steps as vLLM's `qwen3_dflash.py` has them."""
    shape = {"num_hidden_layers": LAYERS, "pad_token_id": None, "tie_word_embeddings": False}
    target = save_model(tmp_path / "target", "gemma3_text", **shape)
    config = Z_LAB | {"dflash_config": NESTED, "final_logit_softcapping": 2.0}
    reference = build(head := tmp_path / "head", target, "dflash", {}, "DFlashDraftModel", config, BORROWED)
    for module, change in (
        (reference.lm_head, lambda out: 2 * (out / 2).tanh()),
        (reference.embed_tokens, lambda out: out * WIDTH**0.5),
    ):
        assert errors(reference, target, head)[1] > 0.1
        module.register_forward_hook(lambda _, inputs, out, change=change: change(out))
    assert errors(reference, target, head)[1] < 1e-3


def test_speculators_loads_a_head_of_train_heads_and_gives_its_logits(deep, tmp_path):
    import speculators

    mass = torch.zeros(VOCABULARY).index_fill(0, KEPT, 1)
    shape = HeadShape(block_size=BLOCK, draft_vocabulary=len(KEPT))
    made = new_head(TargetTables(str(deep), None), shape, token_mass=mass, tap_scales=torch.ones(3 * WIDTH))
    write_checkpoint(tmp_path / "untrained", *made)
    student = Student(load_head(tmp_path / "untrained", deep).stored, torch.device("cpu"))
    for index, parameter in enumerate(student.parameters.values()):
        parameter.data += uniform(index, parameter.shape) / 20
    write_student(folder := tmp_path / "head", student)
    config = speculators.SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    reference = speculators.SpeculatorModel.from_pretrained(folder, config=config).float().requires_grad_(False).eval()
    features, logits, chances = errors(reference, deep, folder)
    assert (features < 1, logits < 1e-3, chances < 1e-4) == (True, True, True)
