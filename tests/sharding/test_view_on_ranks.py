"""The view on two real gloo ranks. Each check runs in both processes."""

import torch
import torch.distributed as dist
from torch import nn

from emapytree import compat

from helpers import copied, net, same, shift, started
from layers import X
from ranks import launch


def mean_over_ranks(tensor):
    dist.all_reduce(tensor.data)
    tensor.data /= 2


def scatter_zeros(tensor):
    dist.scatter(tensor, [torch.zeros_like(tensor)] * 2 if dist.get_rank() == 0 else None)


COLLECTIVES = [
    mean_over_ranks,
    lambda tensor: dist.all_reduce(tensor=tensor, async_op=True).wait(),
    lambda tensor: dist.broadcast(tensor.data, 0),
    lambda tensor: dist.all_gather([tensor, torch.empty_like(tensor)], torch.zeros_like(tensor)),
    lambda tensor: dist.recv(tensor, 0) if dist.get_rank() else dist.send(torch.zeros_like(tensor), 1),
    scatter_zeros,
    lambda tensor: dist.all_gather_into_tensor(tensor, torch.zeros_like(tensor).chunk(2)[0]),
    lambda tensor: dist.all_to_all_single(tensor, torch.zeros_like(tensor)),
]


def floats(model):
    found = dict(model.named_parameters()) | dict(model.named_buffers())
    return {path: tensor for path, tensor in found.items() if tensor.is_floating_point()}


def collectives(folder):
    for trainable_only in (False, True):
        for index, collective in enumerate(COLLECTIVES):
            torch.manual_seed(dist.get_rank())
            model = net()
            model[0].requires_grad_(False)
            model.register_buffer("cache", torch.rand(4), persistent=False)
            ema = started(model, trainable_only=trainable_only)
            before = copied(floats(model))
            view, twin = ema.ema_model, ema.export().requires_grad_(False)
            for each in (view, twin):
                for tensor in floats(each).values():
                    collective(tensor)
            same(floats(view), floats(twin))
            assert all(map(torch.equal, floats(model).values(), before.values())), f"collective {index} wrote"


def a_collective_inside_a_swap(folder):
    model = net()
    model[0].requires_grad_(False)
    ema, before = started(model, trainable_only=True), copied(model)
    with ema.swapped():
        dist.all_reduce(model[0].weight.data)
    same(model, before)


def process_groups(folder):
    group = dist.new_group([0, 1])
    model = nn.SyncBatchNorm.convert_sync_batchnorm(net(), group).eval()
    model.options = {"groups": [dist.group.WORLD]}
    ema = started(model)
    shift(model)
    ema.update()
    with ema.swapped():
        expected = model(X)
    torch.testing.assert_close([ema(X), ema.export()(X)], [expected] * 2)
    for each in (ema.ema_model, ema.export(), compat.EMA(model).ema_model):
        assert each[1].process_group is group and each.options["groups"] == [dist.group.WORLD]
    dist.destroy_process_group(group)
    assert ema.export()[1].process_group is group


def test_collectives_spare_the_live_model_and_copies_share_its_process_groups(tmp_path):
    launch(2, tmp_path, "collectives", "a_collective_inside_a_swap", "process_groups", module=__name__)
