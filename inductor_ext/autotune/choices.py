"""The choices for a site, best first by the cost model."""

import dataclasses
import math
import re
import types
from collections.abc import Callable
from typing import Any

from torch._inductor import ir
from torch._inductor.select_algorithm import TritonTemplateCaller

from inductor_ext import _target, config
from inductor_ext._failure import Refusal
from inductor_ext.codegen.template_kernel import TemplateKernel
from inductor_ext.fusion.group import Site
from inductor_ext.problem.partial_sums import fewest_slots
from inductor_ext.templates.base import Config
from inductor_ext.templates.heuristics import prologue as prologue_cost

_MODEL_ERROR = 1.5  # a strategy's best is worth timing while its estimate is within this factor of the best


class Choice(TritonTemplateCaller):
    """One config at one site, with the site's epilogue inside."""

    kernel_class: Callable[..., TemplateKernel] = TemplateKernel

    def __init__(self, site: Site, strategy: str, config: Config, with_prologue: bool = False) -> None:
        # All that the base class reads of its benchmark request. We time the kernel with its epilogue.
        launch = types.SimpleNamespace(num_stages=config.stages, num_warps=config.warps)
        super().__init__(
            config.name, site.buffer.inputs, site.buffer.layout, self._kernel, config.name, launch
        )
        self.site, self.strategy, self.config, self.with_prologue = site, strategy, config, with_prologue

    def _kernel(self, output: ir.Buffer, hint_override: Any = None) -> tuple[TemplateKernel, Any]:
        site, prologue = self.site, self.site.prologue if self.with_prologue else None
        kernel = self.kernel_class(
            site.problem, site.epilogue, self.config, self.input_nodes, output, prologue
        )
        return kernel, kernel.render_config

    def __str__(self) -> str:
        return self.name


def _suits(config: Config, site: Site) -> bool:
    if site.epilogue.windows and "cols" in config.masks:
        return False  # its tiles start wherever a group does
    return site.epilogue.suits(config.constants["BLOCK_N"])


def _choices(site: Site, strategy: str, config: Config) -> list[Choice]:
    """The config as it is, and with the site's prologue inside if it can take that."""
    if site.rewrites:
        config = dataclasses.replace(config, name=f"{config.name} with {', '.join(site.rewrites)}")
    raced_or_forced = _target.may_time() or _target.forced()
    if not (
        site.prologue
        and config.takes_prologue
        and (raced_or_forced or prologue_cost.surely_saves(site.prologue, config, site.problem.output))
    ):
        return [Choice(site, strategy, config)]
    cycles = config.cycles - prologue_cost.saving(
        site.prologue, config, site.problem.output, site.problem.device
    )
    fused = dataclasses.replace(config, name=f"{config.name} with prologue", cycles=max(cycles, 1))
    return [Choice(site, strategy, config), Choice(site, f"{strategy} with prologue", fused, True)]


def _shortlist_length(site: Site) -> int | None:
    """Where nothing is timed, the later ones stand in for one that fails. Dynamic sizes have several."""
    return None if config.effort == "full" else 4 if site.dynamic else 6


def rank(site: Site) -> tuple[list[Choice], dict[str, str]]:
    """The choices that the effort allows, and each strategy's reason if it offers none."""
    choices, refusals = [], {}
    for strategy in site.entry.strategies:
        try:
            offered = strategy.configs(site.problem, site.epilogue)
            if not offered:
                raise Refusal("no tile fits in shared memory")
            # Tiles that are cut down to a small problem can come out the same.
            offered = list({c.name: c for c in offered}.values())
            offered = [c for c in offered if _suits(c, site)]
            if not offered:
                raise Refusal("its tiles straddle the columns at which the result is split")
            if sums := [*site.epilogue.sums, *filter(None, [site.problem.operand_sum])]:
                offered = [c for c in offered if 0 < c.slots <= fewest_slots(sums)]
                if not offered:
                    raise Refusal("it cannot make the sums, or not in so few slots")
            choices += [choice for c in offered for choice in _choices(site, strategy.NAME, c)]
        except Refusal as refusal:
            refusals[strategy.NAME] = str(refusal)
    choices = [choice for choice in choices if re.search(config._only, choice.name)]
    choices.sort(key=lambda choice: choice.config.cycles)
    leaders: dict[str, Choice] = {}
    # A prologue's saving is the least certain part of an estimate, so it sets no standard.
    standard = next((choice.config.cycles for choice in choices if not choice.with_prologue), math.inf)
    for choice in choices:
        if choice.config.cycles <= _MODEL_ERROR * standard:
            leaders.setdefault(choice.strategy, choice)
    shortlist = list(dict.fromkeys([*leaders.values(), *choices]))[: _shortlist_length(site)]
    return [choice for choice in choices if choice in shortlist], refusals
