"""Tiny heads in their makers' formats, and a target and a head that are driven by hand."""

import json
from itertools import count

import torch
from safetensors.torch import save_file

from draftlane_drafter.head_service import HeadService
from draftlane_proto.fusion import Features
from draftlane_proto.messages import Hold, Window
from draftlane_target.service import TargetService
from tests.support.cluster import plain_entry
from tests.support.models import SHAPE, VOCABULARY, load, load_head, uniform

WIDTH = SHAPE["hidden_size"]
BLOCK = 5
MASK = 258
RANK = 12
KEPT = torch.tensor([token for token in range(VOCABULARY) if token % 3 != 1])  # a reduced vocabulary
LAYER = {**SHAPE, "rms_norm_eps": 1e-5, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
ARCHITECTURES = "dflash", "dflash2", "dspark", "eagle3"
DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": RANK, "selector_top_k": 6}


def head_tensors(architecture, num_taps, *, reduced=False, qk_norm=True, rank=RANK, seed=0, **options):
    """Under the names that `speculators` gives them. `options` are its config's."""
    is_eagle = architecture == "eagle3"
    size = len(KEPT) if reduced else VOCABULARY
    shapes = {}
    for layer in range(1 if is_eagle else 2):
        inputs = WIDTH * (1 + is_eagle)
        mlp = SHAPE["intermediate_size"]
        own = {"self_attn.q_proj": (120, inputs), "self_attn.k_proj": (40, inputs), "self_attn.v_proj": (40, inputs)}
        own |= {"self_attn.o_proj": (WIDTH, 120), "mlp.down_proj": (WIDTH, mlp)}
        own |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (mlp, WIDTH))
        own |= dict.fromkeys(("input_layernorm", "post_attention_layernorm", *["hidden_norm"] * is_eagle), (WIDTH,))
        own |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm") * qk_norm, (20,))
        if architecture == "dflash2":
            own |= {f"{half}_conv.kernel_projection": (2 * 3 * WIDTH // 8, WIDTH) for half in ("attention", "mlp")}
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
    shapes |= {"fc": (WIDTH, num_taps * WIDTH), "norm": (WIDTH,)}
    shapes |= {"embed_tokens": (VOCABULARY, WIDTH), "lm_head": (size, WIDTH)}
    shapes |= {} if is_eagle else {"hidden_norm": (WIDTH,)}
    shapes |= {"input_norm": (num_taps * WIDTH,)} if options.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{tap}": (WIDTH,) for tap in range(num_taps) if options.get("fc_norm")}
    if architecture == "dspark":
        shapes |= {"markov_head.markov_w1": (VOCABULARY, rank), "markov_head.markov_w2": (size, rank)}
        shapes |= {"confidence_head.proj": (1, WIDTH + rank * options.get("confidence_head_with_markov", True))}
    tensors = {"confidence_head.proj.bias": torch.tensor([0.25])} if architecture == "dspark" else {}
    if architecture == "dflash2":
        shapes["candidate_selector.hidden_projection"] = RANK, WIDTH
        bare = {f"candidate_selector.{end}cessor_codebook": (VOCABULARY, RANK) for end in ("prede", "suc")}
        bare |= {f"layers.{n}.{half}_conv.base_kernel": (2, 3, WIDTH) for n in (0, 1) for half in ("attention", "mlp")}
        tensors |= {name: uniform(n, shape).bfloat16().float() for n, (name, shape) in enumerate(bare.items())}
    for index, (name, shape) in enumerate(sorted(shapes.items())):
        values = uniform(7000 + 100 * seed + index, shape) * (1 if "markov" in name else 0.25)
        tensors[f"{name}.weight"] = (values + (len(shape) == 1)).bfloat16().float()
    if reduced:
        tensors |= {"d2t": KEPT - torch.arange(size), "t2d": torch.arange(VOCABULARY) % 3 != 1}
    return tensors


def speculators_config(architecture, taps, *, reduced=False, qk_norm=True, layer=None, **options):
    is_eagle = architecture == "eagle3"
    own = {"model_type": "qwen3" if qk_norm else "llama", "num_hidden_layers": 1 if is_eagle else 2, **(layer or {})}
    config = {"speculators_model_type": architecture, "transformer_layer_config": LAYER | own}
    config["draft_vocab_size"] = len(KEPT) if reduced else VOCABULARY
    if is_eagle:
        return config | {"eagle_aux_hidden_state_layer_ids": list(taps)} | options
    config |= {"aux_hidden_state_layer_ids": list(taps), "block_size": BLOCK, "mask_token_id": MASK}
    return config | {"dspark": {"markov_rank": RANK}, "dflash2": DFLASH2}.get(architecture, {}) | options


def write_head(folder, config, tensors, dtype=torch.float32):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: each.to(dtype) if each.is_floating_point() else each for name, each in tensors.items()}
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    return folder


def save_head(folder, architecture, taps=(0, 1), *, dtype=torch.float32, seed=0, **options):
    """For the `tiny` target, unless its taps say otherwise."""
    tensors = head_tensors(architecture, len(taps), seed=seed, **options)
    return write_head(folder, speculators_config(architecture, taps, **options), tensors, dtype)


def three_tokens(tensors):
    """Their logits sum to 0, so one of them always wins, and a random head's two choices are often right."""
    for name in [name for name in tensors if name.endswith("lm_head.weight")]:
        first, second = 30 * tensors[name][2:4]
        tensors[name].zero_()[48:51] = torch.stack([first, second, -first - second])


def as_floats(features):
    return torch.frombuffer(bytearray(b"".join(each.vectors for each in features)), dtype=torch.bfloat16).float()


class Pair:
    def __init__(self, target, head, target_options=None, **options):
        options = {"cache_dtype": "fp32", "cpu_arithmetic": "fp32", **options}
        self.head = HeadService(load_head(head, target, **options))
        own = {"device": options.get("device", "cpu"), "cache_dtype": "fp32", **(target_options or {})}
        self.target = TargetService(load(target, **{"head_bytes": None, "cpu_arithmetic": "fp32", **own}))
        self.digest = self.head.model.fusion.digest
        self._keys = map(str, count())
        self.target.verifier.fusions.put(self.head.model.fusion, [self.head.model.fusion_weights])

    def entry(self, tokens, position=0, key=None):
        """Of a lane that shares no page, unless it has a key."""
        return plain_entry(
            key := key or next(self._keys), tokens, position, salt=b"" if key.isalpha() else key.encode()
        )

    def features(self, tokens):
        """Of all but the last."""
        (verdict,), _ = self.target.verifier.step([Window(self.entry(tokens[:-1]), False, fusion_digest=self.digest)])
        return verdict.features

    def hold(self, tokens, depth, features=None, **place):
        return Hold(
            self.entry(tokens, **place), depth, features=self.features(tokens) if features is None else features
        )

    def chain_with_logits(self, tokens, depth):
        """A hold leaves only its last draft's logits, so this makes one of each depth."""
        features = self.features(tokens)
        logits = []
        for each in range(1, depth + 1):
            (chain,) = self.head.propose([self.hold(tokens, each, features)])
            logits.append(self.head.model.runner.own.logits[0].to("cpu", copy=True))
        return chain, torch.stack(logits)


def part(features, start, end):
    (whole,) = features
    size = 2 * WIDTH
    return Features(start, whole.vectors[start * size : end * size])
