"""What a CUDA graph asks of a network, without a GPU."""

from contextlib import nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from deft.models.model import Model
from deft.runtime import engine, graphs


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        assert all(x.is_meta or x.ndim == 0 for x in tensors), f"{function} touches the host"
        return result


def as_if_on_a_gpu(monkeypatch):
    """A graph is played by running the function again on the same buffers, into the same outputs.

    Holds for policies that are loaded from now on. Returns a list that grows with each recording.
    """

    def record(self, args):
        buffers = tree_map_only(torch.Tensor, torch.clone, args)
        outputs = self._function(*buffers)

        def replay():
            for kept, new in zip(tree_leaves(outputs), tree_leaves(self._function(*buffers)), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)

        recorded.append(self)
        return graphs.Recording(
            Mock(replay=replay), graphs._take_apart(buffers)[1], outputs, graphs._take_apart(args)[1]
        )

    def start(self, model, device):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "graph_pool_handle", Mock())
            begin(self, model, torch.device("cuda"))
        self.device = device
        pretending.append(model)

    begin, recorded, pretending = engine.Engine.__init__, [], []
    monkeypatch.setattr(engine.Engine, "__init__", start)
    monkeypatch.setattr(Model, "is_on_gpu", property(lambda self: self in pretending))
    monkeypatch.setattr(graphs.Replayed, "_record", record)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    return recorded
