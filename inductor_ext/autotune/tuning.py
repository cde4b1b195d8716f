"""Gives every heat its outcome: by a rule, from the store, or by a race."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from . import cache, race
from .benchmark import precompile
from .progress import Progress
from .race import Race
from .task import Heat


def estimate(heats: Sequence[Heat]) -> None:
    """By the cost model, with nothing built or checked."""
    for heat in heats:
        with heat.attempt():
            heat.outcome = race.by_estimate(heat.rivals.site, heat.favourite, heat.rival)


def decide(
    heats: Sequence[Heat],
    built: precompile.Built,
    progress: Progress,
    ahead: Callable[[], Iterable[Heat]] = tuple,
) -> None:
    """Kernels compile while later ones are generated, and while earlier ones race.

    So do those of the heats `ahead`, which are likely to be asked for next.
    """
    races = []
    with precompile.unbundled():
        for heat in progress.over(heats, "generating"):
            with heat.attempt():
                site, best, rival = heat.rivals.site, heat.favourite, heat.rival
                heat.outcome = race.foregone(site, best, rival)
                if heat.outcome is None:
                    key = cache.key(site, heat.rivals.of(best), rival.recipe)
                    heat.outcome = cache.recall(key, heat.choices)
                if heat.outcome is None:
                    races.append((heat, key, _start(Race(heat.rivals, heat.choices, rival), built)))
        for heat in ahead() if races else ():
            with heat.attempt():
                if not race.foregone(heat.rivals.site, heat.favourite, heat.rival):
                    _start(Race(heat.rivals, heat.choices, heat.rival), built)
        with unset_fake_temporarily(), torch.no_grad():
            for heat, key, contest in progress.over(races, "racing"):
                with heat.attempt(), torch.cuda.device(heat.rivals.site.node.get_device()):
                    heat.outcome = contest.run(built)
                    cache.remember(key, heat.outcome)


def _start(contest: Race, built: precompile.Built) -> Race:
    with unset_fake_temporarily():
        built.start(contest.sources)
    return contest
