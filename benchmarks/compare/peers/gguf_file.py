"""Writes a Llama checkpoint for llama.cpp. It gets no tokenizer, since every peer is given token ids."""

import json
from pathlib import Path

import gguf
import torch
from safetensors import safe_open


def write_gguf(model: Path, out: Path, dtype: str) -> None:
    """`dtype`, f16, bf16 or q8_0, is that of the matrices."""
    config = json.loads((model / "config.json").read_bytes())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise ValueError("only Llama models with unscaled positions are converted to GGUF")
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    file = gguf.GGUFWriter(out, "llama")
    file.add_tokenizer_model("none")
    file.add_rope_freq_base(float(config.get("rope_parameters", config)["rope_theta"]))
    for add, name in (
        (file.add_vocab_size, "vocab_size"),
        (file.add_block_count, "num_hidden_layers"),
        (file.add_context_length, "max_position_embeddings"),
        (file.add_embedding_length, "hidden_size"),
        (file.add_feed_forward_length, "intermediate_size"),
        (file.add_head_count, "num_attention_heads"),
        (file.add_head_count_kv, "num_key_value_heads"),
        (file.add_layer_norm_rms_eps, "rms_norm_eps"),
    ):
        add(config[name])

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in sorted(model.glob("*.safetensors")):
        with safe_open(shard, "pt") as tensors:
            for name in tensors.offset_keys():
                weight = tensors.get_tensor(name)
                new_name = f"{names[name.removesuffix('.weight')]}.weight"
                if name.endswith(("q_proj.weight", "k_proj.weight")):
                    # A checkpoint pairs row i of a head with row i + half, and llama.cpp pairs 2i with 2i + 1.
                    weight = weight[torch.arange(len(weight)).view(-1, 2, head_size // 2).mT.flatten()]
                if weight.ndim == 1:
                    file.add_tensor(new_name, weight.float().numpy())
                elif dtype == "q8_0":
                    kind = gguf.GGMLQuantizationType.Q8_0
                    file.add_tensor(new_name, gguf.quants.quantize(weight.float().numpy(), kind), raw_dtype=kind)
                else:
                    bits = weight.to(torch.bfloat16 if dtype == "bf16" else torch.float16).view(torch.uint8)
                    file.add_tensor(new_name, bits.numpy(), raw_dtype=gguf.GGMLQuantizationType[dtype.upper()])
    for step in (file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file, file.close):
        step()
