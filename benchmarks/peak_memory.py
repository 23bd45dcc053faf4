"""A target's peak resident memory, through loading and full passes, beside its weights and cache. Linux only."""

import asyncio
from pathlib import Path

import typer

from draftlane import Coordinator, Request
from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.services import DEFAULT_TARGET, Quantization
from draftlane_runtime.loading.checkpoint import find_checkpoint


async def measure(model: str, cache_mib: int, quantize: Quantization) -> None:
    weight_bytes = sum(file.stat().st_size for file in find_checkpoint(model, None).fetch_weights(lambda *_: None))
    options = DeploymentOptions(target_model=model, no_drafter=True, quantize=quantize, kv_cache_size=cache_mib * 2**20)
    async with deploy(options) as at, Coordinator.connect(at.target) as coordinator:
        await asyncio.gather(*(coordinator.generate(Request([lane] * 60, max_tokens=4)) for lane in range(16)))
        process = at.children["target"].process
        status = Path(f"/proc/{process and process.pid}/status").read_text()
    peak, end = (1024 * int(status.partition(name)[2].split()[0]) / 1e9 for name in ("VmHWM:", "VmRSS:"))
    print(f"a checkpoint of {weight_bytes / 1e9:.2f} GB and a {cache_mib} MiB cache")
    print(f"resident: {peak:.2f} GB at the peak, {end:.2f} GB in the end")


def main(model: str = DEFAULT_TARGET, cache_mib: int = 192, quantize: Quantization = "none") -> None:
    asyncio.run(measure(model, cache_mib, quantize))


if __name__ == "__main__":
    typer.run(main)
