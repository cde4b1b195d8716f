"""The result of tuning one problem. The cache stores its fields as JSON."""

import dataclasses
from collections.abc import Collection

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

    def margin(self, stock: str, other_baselines: Collection[str] = ()) -> float | None:
        """The time of `stock` over that of the winner, or else of our best. None if we have no time."""
        ours = {name: us for name, us in self.times.items() if name not in (stock, *other_baselines)}
        time = ours.get(self.winner or "", min(ours.values(), default=0))
        return round(self.times[stock] / time, 3) if time else None
