"""Public models by name, with random weights and random inputs. Nothing is downloaded."""

import argparse
import dataclasses
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from workload import Workload

Shape = tuple[int, ...]
#: A model, and either the shape of one input or the size of its vocabulary.
Built = tuple[torch.nn.Module, Shape | int]

HELP = "a model of torchvision, timm or transformers, or one of blocks.py, such as blocks:unet"

_LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
#: Models of transformers in other than their default size.
_SIZED = {"llama_8_layers": ("llama", {**_LLAMA_1B, "num_hidden_layers": 8})}


class Unknown(argparse.ArgumentTypeError):
    """No installed library has the model, or it takes an input that cannot be made up."""


def _torchvision(library: Any, name: str) -> Callable[[], Built] | None:
    if name not in library.models.list_models(library.models):
        return None
    side = getattr(library.models.get_model_weights(name).DEFAULT.transforms(), "crop_size", [224])[0]
    return lambda: (library.models.get_model(name), (3, side, side))


def _timm(library: Any, name: str) -> Callable[[], Built] | None:
    def build() -> Built:
        model = library.create_model(name)
        return model, model.pretrained_cfg["input_size"]

    return build if library.is_model(name) else None


def _transformers(library: Any, name: str) -> Callable[[], Built] | None:
    def build() -> Built:
        kind, sizes = _SIZED.get(name, (name, {}))
        config = library.AutoConfig.for_model(kind, use_cache=False, **sizes)
        model = library.AutoModel.from_config(config)
        if model.main_input_name == "pixel_values":
            return model, (config.num_channels, config.image_size, config.image_size)
        if model.main_input_name != "input_ids" or config.is_encoder_decoder:
            raise Unknown(f"{name} needs more than token ids or an image as its input")
        return model, config.vocab_size

    return build if name in library.CONFIG_MAPPING or name in _SIZED else None


def _blocks(library: Any, name: str) -> Callable[[], Built] | None:
    block = library.BLOCKS.get(name)
    return (lambda: (block(), block.INPUT)) if block else None


_LIBRARIES = {"torchvision": _torchvision, "timm": _timm, "transformers": _transformers, "blocks": _blocks}


def find(name: str) -> Callable[[], Built]:
    """`name` is "library:model", or just "model" for the first library that has it."""
    wanted, _, model = name.rpartition(":")
    if wanted and wanted not in _LIBRARIES:
        raise Unknown(f"the library must be one of {', '.join(_LIBRARIES)}, not {wanted!r}")
    tried = []
    for library in [wanted] if wanted else _LIBRARIES:
        try:
            module = importlib.import_module(library)
        except ModuleNotFoundError:
            tried.append(f"{library} (not installed)")
            continue
        if build := _LIBRARIES[library](module, model):
            return build
        tried.append(library)
    raise Unknown(f"no model is named {model!r} in {', '.join(tried)}")


def known(name: str) -> str:
    find(name)
    return name


def _needs_a_mask(model: torch.nn.Module) -> bool:
    """Given none, a compiled encoder broadcasts one along the keys, which rules out fused attention."""
    causal = any(getattr(module, "is_causal", False) for module in model.modules())
    return not causal and list(inspect.signature(model.forward).parameters)[1:2] == ["attention_mask"]


def for_training(work: Workload, dtype: torch.dtype) -> Workload:
    """From that of a float32 model. Nothing is dropped at random, so that all sides have equal gradients."""
    assert isinstance(work.fn, torch.nn.Module)
    work.fn.train().requires_grad_()
    for module in work.fn.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and (name == "p" or "drop" in name):
                setattr(module, name, 0.0)
    name = work.name.replace("float32", str(dtype).removeprefix("torch."))
    return dataclasses.replace(work, name=f"{name} training", autocast=dtype)


def workload(
    name: str, batch: int, tokens: int, dtype: torch.dtype, device: str = "cuda", channels_first: bool = False
) -> Workload:
    torch.manual_seed(0)
    model, takes = find(name)()
    model = model.eval().requires_grad_(False)
    # A head or a layer scale that starts at zero would hide every error before it.
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-3:
            parameter.normal_(0, 0.05)
    layout = torch.contiguous_format if channels_first else torch.channels_last
    model = model.to(device, dtype, memory_format=layout)
    if isinstance(takes, int):
        x = torch.randint(takes, (batch, tokens), device=device)
    else:
        x = torch.randn(batch, *takes, device=device).to(dtype)
        x = x.contiguous(memory_format=layout) if x.dim() == 4 else x
    masks = (torch.ones_like(x),) if isinstance(takes, int) and _needs_a_mask(model) else ()
    words = [name, "x".join(map(str, x.shape)), str(dtype).removeprefix("torch.")]
    return Workload(" ".join(words + ["channels first"] * channels_first), model, (x, *masks))
