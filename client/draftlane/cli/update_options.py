"""The gateway's options for adapters and new weights."""

from dataclasses import dataclass
from typing import Annotated

from typer import BadParameter, Option

from draftlane.cli.services import WeightsOptions, absolute_folders
from draftlane.lanes.adapter import Adapter


@dataclass(frozen=True)
class UpdateOptions(WeightsOptions):
    lora_modules: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATH", help="Serve this LoRA adapter, from a folder or the hub. May be repeated."),
    ] = None
    lora_dir: Annotated[
        list[str] | None,
        Option(metavar="DIR", help="Allow requests to load adapters from within this folder. May be repeated."),
    ] = None

    @property
    def adapter_folders(self) -> list[str]:
        return absolute_folders(self.lora_dir)

    def read_adapters(self) -> list[Adapter]:
        paths: dict[str, str] = {}
        for module in self.lora_modules or ():
            name, _, path = module.partition("=")
            if not path:
                raise BadParameter(f"{module!r} is not NAME=PATH", param_hint="'--lora-modules'")
            if paths.setdefault(name, path) != path:
                raise BadParameter(f"{name} is given two paths", param_hint="'--lora-modules'")
        return [Adapter(name, path) for name, path in paths.items()]

    def target_flags(self, *, starts_target: bool) -> list[str]:
        """The flags for a target that the command starts."""
        sizes = {"--lora-memory": self.lora_memory, "--max-lora-rank": self.max_lora_rank}
        flags = [f"{flag}={value}" for flag, value in sizes.items() if value is not None]
        if flags and not starts_target:
            flag = flags[0].partition("=")[0]
            raise BadParameter(f"{flag} is for a target that this command starts, and --target names a running one")
        if self.enable_lora or self.lora_modules or self.lora_dir:
            flags.append("--enable-lora")
        return [*flags, *(f"--weights-dir={folder}" for folder in self.weights_folders)]
