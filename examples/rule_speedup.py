"""Times resizing, the attention forms and `cat` on the programs of harness/rules.py, where they do worst.

python examples/rule_speedup.py --no-max-autotune
python examples/rule_speedup.py cat --no-max-autotune
"""

import functools
from collections.abc import Sequence

from harness import benchmark, rules


def main(arguments: Sequence[str] | None = None) -> None:
    parser = benchmark.parser(__doc__)
    parser.add_argument("rules", nargs="*", metavar="RULE", help=f"{', '.join(rules.CASES)} (default: all)")
    options = parser.parse_args(arguments)
    if unknown := set(options.rules) - set(rules.CASES):
        parser.error(f"{min(unknown)!r} is not one of {', '.join(rules.CASES)}")
    benchmark.require_gpu()
    cases = [(rule, name) for rule in options.rules or rules.CASES for name in rules.CASES[rule]]
    benchmark.run({": ".join(case): functools.partial(rules.workload, *case) for case in cases}, options)


if __name__ == "__main__":
    main()
