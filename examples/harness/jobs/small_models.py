"""Super-resolution, detection and recommendation, with float32 weights and NCHW as people load them."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .common import Options, Run, compiled, infer, size


class Dense(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(64 + 32 * i, 32 if i < 4 else 64, 3, 1, 1) for i in range(5))

    def forward(self, x: Tensor) -> Tensor:
        seen = [x, F.leaky_relu(self.convs[0](x), 0.2)]
        for conv in self.convs[1:4]:
            seen.append(F.leaky_relu(conv(torch.cat(seen, 1)), 0.2))
        return self.convs[4](torch.cat(seen, 1)) * 0.2 + x


class Skip(nn.Sequential):
    def __init__(self, scale: float, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.scale + x


def super_resolution() -> nn.Module:
    def conv(a: int, b: int) -> nn.Module:
        return nn.Conv2d(a, b, 3, 1, 1)

    body = Skip(1, *(Skip(0.2, Dense(), Dense(), Dense()) for _ in range(2)), conv(64, 64))
    return nn.Sequential(
        conv(3, 64),
        body,
        conv(64, 256),
        nn.PixelShuffle(2),
        nn.LeakyReLU(0.2),
        conv(64, 64),
        nn.LeakyReLU(0.2),
        conv(64, 3),
    ).eval()


def esrgan(options: Options) -> Run:
    return infer(
        compiled(super_resolution(), options), torch.rand(1, 3, size(512, 8), size(512, 8)), autocast=True
    )


def esrgan_second_size(options: Options) -> Run:
    return infer(
        compiled(super_resolution(), options),
        torch.rand(1, 3, size(384, 6), size(648, 10)),
        autocast=True,
        earlier=[torch.rand(1, 3, size(512, 8), size(512, 8))],
    )


def unit(a: int, b: int, taps: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(a, b, taps, stride, taps // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(b), nn.SiLU())


class Stage(nn.Module):
    def __init__(self, a: int, b: int, residual: bool) -> None:
        super().__init__()
        self.first, self.last, self.residual = unit(a, b), unit(3 * b // 2, b), residual
        self.branch = nn.Sequential(unit(b // 2, b // 2, 3), unit(b // 2, b // 2, 3))

    def forward(self, x: Tensor) -> Tensor:
        left, right = self.first(x).chunk(2, 1)
        more = self.branch(right)
        return self.last(torch.cat([left, right, right + more if self.residual else more], 1))


class Pyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = unit(width, width // 2), unit(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.first(x)]
        for _ in range(3):
            levels.append(F.max_pool2d(levels[-1], 5, 1, 2))
        return self.last(torch.cat(levels, 1))


class Detector(nn.Module):
    """Shaped like YOLOv8s: the backbone, the top-down neck and the finest head."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            unit(3, 32, 3, 2),
            unit(32, 64, 3, 2),
            Stage(64, 64, True),
            unit(64, 128, 3, 2),
            Stage(128, 128, True),
        )
        self.middle = nn.Sequential(unit(128, 256, 3, 2), Stage(256, 256, True))
        self.coarse = nn.Sequential(unit(256, 512, 3, 2), Pyramid(512))
        self.necks = nn.ModuleList([Stage(768, 256, False), Stage(384, 128, False)])
        self.heads = nn.ModuleList(
            nn.Sequential(unit(128, width, 3), nn.Conv2d(width, outputs, 1))
            for width, outputs in ((64, 64), (128, 80))
        )

    def forward(self, x: Tensor) -> Tensor:
        middle = self.middle(fine := self.fine(x))
        y = self.coarse(middle)
        for neck, skip in zip(self.necks, (middle, fine), strict=True):
            y = neck(torch.cat([F.interpolate(y, scale_factor=2.0), skip], 1))
        boxes, classes = torch.cat([head(y) for head in self.heads], 1).flatten(2).split((64, 80), 1)
        sides = (boxes.unflatten(1, (4, 16)).softmax(2) * torch.arange(16, device=x.device)[:, None]).sum(2)
        return torch.cat([sides, classes.sigmoid()], 1)


def yolo(options: Options) -> Run:
    return infer(
        compiled(Detector().eval(), options),
        torch.rand(size(16, 1), 3, size(640, 64), size(640, 64)),
        autocast=True,
    )


class Recommender(nn.Module):
    def __init__(self) -> None:
        def mlp(*widths: int) -> nn.Sequential:
            return nn.Sequential(
                *(layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU()))
            )

        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size(200000, 100), 128) for _ in range(26))
        self.bottom, self.top = mlp(13, 512, 256, 128), mlp(479, 1024, 1024, 512, 256, 1)[:-1]
        self.register_buffer("pairs", torch.tril_indices(27, 27, -1))

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        x = self.bottom(x)
        features = torch.stack([x] + [table(ids[i]) * 0.1 for i, table in enumerate(self.tables)], 1)
        return self.top(
            torch.cat([x, (features @ features.mT)[:, self.pairs[0], self.pairs[1]]], 1)
        ).sigmoid()


def dlrm_float32(options: Options) -> Run:
    rows = size(16384, 8)
    return infer(
        compiled(Recommender(), options), torch.rand(rows, 13), torch.randint(size(200000, 100), (26, rows))
    )


JOBS = (
    esrgan,
    esrgan_second_size,
    yolo,
    dlrm_float32,
)
