"""Parts of models that none of the libraries has."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class _Residual(nn.Module):
    def __init__(self, ins: int, outs: int, embedding: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(32, ins), nn.SiLU(), nn.Conv2d(ins, outs, 3, padding=1))
        self.time = nn.Linear(embedding, outs)
        self.second = nn.Sequential(nn.GroupNorm(32, outs), nn.SiLU(), nn.Conv2d(outs, outs, 3, padding=1))
        self.skip = nn.Identity() if ins == outs else nn.Conv2d(ins, outs, 1)

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        y = self.first(x) + self.time(F.silu(time))[:, :, None, None]
        return self.skip(x) + self.second(y)


class UNetBlock(nn.Module):
    """A level on the way down a diffusion U-Net: two residual blocks with a time embedding, and a stride."""

    INPUT = (128, 64, 64)

    def __init__(self, outs: int = 256, embedding: int = 512) -> None:
        super().__init__()
        self.time = nn.Parameter(torch.randn(1, embedding))
        self.blocks = nn.ModuleList(_Residual(ins, outs, embedding) for ins in (self.INPUT[0], outs))
        self.down = nn.Conv2d(outs, outs, 3, stride=2, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            x = block(x, self.time.expand(len(x), -1))
        return self.down(x)


class MLP(nn.Module):
    """The feed-forward half of a ViT-B layer."""

    INPUT = (197, 768)

    def __init__(self, hidden: int = 3072) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(self.INPUT[1], hidden), nn.Linear(hidden, self.INPUT[1])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(F.gelu(self.up(x)))


class DirichletHead(nn.Module):
    """Evidential classification (Sensoy et al., 2018): the scores are the parameters of a Dirichlet.

    Gives each row's loss: the expected cross-entropy, plus a price on the evidence for wrong classes.
    """

    INPUT = (768,)

    def __init__(self, features: int = INPUT[0], classes: int = 1000) -> None:
        super().__init__()
        self.evidence = nn.Linear(features, classes)

    def forward(self, x: torch.Tensor, labels: torch.Tensor | None = None) -> torch.Tensor:
        """Without labels, the rows take the classes in turn."""
        classes = self.evidence.out_features
        labels = torch.arange(len(x), device=x.device) % classes if labels is None else labels
        right = labels[:, None] == torch.arange(classes, device=x.device)
        alpha = F.softplus(self.evidence(x)) + 1
        cross_entropy = alpha.sum(1).digamma() - alpha.digamma().where(right, 0).sum(1)
        wrong = alpha.where(~right, 1)
        total = wrong.sum(1)
        from_uniform = total.lgamma() - math.lgamma(classes) - wrong.lgamma().sum(1)
        from_uniform += ((wrong - 1) * (wrong.digamma() - total.digamma()[:, None])).sum(1)
        return cross_entropy + from_uniform / classes


BLOCKS = {"unet": UNetBlock, "mlp": MLP, "dirichlet": DirichletHead}
