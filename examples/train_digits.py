"""Trains small models on scikit-learn's digits, with stock's kernels and with ours, from several seeds.

Our loss must follow stock's from the same seed more closely than stock's seeds follow each other. Our kernels
are forced, since at these sizes tuning would leave many ops to stock. Needs scikit-learn, which holds the
data: Optical Recognition of Handwritten Digits (Alpaydin and Kaynak, UCI repository).

  python examples/train_digits.py cnn transformer evidential
"""

import argparse
import importlib
import sys
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from harness import benchmark
from harness.blocks import DirichletHead
from torch import Tensor, nn

import inductor_ext

_BATCH, _CLASSES, _WIDTH = 128, 10, 64
_WINDOW = 20  # steps whose losses are averaged


class Classifier(nn.Module):
    """Gives each image's loss."""

    def __init__(self, body: nn.Module, evidential: bool = False) -> None:
        super().__init__()
        self.body = body
        self.head = DirichletHead(_WIDTH, _CLASSES) if evidential else nn.Linear(_WIDTH, _CLASSES)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        features = self.body(images).mean((2, 3))
        if isinstance(self.head, DirichletHead):
            return self.head(features, labels)
        return F.cross_entropy(self.head(features), labels, reduction="none")


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches, self.positions = nn.Conv2d(1, _WIDTH, 2, 2), nn.Parameter(torch.randn(16, _WIDTH))
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, **options) for _ in range(2))
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(self.patches(images).flatten(2).mT + self.positions).mT.unflatten(2, (4, 4))


def cnn() -> nn.Module:
    def layer(ins: int, outs: int, side: int, stride: int = 1, groups: int = 1) -> nn.Module:
        conv = nn.Conv2d(ins, outs, side, stride, side // 2, groups=groups, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outs), nn.ReLU())

    return nn.Sequential(
        layer(1, 32, 3), layer(32, 32, 3, groups=32), layer(32, _WIDTH, 1), layer(_WIDTH, _WIDTH, 3, stride=2)
    )


MODELS: dict[str, Callable[[], nn.Module]] = {
    "cnn": lambda: Classifier(cnn()),
    "transformer": lambda: Classifier(Transformer()),
    "evidential": lambda: Classifier(cnn(), evidential=True),
}


def losses(name: str, mode: str, seeds: int, steps: int, images: Tensor, labels: Tensor) -> Tensor:
    """As (seed, window)."""
    torch.compiler.reset()
    model = MODELS[name]().to(images.device, memory_format=torch.channels_last)
    compiled, seen = torch.compile(model, dynamic=False), []
    with inductor_ext.config.patch(mode=mode):
        for seed in range(seeds):
            torch.manual_seed(seed)
            model.load_state_dict(MODELS[name]().state_dict())
            optimiser = torch.optim.AdamW(model.parameters(), 2e-3)
            for batch in torch.randint(len(images), (steps, _BATCH)).to(images.device):
                with torch.autocast(images.device.type, torch.bfloat16):
                    loss = compiled(images[batch], labels[batch]).mean()
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                seen.append(loss.detach())
    return torch.stack(seen).float().view(seeds, -1, _WINDOW).mean(2).cpu()


def straying(ours: Tensor, stock: Tensor) -> Tensor:
    """For each window, our greatest distance from stock, as a share of the spread between stock's seeds."""
    return (ours - stock).abs().amax(0) / (stock.amax(0) - stock.amin(0))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", choices=list(MODELS))
    parser.add_argument("--seeds", type=int, choices=range(2, 11), default=5, metavar="N", help="(default 5)")
    options = parser.parse_args(arguments)
    benchmark.require_gpu()
    digits = importlib.import_module("sklearn.datasets").load_digits()
    data = torch.tensor(digits.images[:, None] / 16).float().cuda(), torch.tensor(digits.target).cuda()
    strayed = []
    for name in options.models:
        stock = losses(name, "off", options.seeds, 200, *data)
        before = len(inductor_ext.report())
        ours, made = losses(name, "force", options.seeds, 200, *data), inductor_ext.report()[before:]
        print(f"{name}: {sum(decision.ours for decision in made)} of {len(made)} ops are ours")
        print(f"{'steps':>8}{'stock':>10}{'ours':>10}{'distance / spread':>20}")
        shares = straying(ours, stock)
        for i, row in enumerate(zip(stock.mean(0), ours.mean(0), shares, strict=True), 1):
            print("{:8}{:10.4f}{:10.4f}{:20.2f}".format(i * _WINDOW, *row), flush=True)
        strayed += [name] * (not (shares <= 1).all())
    if strayed:
        sys.exit(f"Our loss left the spread between stock's seeds on: {', '.join(strayed)}")


if __name__ == "__main__":
    main()
