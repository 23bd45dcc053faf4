"""The target's replies, with the hidden states that a head learns from."""

from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.masking_utils import sdpa_mask


class Reply(TypedDict):
    tokens: Tensor  # the prompt's, then the reply's
    prompt_length: int
    # For each token but the last:
    taps: Tensor  # side by side
    last_hidden: Tensor  # what the target's output matrix takes


class Teacher:
    def __init__(self, name: str, taps: Sequence[int]) -> None:
        """A tap is numbered by the layer whose input it is."""
        AttentionInterface.register("grouped", _grouped_attention)
        AttentionMaskInterface.register("grouped", sdpa_mask)
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="grouped")
        self._tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
        self._taps = taps

    @torch.no_grad()
    def reply(self, prompts: Sequence[str], max_tokens: int, temperature: float) -> list[Reply]:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        batch = self._tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        )
        new = batch["input_ids"]
        mask = batch["attention_mask"]
        cache = None
        going = torch.arange(len(prompts))
        (_, padded) = new.shape
        lengths = mask.sum(1).tolist()
        tokens: list[list[Tensor]] = [[row] for row in new]
        states: list[list[Tensor]] = [[] for _ in prompts]
        for _ in range(max_tokens):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -new.shape[1] :]
            out = self.model.model(
                new, attention_mask=mask, position_ids=positions, past_key_values=cache, output_hidden_states=True
            )
            logits = self.model.lm_head(out.last_hidden_state[:, -1])
            new = (logits / temperature).softmax(1).multinomial(1) if temperature else logits.argmax(1, keepdim=True)
            state = torch.cat([*(out.hidden_states[tap] for tap in self._taps), out.last_hidden_state], 2).bfloat16()
            for row, index in enumerate(going.tolist()):
                tokens[index].append(new[row])
                states[index].append(state[row])
            cache = out.past_key_values
            mask = torch.cat([mask, torch.ones_like(new)], 1)
            if (ended := new[:, 0] == self._tokenizer.eos_token_id).all():
                break
            if ended.any():
                cache.batch_select_indices(~ended)
                new = new[~ended]
                mask = mask[~ended]
                going = going[~ended]

        width = self.model.config.hidden_size
        replies = []
        for own_tokens, own_states, length in zip(tokens, states, lengths, strict=True):
            own = torch.cat(own_tokens)[padded - length :]
            state = torch.cat(own_states)[padded - length :]
            replies.append(
                Reply(tokens=own, prompt_length=length, taps=state[:, :-width], last_hidden=state[:, -width:])
            )
        return replies


def _grouped_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **_: Any
) -> tuple[Tensor, None]:
    """transformers copies the keys for each head of a group, which on a CPU takes as long as all the rest."""
    causal = mask is None and query.shape[2] > 1
    return scaled_dot_product_attention(query, key, value, mask, is_causal=causal, enable_gqa=True).transpose(
        1, 2
    ), None
