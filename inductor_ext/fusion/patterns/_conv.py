"""What the fusion patterns for convolutions ask about a fusion group."""

from inductor_ext.templates.conv import Problem

from ..group import FusionGroup


def single(group: FusionGroup) -> Problem | None:
    """The group's problem, if that is one convolution with no prologue and an elementwise epilogue."""
    problem = group.problem
    if type(problem) is Problem and not (group.members or group.producer) and group.epilogue.elementwise:
        return problem
    return None
