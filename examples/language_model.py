"""Checks a pretrained language model against eager, on text from Python's own reference manual.

The top token must be eager's wherever eager's margin is above its own rounding error, and the perplexity
within 0.1% of eager's. Needs transformers. With no GPU, set TRITON_INTERPRET=1 and ask for few tokens.

  python examples/language_model.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import contextlib
import copy
import dataclasses
import importlib
import sys
from collections.abc import Sequence
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from harness import agreement, benchmark

from inductor_ext import testing

_MOST_DRIFT = 1e-3


@dataclasses.dataclass(frozen=True)
class Agreement:
    top: agreement.Top
    perplexity: float
    eagers_perplexity: float

    @staticmethod
    def of(ours: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor, tokens: torch.Tensor) -> "Agreement":
        """From the logits of each side, as (batch, position, vocabulary)."""

        def perplexity(logits: torch.Tensor) -> float:
            return float(F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten()).exp())

        return Agreement(agreement.Top.of(ours, eager, exact), perplexity(ours), perplexity(eager))

    @property
    def drift(self) -> float:
        return abs(self.perplexity / self.eagers_perplexity - 1)

    @property
    def holds(self) -> bool:
        return not self.top.differing and self.drift <= _MOST_DRIFT


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="its name on the Hugging Face Hub, or its folder")
    parser.add_argument("--batch", type=benchmark.positive, default=16, help="(default 16)")
    parser.add_argument("--tokens", type=benchmark.positive, default=512, help="in each row (default 512)")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="float16")
    options = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    transformers = importlib.import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = tokenizer("\n".join(dict.fromkeys(topics.values())), verbose=False).input_ids
    if not 2 * options.batch <= (count := options.batch * options.tokens) <= len(text):
        parser.error(f"a row needs 2 tokens or more, and the text has {len(text)} in all")
    tokens = torch.tensor(text[:count], device=device).view(options.batch, -1)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    model = model.eval().to(device, getattr(torch, options.dtype))

    exact, eager = (fn(tokens, use_cache=False).logits for fn in (copy.deepcopy(model).float(), model))
    with testing.interpreter() if device == "cpu" else contextlib.nullcontext():
        ours = torch.compile(model)(tokens, use_cache=False).logits

    agreement.print_winners()
    found = Agreement.of(ours, eager, exact, tokens)
    print(f"{count} positions. {found.top}")
    print(
        f"Perplexity {found.perplexity:.4f}, eager's {found.eagers_perplexity:.4f}: {found.drift:.3%} apart."
    )
    if not found.holds:
        sys.exit("The compiled model does not agree with eager.")


if __name__ == "__main__":
    main()
