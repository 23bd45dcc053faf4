"""Fake services and a fake clock, which the tests and the benchmarks put behind the real coordinator."""
