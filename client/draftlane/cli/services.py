"""`draftlane target` and `draftlane drafter`. The services' own code is imported only when one starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from draftlane.cli.options import LogLevel, parse_address, parse_device, parse_fraction, parse_size
from draftlane.version import VERSION
from draftlane_proto.sampling import check_range
from draftlane_proto.tls import Tls

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"

CacheDtype = Literal["fp8", "fp16", "bf16", "fp32"]
CpuArithmetic = Literal["auto", "fp32", "bf16"]
DrafterKind = Literal["model", "mtp", "suffix", "auto"]
Quantization = Literal["none", "int8"]
MOST_ROWS = 8192

_DRAFTER_LOADERS = {
    "model": "draftlane_drafter.model_service:DrafterService.load",
    "mtp": "draftlane_drafter.loaders:load_mtp",
    "auto": "draftlane_drafter.loaders:load_default",
}

_Model = Annotated[str, Option(help="A hub name or a folder.")]
_Listen = Annotated[
    str, Option(parser=parse_address, metavar="HOST:PORT", help="Where to serve gRPC. Port 0 takes any free port.")
]


@dataclass(frozen=True)
class ServiceOptions:
    revision: Annotated[str | None, Option(help="A hub branch, tag or commit.")] = None
    device: Annotated[str, Option(parser=parse_device, metavar="DEVICE", help="auto, cpu, cuda or cuda:N.")] = "auto"
    kv_cache_size: Annotated[
        int | None, Option(parser=parse_size, metavar="SIZE", help="The KV cache's size, such as 4GiB.")
    ] = None
    kv_cache_fraction: Annotated[
        float | None,
        Option(
            parser=parse_fraction,
            metavar="FRACTION",
            help="The KV cache's share of the memory that weights and passes leave. "
            "[default: target 0.9 on a GPU and 0.5 on a CPU; drafter 0.25]",
        ),
    ] = None
    kv_cache_dtype: Annotated[CacheDtype, Option(help="The KV cache's dtype. It is part of the numerics id.")] = "fp16"
    prefix_cache: Annotated[bool, Option(help="Share pages among requests that begin alike.")] = True
    max_context: Annotated[
        int | None, Option(min=2, help="The most tokens in a prompt and its reply. [default: the model's]")
    ] = None
    max_rows: Annotated[
        int | None,
        Option(min=1, max=MOST_ROWS, help="The most token positions in one pass. [default: 256; on a GPU, up to 8192]"),
    ] = None
    threads: Annotated[
        int | None,
        Option(min=1, max=1024, help="The threads for CPU kernels. [default: the cores within the CPU quota]"),
    ] = None
    lane_idle_timeout: Annotated[float, Option(min=0.1, help="Seconds after which an idle lane is freed.")] = 120
    stall_timeout: Annotated[float, Option(min=0.1, help="Seconds in one call after which health checks fail.")] = 120
    health_listen: Annotated[
        str | None, Option(parser=parse_address, metavar="HOST:PORT", help="Serve health alone here, in plaintext.")
    ] = None
    metrics_listen: Annotated[
        str | None, Option(parser=parse_address, metavar="HOST:PORT", help="Serve Prometheus metrics here.")
    ] = None
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="Serve TLS with this certificate.")] = None
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="The certificate's key.")] = None
    tls_ca: Annotated[Path | None, Option(metavar="FILE", help="Require client certificates signed by this.")] = None
    log_level: LogLevel = "info"
    exit_with_stdin: Annotated[bool, Option("--exit-with-stdin", hidden=True)] = False
    device_rank: Annotated[int, Option(min=0, hidden=True)] = 0
    start_up_folder: Annotated[str | None, Option(hidden=True)] = None

    def __post_init__(self) -> None:
        if self.kv_cache_size is not None and self.kv_cache_fraction:
            raise BadParameter("give --kv-cache-size or --kv-cache-fraction, not both")
        if self.tls_ca and not self.tls_cert:
            raise BadParameter("--tls-ca needs --tls-cert and --tls-key")


@dataclass(frozen=True)
class TierOptions:
    host_cache_size: Annotated[
        int | None,
        Option(
            parser=parse_size,
            metavar="SIZE",
            help="The host memory in which a target keeps evicted pages. "
            "[default: on a GPU, a quarter of what is free and at most twice the KV cache; on a CPU, 0]",
        ),
    ] = None
    disk_cache: Annotated[
        Path | None,
        Option(metavar="DIR", help="A folder in which a target also keeps pages. They reveal what users wrote."),
    ] = None
    disk_cache_size: Annotated[
        int | None, Option(parser=parse_size, metavar="SIZE", help="The limit for --disk-cache. [default: 32GiB]")
    ] = None
    disk_cache_ttl: Annotated[
        float | None, Option(min=1, help="Seconds after its last use at which a file there expires. [default: 86400]")
    ] = None

    def __post_init__(self) -> None:
        if not self.disk_cache and (self.disk_cache_size is not None or self.disk_cache_ttl):
            raise BadParameter("--disk-cache-size and --disk-cache-ttl need --disk-cache")
        if self.disk_cache_size == 0:
            raise BadParameter("--disk-cache-size must be above 0")
        if self.disk_cache_ttl is not None:
            check_range("--disk-cache-ttl", self.disk_cache_ttl, 1)

    def as_model_options(self) -> dict[str, Any]:
        given = {
            "disk_cache": self.disk_cache and str(self.disk_cache),
            "disk_cache_bytes": self.disk_cache_size,
            "disk_cache_seconds": self.disk_cache_ttl,
        }
        return {"host_cache_bytes": self.host_cache_size} | {name: value for name, value in given.items() if value}


@dataclass(frozen=True)
class WeightsOptions:
    """What lets a target take adapters and new weights."""

    enable_lora: Annotated[
        bool, Option("--enable-lora", help="Have a target set memory aside for adapters. On a CPU it needs none.")
    ] = False
    lora_memory: Annotated[
        int | None,
        Option(
            parser=parse_size,
            metavar="SIZE",
            help="A target's memory for adapters. [default: a tenth of what its weights leave, and at most 4GiB]",
        ),
    ] = None
    max_lora_rank: Annotated[
        int | None, Option(min=1, max=512, help="The highest rank of a target's adapters. [default: 64]")
    ] = None
    weights_dir: Annotated[
        list[str] | None, Option(metavar="DIR", help="Allow new weights from within this folder. May be repeated.")
    ] = None

    @property
    def weights_folders(self) -> list[str]:
        return absolute_folders(self.weights_dir)

    def as_model_options(self) -> dict[str, Any]:
        options = {
            "adapter_bytes": self.lora_memory,
            "expects_adapters": self.enable_lora,
            "weights_folders": self.weights_folders,
        }
        return options | ({"max_adapter_rank": self.max_lora_rank} if self.max_lora_rank else {})


def absolute_folders(given: list[str] | None) -> list[str]:
    """An empty one is left out, since it would stand for the working directory."""
    return [str(Path(each).expanduser().absolute()) for each in given or () if each]


def target(
    options: ServiceOptions,
    tiers: TierOptions,
    weights: WeightsOptions,
    model: _Model = DEFAULT_TARGET,
    listen: _Listen = "127.0.0.1:50051",
    allow_inexact: Annotated[bool, Option("--allow-inexact", help="Serve even if the device is not exact.")] = False,
    drain_timeout: Annotated[float, Option(min=0, help="Seconds after SIGTERM for lanes to finish or move.")] = 60,
    cpu_arithmetic: Annotated[
        CpuArithmetic, Option(help="auto is bf16 for bf16 weights, and otherwise fp32. Part of the numerics id.")
    ] = "auto",
    quantize: Annotated[
        Quantization, Option(help="Convert the weights as they load. Part of the numerics id.")
    ] = "none",
    served_model_name: Annotated[str, Option(help="The name that requests ask for. [default: --model]")] = "",
    head_memory: Annotated[
        int | None,
        Option(
            parser=parse_size,
            metavar="SIZE",
            help="The memory reserved for drafters that are heads. [default: enough for 16 taps]",
        ),
    ] = None,
    max_logit_rows: Annotated[
        int | None,
        Option(
            min=1,
            max=4096,
            help="The most rows of a pass that are sampled or scored. [default: all; on a GPU, up to 1024]",
        ),
    ] = None,
    tensor_parallel_size: Annotated[
        int, Option(min=1, max=256, help="The number of devices to spread the model over. It changes no bit.")
    ] = 1,
    rank_timeout: Annotated[float, Option(min=1, help="Seconds of silence after which a rank counts as lost.")] = 10,
) -> None:
    """Serve a target model, which verifies drafts and decides every token."""
    if (tiers.host_cache_size or tiers.disk_cache) and not options.prefix_cache:
        raise BadParameter("--host-cache-size and --disk-cache keep shared prefixes, which --no-prefix-cache turns off")
    loader = "draftlane_target.service:TargetService.load"
    own: dict[str, Any] = {"check_invariance": True, "allow_inexact": allow_inexact, "cpu_arithmetic": cpu_arithmetic}
    own |= {"quantize": None if quantize == "none" else quantize, "head_bytes": head_memory}
    own["max_logit_rows"] = max_logit_rows
    own |= tiers.as_model_options() | weights.as_model_options()
    serve(
        "target",
        loader,
        model,
        listen,
        options,
        drain_timeout,
        served_model_name,
        num_ranks=tensor_parallel_size,
        rank_seconds=rank_timeout,
        **own,
    )


def drafter(
    options: ServiceOptions,
    model: Annotated[str | None, Option(help=f"A hub name or a folder. [default: {DEFAULT_DRAFTER}]")] = None,
    listen: _Listen = "127.0.0.1:50052",
    kind: Annotated[
        DrafterKind,
        Option(
            help="mtp is the multi-token prediction layer of --model, which is then the target's. A suffix drafter has "
            "no model, and learns from replies. auto chooses the drafter that suits --model as the target."
        ),
    ] = "model",
    quantize: Annotated[
        Literal["auto", "none", "int8"], Option(help="Convert the weights as they load. auto is int8 on a CPU.")
    ] = "auto",
    target_model: Annotated[str | None, Option(help="If --model is a head: the model that it was made for.")] = None,
    target_revision: Annotated[str | None, Option(help="The hub revision of --target-model.")] = None,
    max_versions: Annotated[
        int, Option(min=2, help="For a head: how many of a learner's versions it keeps loaded.")
    ] = 8,
) -> None:
    """Serve a drafter, which guesses ahead. A model needs the target's tokenizer, and a head its shape."""
    if kind == "suffix":
        if model or options.revision or quantize == "int8" or target_model:
            flags = "--model, --revision, --quantize or --target-model"
            raise BadParameter(f"a suffix drafter has no model, so it takes no {flags}")
        serve("drafter", "draftlane_drafter.suffix_service:SuffixService.load", "suffix", listen, options)
    else:
        if kind != "model" and not model:
            raise BadParameter(f"--kind {kind} needs the target's model, as --model")
        if kind != "model" and target_model:
            raise BadParameter(f"--kind {kind} takes the target's model as --model, and no --target-model")
        own: dict[str, Any] = {
            "cache_fraction": options.kv_cache_fraction or 0.25,  # so that a target fits beside it
            "quantize": None if quantize == "none" else quantize,
            "cpu_arithmetic": "fastest",
            "target_model": target_model,
            "target_revision": target_revision,
            "max_versions": max_versions,
        }
        serve("drafter", _DRAFTER_LOADERS[kind], model or DEFAULT_DRAFTER, listen, options, 0, "", **own)


def serve(
    role: str,
    loader: str,
    model: str,
    listen: str,
    options: ServiceOptions,
    drain_seconds: float = 0,
    served_model_name: str = "",
    *,
    num_ranks: int = 1,
    rank_seconds: float = 10,
    **of_role: Any,
) -> None:
    from draftlane_host.launch import Launch
    from draftlane_host.process import run

    tls = None
    if options.tls_cert or options.tls_key:
        tls = Tls(ca=options.tls_ca, cert=options.tls_cert, key=options.tls_key)
    model_options = {
        "revision": options.revision,
        "device": options.device,
        "device_rank": options.device_rank,
        "start_up_folder": options.start_up_folder,
        "max_rows": options.max_rows,
        "max_context": options.max_context,
        "cache_bytes": options.kv_cache_size,
        "cache_fraction": options.kv_cache_fraction,
        "cache_dtype": options.kv_cache_dtype,
        "prefix_cache": options.prefix_cache,
        "threads": options.threads,
    }
    run(
        Launch(
            role=role,
            loader=loader,
            model=model,
            model_options=model_options | of_role,
            listen=listen,
            health_listen=options.health_listen,
            metrics_listen=options.metrics_listen,
            tls=tls,
            drain_seconds=0 if options.exit_with_stdin else drain_seconds,  # a child's lanes go with its parent
            lane_idle_seconds=options.lane_idle_timeout,
            stall_seconds=options.stall_timeout,
            exit_with_stdin=options.exit_with_stdin,
            log_level=options.log_level,
            served_model_name=served_model_name,
            version=VERSION,
            num_ranks=num_ranks,
            rank_seconds=rank_seconds,
        )
    )
