"""What one API key may use."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from draftlane.turns import Standing
from draftlane_proto.scopes import SCOPE_PATTERN


class KeyPolicy(BaseModel):
    """The keys of one name share it. Each limit is for one gateway, and None is no limit."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    models: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    weight: float = Field(default=1, ge=0.001, le=1000)
    max_concurrent_requests: int | None = Field(default=None, ge=1)
    tokens_per_minute: int | None = Field(default=None, ge=1, le=10**15)
    share_prefixes: Literal["none", "tenant", "key"] | None = None  # if None, as the gateway's flag says
    batch: bool = False
    learning_scope: str | None = Field(default=None, pattern=f"^{SCOPE_PATTERN}$")  # if None, nothing is learnt

    @property
    def standing(self) -> Standing:
        return Standing(self.weight, self.batch)


NO_LIMITS = KeyPolicy()
