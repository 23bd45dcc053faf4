import asyncio

import pytest

from tests.support.gateway import Daemon


def serve(*flags):
    daemon = Daemon("serve", "--port=0", "--kv-cache-size=1GiB", *flags)
    try:
        yield asyncio.run(daemon.ready())["url"] + "/v1"
    finally:
        daemon.process.terminate()
        daemon.process.wait(60)


@pytest.fixture(scope="session")
def url():
    """Of the default pair. With one prefix cache for all, the streamed runs skip their prompts."""
    yield from serve("--share-prefixes=all")


@pytest.fixture(scope="session")
def short_url():
    yield from serve(
        "--target-model=HuggingFaceTB/SmolLM2-135M-Instruct", "--max-context=64", "--no-drafter", "--depth=0"
    )
