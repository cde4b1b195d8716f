"""Makes Triton's interpreter fail on a load or a store outside the tensors that the kernel was given."""

import contextlib
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder


@contextlib.contextmanager
def checked():
    """The interpreter uses raw addresses. A stray load would go unseen, and a store would spoil the heap."""
    spans = []

    def note_arguments(executor, *args, stock=GridExecutor._init_args_hst):
        on_the_host = stock(executor, *args)
        given = (getattr(it, "base", it) for it in tree_leaves(on_the_host))
        memories = [it.untyped_storage() for it in given if isinstance(it, torch.Tensor)]
        spans[:] = [(it.data_ptr(), it.data_ptr() + it.nbytes()) for it in memories]
        return on_the_host

    def check(access, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not addresses.size:
            return
        least, most = addresses.min(), addresses.max()
        if any(start <= least and most < end for start, end in spans):
            return
        inside = np.any([(start <= addresses) & (addresses < end) for start, end in spans], axis=0)
        assert inside.all(), f"a {access} of {np.sum(~inside)} elements lies outside every argument"

    def load(builder, pointers, mask, *args, stock=InterpreterBuilder.create_masked_load, **options):
        check("load", pointers, mask)
        return stock(builder, pointers, mask, *args, **options)

    def store(builder, pointers, value, mask, *args, stock=InterpreterBuilder.create_masked_store, **options):
        check("store", pointers, mask)
        return stock(builder, pointers, value, mask, *args, **options)

    with (
        mock.patch.object(GridExecutor, "_init_args_hst", note_arguments),
        mock.patch.multiple(InterpreterBuilder, create_masked_load=load, create_masked_store=store),
    ):
        yield
