"""Diffusion: a U-Net, a transformer, and the decoders of images and video."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from .common import HALF, Options, Run, compiled, infer, size


def rand(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).to(dtype)


def sdxl(options: Options) -> Run:
    library = importlib.import_module("diffusers")
    model = library.UNet2DConditionModel(
        block_out_channels=size((320, 640, 1280), (32, 64, 64)),
        layers_per_block=1,
        attention_head_dim=size((5, 10, 20), (1, 2, 2)),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    return infer(
        compiled(model.eval().to(HALF, memory_format=torch.channels_last), options),
        rand(HALF, 2, 4, size(128, 8), size(128, 8)),
        torch.tensor(500),
        rand(HALF, 2, 77, 2048),
        added_cond_kwargs={"text_embeds": rand(HALF, 2, 1280), "time_ids": rand(HALF, 2, 6)},
        return_dict=False,
    )


def decoder() -> Any:
    library = importlib.import_module("diffusers")
    return (
        library.AutoencoderKL(
            block_out_channels=size((128, 256, 512, 512), (32,) * 4),
            layers_per_block=2,
            latent_channels=16,
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
        )
        .decoder.eval()
        .bfloat16()
    )


def vae(options: Options) -> Run:
    return infer(
        compiled(decoder().to(memory_format=torch.channels_last), options),
        rand(torch.bfloat16, 1, 16, size(128, 4), size(128, 4)),
    )


def vae_second_size(options: Options) -> Run:
    return infer(
        compiled(decoder(), options),
        rand(torch.bfloat16, 1, 16, size(104, 5), size(152, 6)),
        earlier=[rand(torch.bfloat16, 1, 16, size(64, 4), size(64, 4))],
    )


def vae_static_size(options: Options) -> Run:
    """The work of `vae_second_size` with no first size, so that its sizes stay static."""
    return infer(compiled(decoder(), options), rand(torch.bfloat16, 1, 16, size(104, 5), size(152, 6)))


def flux(options: Options) -> Run:
    library = importlib.import_module("diffusers")
    model = (
        library.FluxTransformer2DModel(
            num_layers=1, num_single_layers=2, guidance_embeds=True, num_attention_heads=size(24, 2)
        )
        .eval()
        .bfloat16()
    )
    side, text, dtype = size(64, 4), size(512, 8), torch.bfloat16
    places = torch.stack(
        [torch.zeros(side**2), torch.arange(side**2) // side, torch.arange(side**2) % side], 1
    ).to(dtype)
    return infer(
        compiled(model, options),
        rand(dtype, 1, side**2, 64),
        rand(dtype, 1, text, 4096),
        rand(dtype, 1, 768),
        torch.tensor([0.5], dtype=dtype),
        places,
        torch.zeros(text, 3, dtype=dtype),
        torch.tensor([3.5]),
        return_dict=False,
    )


def wan(options: Options) -> Run:
    """Two blocks at the last level of a video decoder, laid out as they are loaded."""
    library = importlib.import_module("diffusers.models.autoencoders.autoencoder_kl_wan")
    model = (
        nn.Sequential(library.WanResidualBlock(96, 96), library.WanResidualBlock(96, 96)).eval().bfloat16()
    )
    return infer(compiled(model, options), rand(torch.bfloat16, 1, 96, 4, size(480, 8), size(832, 8)))


JOBS = (
    sdxl,
    vae,
    vae_second_size,
    vae_static_size,
    flux,
    wan,
)
