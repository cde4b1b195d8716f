"""The hand-tuned ResNet that `speedup.py --cudnn-fused` compares us with."""

import functools

import pytest
import speedup
import torch
import torch.nn.functional as F
from harness import cudnn_resnet, models

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def cudnn(monkeypatch):
    def add_relu(x, weight, residual, alpha, bias, *geometry):
        return (F.conv2d(x, weight, bias, *geometry) + alpha * residual).relu()

    if DEVICE == "cpu":
        monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)
        monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *args: F.conv2d(*args).relu())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.no_grad():
        yield


@pytest.mark.parametrize("name", ["resnet18", "resnext50_32x4d"])
def test_the_folded_forms_compute_the_model_in_one_graph(name, cudnn):
    pytest.importorskip("torchvision")

    def make():
        work = models.workload(name, 1, 0, torch.float32, DEVICE)
        for norm in work.fn.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.running_mean.normal_(0, 0.1), norm.running_var.uniform_(1, 2)
        return work

    work = cudnn_resnet.with_rivals(make)
    assert len(work.rivals) == 2
    for rival in work.rivals.values():
        got = torch.compile(rival, backend="aot_eager", fullgraph=True)(*work.args)
        torch.testing.assert_close(got, work.fn(*work.args), atol=1e-4, rtol=1e-4)


def test_other_models_get_no_further_side():
    make = functools.partial(models.Run("blocks:mlp", 1).workload, device="cpu")
    assert not cudnn_resnet.with_rivals(make).rivals


def test_channels_first_is_refused(capsys):
    with pytest.raises(SystemExit):
        speedup.main(["blocks:mlp", "--cudnn-fused", "--channels-first"])
    assert "--cudnn-fused is for channels-last models" in capsys.readouterr().err
