"""How the report describes a node of an FX graph: its op, its sizes, and its place in the model."""

import re
from pathlib import Path

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH = Path(torch.__file__).parent


def op(node: Node) -> str:
    """The op as the model called it, where the node is a part of its decomposition."""
    target = node.meta.get("original_aten") or node.target
    return getattr(getattr(target, "overloadpacket", target), "__name__", str(target))


def result(node: Node) -> str:
    """The sizes and the dtype of the first tensor that it makes."""
    values = tree_leaves(node.meta.get("val", node.meta.get("example_value")))
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return "".join(
        f"{'x'.join(map(str, x.shape))} {str(x.dtype).removeprefix('torch.')}" for x in tensors[:1]
    )


def source(node: Node | None) -> str:
    """The module, and the innermost line outside PyTorch."""
    meta = getattr(node, "meta", {})
    modules = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}
    paths = [re.sub(r"^[LG]\['\w+'\]\.?|_modules\['|'\]", "", path) for path, _ in modules.values()]
    frames = [(Path(file), line) for file, line in _FRAME.findall(meta.get("stack_trace") or "")]
    lines = [f"{file.name}:{line}" for file, line in frames if not file.is_relative_to(_TORCH)]
    return " at ".join(filter(None, paths[-1:] + lines[-1:]))
