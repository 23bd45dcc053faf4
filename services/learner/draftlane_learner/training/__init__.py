"""Distils a target into any head that we serve, and judges the result. It knows nothing of files or gRPC."""
