"""What changes the weights that an engine serves: adapters, and whole new checkpoints."""

import asyncio
from collections.abc import Sequence

from draftlane.engine.loop import EngineLoop
from draftlane.engine.router import Router
from draftlane.errors import DraftlaneError, InvalidRequestError, ServiceUnavailableError
from draftlane.lanes.adapter import Adapter, fingerprint_of
from draftlane.log import log
from draftlane_proto.messages import WeightsVersion

_POLL_SECONDS = 0.01


class Updates:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._gate = router.gate
        self._updating = asyncio.Lock()
        self._loading = asyncio.Lock()  # so that two versions of an adapter take effect in the order of their requests

    async def load_adapter(self, name: str, path: str, folders: Sequence[str] | None) -> str:
        """Returns the adapter's fingerprint. If it is refused, any earlier one of that name stays."""
        async with self._loading:
            return await self.add_adapter(await asyncio.to_thread(Adapter, name, path, folders))

    async def add_adapter(self, adapter: Adapter) -> str:
        """Has one target check the adapter. Each replica is sent it when a lane there first needs it."""
        router = self._router
        await router.await_model()
        parent = router.choose_parent(adapter)
        await router.choose_loop(parent)
        target = router.loop_for(parent, adapter).target
        await target.adapters.put(adapter, only_check=True)
        router.adapters.add(adapter, parent)
        log.info("adapter loaded", name=adapter.name, parent=parent, digest=adapter.digest)
        return fingerprint_of(target.info.numerics_id, adapter)

    def unload_adapter(self, name: str) -> None:
        self._router.adapters.remove(name)
        log.info("adapter unloaded", name=name)

    async def pause(self) -> None:
        """Holds new requests back, and waits for those that have begun."""
        self._gate.is_paused = True
        await self._until_quiet()

    def resume(self) -> None:
        self._gate.is_paused = False

    async def update_weights(self, folder: str, model: str | None) -> str:
        """Gives every replica of the model a checkpoint, and returns the new fingerprint.

        It succeeds if any replica does. The others then get no lanes until they have been brought up to date.
        """
        async with self._updating:
            with self._gate.updating():
                await self._until_quiet()
                loops = self._loops_of(model)
                version = self._router.versions.next_in(folder)
                errors = await asyncio.gather(*(_update(loop, version) for loop in loops))
        updated = [loop for loop, error in zip(loops, errors, strict=True) if not error]
        failures = sorted(filter(None, errors), key=lambda error: isinstance(error, InvalidRequestError))
        if not updated:
            # A replica that is down cannot have changed, so the others' refusal says more.
            raise failures[-1] if isinstance(failures[0], ServiceUnavailableError) else failures[0]
        for error in failures:
            log.warning("a target missed the update", cause=str(error))
        numerics_id = updated[0].target.info.numerics_id
        log.info("weights updated", folder=folder, numerics_id=numerics_id, replicas=len(updated))
        return numerics_id

    async def reset_prefix_cache(self) -> None:
        async def reset(loop: EngineLoop) -> None:
            await loop.target.client.releases_done()
            await loop.target.client.reset_prefix_cache()
            loop.target.forget_prefixes()

        await asyncio.gather(*(reset(loop) for loop in self._router.loops.values() if not loop.fault))

    def _loops_of(self, model: str | None) -> list[EngineLoop]:
        if self._router.adapters.find(model):
            raise InvalidRequestError(f"{model} is an adapter: to change it, load it again")
        name = self._router.resolve(model)
        if not (loops := [loop for loop in self._router.loops.values() if loop.target.model == name]):
            raise ServiceUnavailableError(self._router.why_unready(name))
        return loops

    async def _until_quiet(self) -> None:
        gate = self._gate
        while gate.is_shut and (gate.num_passing or any(loop.scheduler for loop in self._router.loops.values())):
            await asyncio.sleep(_POLL_SECONDS)


async def _update(loop: EngineLoop, version: WeightsVersion) -> DraftlaneError | None:
    """The loop has no lanes, so its target's identity may change under it."""
    try:
        await loop.target.client.update_weights(version)
        await loop.target.refresh()
    except DraftlaneError as error:
        return error
    return None
