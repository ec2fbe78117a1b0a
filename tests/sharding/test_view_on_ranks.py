"""The view on two real gloo ranks. Each check runs in both processes."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from emapytree import compat

from helpers import copied, net, same, shift, started
from layers import X
from ranks import launch

pytestmark = pytest.mark.slow


def mean_over_ranks(tensor):
    dist.all_reduce(tensor.data)
    tensor.data /= 2


def floats(model):
    found = dict(model.named_parameters()) | dict(model.named_buffers())
    return {path: tensor for path, tensor in found.items() if tensor.is_floating_point()}


def averaging_the_view_over_ranks(folder):
    torch.manual_seed(dist.get_rank())
    model = net()
    model.register_buffer("cache", torch.rand(4), persistent=False)
    ema, before = started(model), copied(floats(model))
    view, twin = ema.ema_model, ema.export().requires_grad_(False)
    for each in (view, twin):
        for tensor in floats(each).values():
            mean_over_ranks(tensor)
    same(floats(view), floats(twin))
    same(floats(model), before)


def averaging_inside_a_swap(folder):
    torch.manual_seed(dist.get_rank())
    model = net()
    ema, before = started(model), copied(model)
    with ema.swapped():
        mean_over_ranks(model[0].weight)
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
    launch(2, tmp_path, "averaging_the_view_over_ranks", "averaging_inside_a_swap", "process_groups", module=__name__)
