"""The services behind a command: the user's running ones, or children that live as long as it does."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from typer import BadParameter, Option

from draftlane.cli.options import parse_address, parse_device, parse_fraction, parse_size
from draftlane.cli.processes import Child
from draftlane.cli.progress import start_up_progress
from draftlane.cli.services import DEFAULT_DRAFTER, DEFAULT_TARGET, CacheDtype, CpuArithmetic, Quantization, TierOptions
from draftlane_proto.start_up import DRAFTERS_READY
from draftlane_proto.tls import Tls


def _parse_kind(text: str) -> str:
    if text not in ("model", "int8", "mtp", "suffix"):
        raise BadParameter(f"{text!r} is not model, int8, mtp or suffix")
    return text


@dataclass(frozen=True)
class DeploymentOptions(TierOptions):
    target: Annotated[
        list[str] | None, Option(parser=parse_address, metavar="ADDR", help="A running target. May be repeated.")
    ] = None
    drafter: Annotated[
        list[str] | None, Option(parser=parse_address, metavar="ADDR", help="A running drafter. May be repeated.")
    ] = None
    target_model: Annotated[str | None, Option(help=f"Start a target with this model. [default: {DEFAULT_TARGET}]")] = (
        None
    )
    drafter_model: Annotated[
        list[str] | None,
        Option(
            help="Start a drafter with this model. [default: the drafter that suits --target-model; none with --target]"
        ),
    ] = None
    drafter_kind: Annotated[
        list[str] | None,
        Option(
            parser=_parse_kind,
            metavar="KIND",
            help="Start a model, int8, mtp or suffix drafter. [default for a model: int8 on a CPU]",
        ),
    ] = None
    no_drafter: Annotated[bool, Option("--no-drafter", help="Use no drafter service.")] = False
    revision: Annotated[str | None, Option(help="The hub revision of --target-model.")] = None
    drafter_revision: Annotated[str | None, Option(help="The hub revision of --drafter-model.")] = None
    kv_cache_size: Annotated[
        int | None, Option(parser=parse_size, metavar="SIZE", help="The size of a started target's KV cache.")
    ] = None
    kv_cache_fraction: Annotated[
        float | None,
        Option(
            parser=parse_fraction, metavar="FRACTION", help="The share of free memory for a started target's KV cache."
        ),
    ] = None
    kv_cache_dtype: Annotated[CacheDtype | None, Option(help="The dtype of a started target's KV cache.")] = None
    cpu_arithmetic: Annotated[CpuArithmetic | None, Option(help="How a started target multiplies on a CPU.")] = None
    quantize: Annotated[Quantization | None, Option(help="Convert a started target's weights as they load.")] = None
    max_context: Annotated[
        int | None, Option(min=2, help="The most tokens in a started target's prompt and reply.")
    ] = None
    max_rows: Annotated[int | None, Option(min=1, help="The most token positions in a started target's pass.")] = None
    tensor_parallel_size: Annotated[int | None, Option(min=1, help="The number of devices for a started target.")] = (
        None
    )
    allow_inexact: Annotated[
        bool, Option("--allow-inexact", help="Let a started target serve even if its device is not exact.")
    ] = False
    device: Annotated[
        str | None,
        Option(parser=parse_device, metavar="DEVICE", help="Where started services run: auto, cpu, cuda or cuda:N."),
    ] = None
    tls_ca: Annotated[Path | None, Option(metavar="FILE", help="Use TLS, and trust services signed by this.")] = None
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="A client certificate, for mutual TLS.")] = None
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="The certificate's key.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.tls_cert or self.tls_key) and not self.tls_ca:
            raise BadParameter("--tls-cert and --tls-key need --tls-ca")
        if self.tls and self.children():
            raise BadParameter("--tls-ca is for running services, and this command would start one of its own")
        if self.target and (self.target_model or self._target_flags):
            flag = "--target-model" if self.target_model else self._target_flags[0].partition("=")[0]
            raise BadParameter(f"{flag} is for a target that this command starts, and --target names a running one")
        if self.device and not self.children():
            raise BadParameter("--device is for services that this command starts, and it starts none")
        if self.no_drafter and (self.drafter or self.drafter_model or self.drafter_kind):
            raise BadParameter("--no-drafter contradicts --drafter, --drafter-model and --drafter-kind")
        if (self.drafter_model or self.drafter_revision) and set(self.drafter_kind or ()) == {"suffix"}:
            raise BadParameter("a suffix drafter has no model or revision")
        if self.target and "mtp" in (self.drafter_kind or ()) and not self.drafter_model:
            raise BadParameter("with --target, --drafter-kind mtp needs that target's model, as --drafter-model")

    def without_drafters(self) -> "DeploymentOptions":
        return replace(self, drafter=None, drafter_model=None, drafter_kind=None, no_drafter=True)

    @property
    def tls(self) -> Tls | None:
        return Tls(ca=self.tls_ca, cert=self.tls_cert, key=self.tls_key) if self.tls_ca else None

    @property
    def _target_flags(self) -> list[str]:
        cache = "kv_cache_size", "kv_cache_fraction", "kv_cache_dtype"
        names = "revision", *cache, "cpu_arithmetic", "quantize", "max_context", "max_rows", "tensor_parallel_size"
        values = {name: getattr(self, name) for name in (*names, *(field.name for field in fields(TierOptions)))}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]
        if self.allow_inexact:
            flags.append("--allow-inexact")
        return flags

    @property
    def _drafter_flags(self) -> list[list[str]]:
        """The flags of each drafter to start. There is one drafter for every model in every kind."""
        if (self.target or self.drafter or self.no_drafter) and not (self.drafter_model or self.drafter_kind):
            return []
        if not (self.drafter_model or self.drafter_kind or self.drafter_revision):
            return [self._flags_from_checkpoint("auto")]
        kinds = self.drafter_kind or ["auto"]
        drafters = [
            self._flags_of_model(model, "none" if kind == "model" else kind)
            for model in self.drafter_model or [DEFAULT_DRAFTER]
            for kind in kinds
            if kind not in ("mtp", "suffix")
        ]
        if "mtp" in kinds:
            drafters += [self._flags_from_checkpoint("mtp", model) for model in self.drafter_model or [""]]
        if "suffix" in kinds:
            drafters.append(["--kind=suffix"])
        return drafters

    def _flags_of_model(self, model: str, quantize: str) -> list[str]:
        flags = [f"--model={model}", f"--quantize={quantize}", *self._drafter_cache_flags]
        if self.drafter_revision:
            flags.append(f"--revision={self.drafter_revision}")
        if not self.target:
            flags.append(f"--target-model={self.target_model or DEFAULT_TARGET}")  # in case it is a head
            if self.revision:
                flags.append(f"--target-revision={self.revision}")
        return flags

    def _flags_from_checkpoint(self, kind: str, model: str = "") -> list[str]:
        """The flags of a drafter that reads a target's checkpoint. With no `model`, that is the started target's."""
        flags = [f"--kind={kind}", f"--model={model or self.target_model or DEFAULT_TARGET}"]
        if revision := self.drafter_revision or (None if model else self.revision):
            flags.append(f"--revision={revision}")
        return [*flags, *self._drafter_cache_flags]

    @property
    def _drafter_cache_flags(self) -> list[str]:
        """A drafter may share a started target's GPU, and sizes its cache before the target does."""
        return [] if self.target else ["--kv-cache-fraction=0.1"]

    @property
    def drafter_count(self) -> int:
        return len(self.drafter or ()) + len(self._drafter_flags)

    def require_one_target(self) -> None:
        if self.target and self.target[1:]:
            raise BadParameter("this command measures one target; `bench --gateway` load-tests several")

    def children(self) -> dict[str, list[str]]:
        """The services to start, by name. Each has its role, and then its other arguments."""
        children = {}
        if not self.target:
            children["target"] = ["target", f"--model={self.target_model or DEFAULT_TARGET}", *self._target_flags]
        for number, flags in enumerate(self._drafter_flags, 1):
            children["drafter" if number == 1 else f"drafter {number}"] = ["drafter", *flags]
        more = (self.tensor_parallel_size or 1) - 1  # the GPUs that the target takes beyond its first
        return {
            name: [*arguments, f"--device={self.device or 'auto'}", f"--device-rank={rank and rank + more}"]
            for rank, (name, arguments) in enumerate(children.items())
        }


@dataclass(frozen=True)
class Deployment:
    targets: list[str]
    drafters: list[str]
    children: dict[str, Child]
    tls: Tls | None

    @property
    def target(self) -> str:
        return self.targets[0]

    @property
    def drafter(self) -> str | None:
        return next(iter(self.drafters), None)

    @property
    def lifecycle(self) -> dict[str, Any]:
        """How each service started and stopped.

        It is complete once the deployment has been left. Of a service that was running already, we know only that it
        answered.
        """
        running = {"ready": True, "ready_seconds": None, "shutdown": "left running", "exit_code": None}
        roles = ["target", "drafter"] if self.drafter else ["target"]
        return {role: asdict(self.children[role].lifecycle) if role in self.children else running for role in roles}


@asynccontextmanager
async def deploy(
    options: DeploymentOptions,
    relay: Callable[[dict[str, Any]], None] = lambda record: None,
    more_target_flags: Sequence[str] = (),
) -> AsyncIterator[Deployment]:
    """Starts the services that the options ask for, and stops them afterwards.

    `relay` gets the children's warnings, the choice of a drafter, and all that they log while they serve.
    """
    children: dict[str, Child] = {}
    starting: list[asyncio.Task[None]] = []
    folder = TemporaryDirectory(prefix="draftlane-start-up-")
    try:
        with start_up_progress() as show_progress:

            def on_event(name: str, record: dict[str, Any]) -> None:
                is_serving = children[name].lifecycle.ready and not children[name].lifecycle.shutdown
                if is_serving or record.get("level") == "warning" or record.get("event") == "drafter chosen":
                    relay(record)
                if not is_serving:
                    show_progress(name, record)

            async def start_drafters() -> None:
                await asyncio.gather(
                    *(task for name, task in zip(children, starting, strict=False) if name != "target")
                )
                Path(folder.name, DRAFTERS_READY).touch()

            # A target that is started here sizes its cache after the drafters, which may share its GPU.
            order = [] if options.target else [f"--start-up-folder={folder.name}"]
            for name, arguments in options.children().items():
                more = more_target_flags if name == "target" else ()
                children[name] = Child(name, [*arguments, *more, *order], on_event)
                on_event(name, {"event": "starting"})
                starting.append(asyncio.create_task(children[name].start()))
            starting.append(asyncio.create_task(start_drafters()))
            await asyncio.gather(*starting)
        started = [child.address for name, child in children.items() if name != "target"]
        targets = options.target or [children["target"].address]
        yield Deployment(targets, [*(options.drafter or ()), *started], children, options.tls)
    finally:
        for task in starting:
            task.cancel()
        await asyncio.gather(*starting, return_exceptions=True)
        await asyncio.gather(*(child.stop() for child in children.values()))
        folder.cleanup()
