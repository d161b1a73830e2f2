"""The choice of a handler for one of torch's objects."""

import torch
from torch.optim import Optimizer

from ckptd._backends.torch.data_loaders import LoaderHandler
from ckptd._backends.torch.modules.frozen_base import TrainableHandler
from ckptd._backends.torch.modules.handler import ModuleHandler
from ckptd._backends.torch.optim.optimizers import (
    OptimizerHandler,
    ZeroRedundancyHandler,
    zero_redundancy,
)
from ckptd._backends.torch.optim.schedulers import ScalerHandler, SchedulerHandler, scheduler_of
from ckptd._state.handlers import Handler
from ckptd._state.trainable import Trainable


def handler_for(value: object) -> Handler | None:
    if isinstance(value, torch.nn.Module):
        return ModuleHandler()
    if isinstance(value, Optimizer):
        return OptimizerHandler() if zero_redundancy(value) is None else ZeroRedundancyHandler()
    if isinstance(value, Trainable):
        return TrainableHandler()
    if isinstance(value, torch.utils.data.DataLoader):
        return LoaderHandler()
    if isinstance(value, torch.amp.GradScaler):
        return ScalerHandler()
    return None if scheduler_of(value) is None else SchedulerHandler()
