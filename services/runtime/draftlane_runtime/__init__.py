"""Backend, runner, KV cache and sampler. Knows nothing of gRPC. Not a public API."""
