"""Who uses each page of the KV cache. No tensors."""
