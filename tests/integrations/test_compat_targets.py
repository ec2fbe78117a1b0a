"""The rows of docs/migration.md for reinforcement learning's target networks."""

import copy

from stable_baselines3.common.utils import get_parameters_by_name, polyak_update
from torchrl.data import OneHot
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from emapytree import EMAPytree

from helpers import close, net, shift

TAU = 0.2


def floats(weights):
    return {key: value for key, value in weights.items() if value.is_floating_point()}


def test_stable_baselines3s_polyak_update():
    model = net()
    target, ema = copy.deepcopy(model), EMAPytree(model, schedule=1 - TAU, rules={"*.running_*": "copy"})
    ema.reset()
    for _ in range(5):
        shift(model), ema.update()
        polyak_update(model.parameters(), target.parameters(), TAU)
        polyak_update(*(get_parameters_by_name(each, ["running_"]) for each in (model, target)), 1.0)
        close(floats(ema.weights()), floats(target.state_dict()))


def test_torchrls_soft_update():
    model = net()
    actor = QValueActor(model, in_keys=["observation"], spec=OneHot(2))
    loss = DQNLoss(actor, action_space="one-hot", delay_value=True)
    updater = SoftUpdate(loss, tau=TAU)
    ema = EMAPytree(actor, schedule=1 - TAU, rules={name: "keep" for name, _ in actor.named_buffers()})
    ema.reset()
    for _ in range(5):
        shift(model), ema.update(), updater.step()
        close(ema.weights(), loss.target_value_network_params.flatten_keys("."))
