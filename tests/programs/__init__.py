"""Seeded whole programs round each rewrite and lowering, for `test_programs.py`."""

from . import attention, images, language, pointwise, products
from .drawing import Draw
from .surroundings import surround

FAMILIES = [
    *attention.FAMILIES,
    *images.FAMILIES,
    *language.FAMILIES,
    *pointwise.FAMILIES,
    *products.FAMILIES,
]


def program(seed, families=FAMILIES, wrap=surround):
    """The families take turns, so any run of seeds has all of them."""
    draw, family = Draw(seed), families[seed % len(families)]
    return wrap(draw, family(draw), family.__name__)
