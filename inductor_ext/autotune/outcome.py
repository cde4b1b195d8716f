"""The result of tuning one problem. The cache stores its fields as JSON."""

import dataclasses

#: Starts the reason of a choice that failed to compile.
DID_NOT_BUILD = "did not build"


@dataclasses.dataclass(frozen=True)
class Outcome:
    winner: str | None
    """The name of one of our choices, or None if the baseline stays."""
    reason: str
    times: dict[str, float] = dataclasses.field(default_factory=dict)
    """Microseconds on the GPU, by name, for the baselines and each choice that was timed."""
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why choices were dropped, by name."""
