"""MTP layers against transformers' `MtpModel`, which reads the checkpoint by itself, on transformers' hidden states.

It cannot read Nemotron's. That reference is transformers' blocks, put together as in vLLM's `nemotron_h_mtp.py`.
Our features are checked to their rounding, and then stand in for the reference's: see test_reference.py.
"""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm
from transformers.modeling_layers import MtpModel

from draftlane_drafter import head_service
from draftlane_proto.messages import Window
from draftlane_runtime.errors import ModelError
from draftlane_target.probes.reference import load_reference
from tests.support.families import family_settings
from tests.support.heads import Pair, as_floats
from tests.support.models import build_model, edit_config, edit_weights, load_head, save_model, some_tokens
from tests.support.mtp import MTP_FAMILIES, MTP_LAYOUTS, QWEN, extra_names, layer_settings, save_with_mtp
from tests.support.quantized import FORMATS, quantize_checkpoint

TOKENS = some_tokens(41)
DEPTH = 3


def their_layer(folder, name, model):
    """Returns a function from hidden states, and the tokens that follow each, to the layer's normed outputs."""
    if name == "nemotron_h":
        return nemotron_layer(folder, model)
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\."] if name in QWEN else [r"model\.layers\.2\."]
    config = model.config.get_text_config()
    config.num_mtp_layers = 1
    config.mtp_layer_types = ["full_attention"]
    config.mtp_mlp_layer_types = ["sparse"]
    mtp = MtpModel.from_pretrained(model).requires_grad_(False).eval()

    def run(states, tokens):
        positions = torch.arange(1, 1 + tokens.shape[1])[None]
        return mtp.forward_layer(
            0, states, positions.expand(4, 1, -1) if name.startswith("qwen3_5") else positions, None, tokens
        )

    return run


def nemotron_layer(folder, model):
    stored = load_file(folder / "model.safetensors")
    embedding_norm, hidden_norm, final_norm, matrix = (stored[f"{n}.weight"] for n in extra_names("nemotron_h")[1:])
    blocks = (
        build_model(**layer_settings("nemotron_h"), experts_implementation="eager").model.requires_grad_(False).eval()
    )
    blocks.norm_f.weight.data = final_norm

    def run(states, tokens):
        parts = (model.get_input_embeddings()(tokens), embedding_norm), (states, hidden_norm)
        normed = [rms_norm(x, weight.shape, weight, model.config.layer_norm_epsilon) for x, weight in parts]
        return blocks(inputs_embeds=torch.cat(normed, 2) @ matrix.T, use_cache=False).last_hidden_state

    return run


def errors(folder, name, ours=None):
    """Of the features, in units of their row's last bf16 bit, and of each draft's logits."""
    pair = Pair(ours or folder, ours or folder)
    chain, logits = pair.chain_with_logits(TOKENS, DEPTH)
    model = load_reference(folder, 512, torch.float32)
    expected = model(torch.tensor([TOKENS[:-1]]), output_hidden_states=True).hidden_states[-1]
    states = as_floats(pair.features(TOKENS)).view_as(expected)
    feature_error = ((states - expected).abs() / expected.abs().amax(2, keepdim=True) * 2**7).max().item()
    layer = their_layer(folder, name, model)
    logit_errors = []
    for depth in range(DEPTH):
        output = layer(states, torch.tensor([TOKENS[1:] + chain.tokens[:depth]]))[:, -1:]
        logit_errors.append((model.lm_head(output) - logits[depth]).abs().max().item())
        states = torch.cat([states, output], 1)
    assert chain.tokens == logits.argmax(1).tolist()
    return feature_error, logit_errors


@pytest.mark.parametrize("name", MTP_FAMILIES)
def test_three_chained_drafts_match_the_reference(name, tmp_path):
    features, logits = errors(save_with_mtp(tmp_path, name, dtype=torch.float32), name)
    print(f"{features:.2f} {max(logits):.1e}")
    assert (features < 1, max(logits) < 1e-3) == (True, True)


@pytest.mark.parametrize("name", ["qwen3_5_text", "deepseek_v3", "nemotron_h"])
def test_swapped_halves_fail_and_so_does_a_shifted_position(name, tmp_path, monkeypatch):
    def swap(tensors):
        matrix = tensors[f"{extra_names(name)[-1]}.weight"]
        matrix.copy_(matrix.roll(len(matrix), 1))

    right, swapped = (save_with_mtp(tmp_path / each, name, dtype=torch.float32) for each in ("right", "swapped"))
    edit_weights(swapped, swap)
    assert min(errors(right, name, swapped)[1]) > 0.1
    tokens_at = head_service._tokens_at
    monkeypatch.setattr(head_service, "_tokens_at", lambda lane, new, start, n: tokens_at(lane, new, start - 1, n))
    assert min(errors(right, name)[1]) > 0.01


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in MTP_LAYOUTS] + [pytest.param("deepseek_v3", "cuda", marks=pytest.mark.triton)],
)
def test_the_final_tap_changes_no_logit_and_only_its_passes_finish_every_row(name, device, tmp_path):
    pair = Pair(folder := save_with_mtp(tmp_path, name), folder, {"device": device})
    inputs = pair.target.model.runner.inputs
    launched = []
    finish = inputs.finish
    inputs.finish = lambda launches, fetch: launched.append([n for _, n in launches[1:]]) or finish(launches, fetch)

    def digests(*fusions):
        windows = [
            Window(pair.entry(TOKENS[:5]), True, drafts=[7], want_digests=True, fusion_digest=each) for each in fusions
        ]
        return [verdict.digests for verdict in pair.target.verifier.step(windows)[0]]

    (plain,) = digests("")
    assert launched == [[6, 2, 2]]  # the layers, the logits and the sampler
    assert digests(pair.digest, "") == [plain, plain]
    assert launched[1] == [12, 12, 4, 4]


@pytest.mark.triton
@pytest.mark.parametrize("name", ["qwen3_5_text", "deepseek_v3"])
def test_the_gpu_kernels_draft_as_the_cpus_do(name, tmp_path):
    folder = save_with_mtp(tmp_path, name, dtype=torch.float32)
    found = []
    for device in ("cpu", "cuda"):
        pair = Pair(folder, folder, {"device": "cpu"}, device=device)
        (chain,) = pair.head.propose([pair.hold(TOKENS[:19], 2)])
        found.append((chain.tokens, pair.head.model.runner.own.logits[0].cpu()))
    (expected, expected_logits), (tokens, logits) = found
    assert tokens == expected
    torch.testing.assert_close(logits, expected_logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("format_", ["fp8 block", "ct fp8 channel", "modelopt fp8"])
def test_it_is_read_as_quantized_as_its_checkpoint_is(format_, tmp_path):
    """Qwen's matrix `fc` stays as it was, though the config does not say so."""
    plain, quantized = (save_with_mtp(tmp_path / each, "qwen3_next") for each in ("plain", "quantized"))
    meant = quantize_checkpoint(quantized, *FORMATS[format_][:2])
    own = {f"{layer}.weight": weight for layer, weight in meant.items() if layer.startswith("mtp.")}
    edit_weights(plain, lambda tensors: tensors.update(own))
    pairs = Pair(plain, plain), Pair(quantized, quantized)
    features = pairs[0].features(TOKENS)
    for pair in pairs:
        pair.head.propose([pair.hold(TOKENS, 1, features)])
    expected, found = (pair.head.model.runner.own.logits[0] for pair in pairs)
    assert (len(own) > 9, bool(pairs[1].head.model.quantization)) == (True, True)
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3", "nemotron_h"])
def test_it_needs_no_other_shard(name, tmp_path):
    whole = save_with_mtp(tmp_path, name) / "model.safetensors"
    tensors = load_file(whole)
    root = "model.layers.2." if name == "deepseek_v3" else "mtp."
    tables = "lm_head.weight", "embed_tokens.weight", "embeddings.weight"
    needed = {key for key in tensors if (key.startswith(root) or key.endswith(tables)) and "visual" not in key}
    needed -= {f"{root}embed_tokens.weight", f"{root}shared_head.head.weight"}
    save_file({key: tensors[key].clone() for key in needed}, tmp_path / "needed.safetensors")
    files = {key: "needed.safetensors" if key in needed else "absent.safetensors" for key in tensors}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    whole.unlink()
    fusion = load_head(tmp_path, tmp_path).fusion
    assert fusion.taps == (fusion.num_layers,) == ({"qwen3_5": 3, "deepseek_v3": 2, "nemotron_h": 5}[name],)


def test_a_checkpoint_without_one_is_refused_with_the_cause(tiny, tmp_path):
    stripped = save_model(tmp_path / "stripped", **family_settings("deepseek_v3"))
    recurrent = save_with_mtp(tmp_path / "recurrent", "nemotron_h")
    edit_config(recurrent, mtp_hybrid_override_pattern="ME")
    for folder, cause in (
        (tiny, "no multi-token prediction layer is served for llama"),
        (stripped, "hold no multi-token prediction layer, which would be in model.layers.2"),
        (recurrent, "no multi-token prediction layer is served for nemotron_h"),
    ):
        with pytest.raises(ModelError, match=cause):
            load_head(folder, folder)
