"""Writes one run's figures into the README and the page of benchmarks, and draws their chart.

python examples/speedup.py --published --no-max-autotune --profile --json figures.json --resume
python examples/publish.py figures.json
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from harness import chart, published

ROOT = Path(__file__).parent.parent


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("figures", type=Path, help="the JSON of `speedup.py --published`")
    file = parser.parse_args(arguments).figures
    if not file.is_file():
        parser.error(f"{file} is not a file")
    run = json.loads(file.read_text())
    if faults := list(published.faults(run)):
        sys.exit("\n".join([f"{file} cannot be published, and no page was changed.", *faults]))
    run = published.trimmed(run)
    readme, benchmarks = ROOT / "README.md", ROOT / "docs/benchmarks.md"
    texts = {
        readme: published.readme(readme.read_text(), run),
        benchmarks: published.benchmarks(benchmarks.read_text(), run),
        ROOT / "docs/headline.json": json.dumps(run, indent=1) + "\n",
    }
    chart.draw(published.charted(run), ROOT / "docs/headline.svg")  # first, since it needs matplotlib
    for page, text in texts.items():
        page.write_text(text)
    print("The tables are written. Check the text round them, which is not generated.")


if __name__ == "__main__":
    main()
