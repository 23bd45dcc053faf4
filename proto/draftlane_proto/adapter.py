"""What both ends know of a LoRA adapter: its files, its limits and its digest. See PutAdapter in target.proto."""

import hashlib

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
MAX_CONFIG_BYTES = 2**20
MAX_WEIGHTS_BYTES = 4 * 2**30
DIGEST_LENGTH = 64


def begin_digest(config: bytes) -> "hashlib._Hash":
    """The hash that the bytes of the weights' file are then added to."""
    return hashlib.sha256(len(config).to_bytes(8, "little") + config)


def cache_identity(salt: bytes, adapter_digest: str) -> bytes:
    """What two lanes must have in common, besides their tokens, to share a page.

    With an adapter it is longer than any salt may be, so no salt can pass for one.
    """
    return adapter_digest.encode() + b"+" + salt if adapter_digest else salt
