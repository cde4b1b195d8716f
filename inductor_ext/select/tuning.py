"""Gives every heat its outcome: by a rule, from the store, or by a race."""

from collections.abc import Sequence

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from . import build, race, store
from .case import Heat
from .progress import Progress
from .race import Race


def estimate(heats: Sequence[Heat]) -> None:
    """By the cost model, with nothing built or checked."""
    for heat in heats:
        with heat.attempt():
            heat.outcome = race.by_estimate(heat.rivals.site, heat.favourite, heat.rival)


def decide(heats: Sequence[Heat], built: build.Built, progress: Progress) -> None:
    """Kernels compile while later ones are generated, and while earlier ones race."""
    races = []
    with build.unbundled():
        for heat in progress.over(heats, "generating"):
            with heat.attempt():
                site, best, rival = heat.rivals.site, heat.favourite, heat.rival
                heat.outcome = race.foregone(site, best, rival)
                if heat.outcome is None:
                    key = store.key(site, heat.rivals.of(best), rival.recipe)
                    heat.outcome = store.recall(key, heat.choices)
                if heat.outcome is None:
                    contest = Race(heat.rivals, heat.choices, rival)
                    with unset_fake_temporarily():
                        built.start(contest.sources)
                    races.append((heat, key, contest))
        with unset_fake_temporarily(), torch.no_grad():
            for heat, key, contest in progress.over(races, "racing"):
                with heat.attempt(), torch.cuda.device(heat.rivals.site.node.get_device()):
                    heat.outcome = contest.run(built)
                    store.remember(key, heat.outcome)
