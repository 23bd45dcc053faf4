"""Small tokenizers of the two kinds that models use, with the added tokens and the templates that they come with."""

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.support.models import build_model

SPECIAL = ["<|im_start|>", "<|im_end|>", "<s>", "</s>"]
UNFLAGGED = ["<think>", "</think>", "<|fim|>", "[INST]", "<|user|>", "## Turn"]  # control tokens, but not special
WORDS = ["    ", "draftlane"]  # added tokens that are ordinary text
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}{{ ' ' + m.name if m.name }}\n"
    "{{ m.content }}<|im_end|>\n{% endfor %}## Turn<|im_start|>assistant\n<think>"
)
_CORPUS = ["Hi there, the system user assistant is one of two", "say <b> or </b> [here]\n", "é there"] * 3


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(_CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return _with_added_tokens(tokenizer)


def sentencepiece():
    """As Llama 2's. Its merges can even build `<s>` from characters."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("r", "e"), ("▁the", "re"), ("▁", "a"), ("<", "s"), ("<s", ">")]
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz<>|/_"]
    vocabulary = {piece: index for index, piece in enumerate([*pieces, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return _with_added_tokens(tokenizer)


def _with_added_tokens(tokenizer):
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(text, normalized=True) for text in UNFLAGGED + WORDS])
    return tokenizer


def as_transformers(tokenizer, template=CHATML):
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def save_model_with(folder, tokenizer, template=CHATML, **config):
    ids = {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": tokenizer.token_to_id("</s>")}
    build_model(**ids | config).save_pretrained(folder)
    as_transformers(tokenizer, template).save_pretrained(folder)
    return folder
