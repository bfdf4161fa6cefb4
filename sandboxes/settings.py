"""The `sandbox` section of a campaign file."""

from pydantic import BaseModel, ConfigDict, Field


class SandboxSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    slots: int = Field(64, ge=1)  # rollouts that run at once
    memory_mb: int = Field(4096, ge=32)
    disk_mb: int = Field(1024, ge=1, le=2000)  # for the workspace, and as much again for /tmp
    processes: int = Field(512, ge=8)  # threads count too
    output_mb: int = Field(64, ge=1)
    verify_timeout: float = Field(120.0, gt=0)
