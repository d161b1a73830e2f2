"""Four ranks save what is the same on them, what is not, and what only looks so."""

import random

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ckptd

from distributed.outcomes import outcome, restore, save


def _draw():
    return torch.rand(1).item(), random.random()


def own_state(folder):
    rank = dist.get_rank()
    torch.manual_seed(rank)
    random.seed(rank)
    state = {"rng": ckptd.RngState(), "tensor": torch.full((3,), rank), "seen": 10 * rank}
    save(folder / "own_state", state)
    expected = _draw()
    state |= {"tensor": torch.full((3,), -1), "seen": None}
    restore(folder / "own_state", state)
    return expected, _draw(), state["tensor"].tolist(), state["seen"]


def fewer_saved(folder):
    pair, state = dist.new_group([2, 3]), {"rank": dist.get_rank()}
    if dist.get_rank() >= 2:
        save(folder / "fewer_saved", state, process_group=pair)
    dist.barrier()
    return outcome(restore, folder / "fewer_saved", state), state["rank"]


def absent_parts(folder):
    def state(value):
        return [{"model": {"w": torch.full((4,), value)}}, None, {}, {"model": None}]

    save(folder / "absent_parts", state(7.0)[dist.get_rank()])
    live = state(0.0)[dist.get_rank()]
    return restore(folder / "absent_parts", live), live


def _ddp(seed, group=None, ignored=(), optimizer=torch.optim.AdamW):
    """After one step on this rank's own data."""
    torch.manual_seed(seed + dist.get_rank())
    layers = (torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
    model = torch.nn.Sequential(*layers)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(ignored))
    model = DistributedDataParallel(model, process_group=group)
    state = {"model": model, "optimizer": optimizer(list(model.parameters()))}
    _step(state)
    return state


def _step(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(5, 4)).square().sum().backward()
    state["optimizer"].step()


def _own_values(state):
    optimizer = getattr(state["optimizer"], "optim", state["optimizer"])
    moments = {f"moment {i}": each["exp_avg"] for i, each in enumerate(optimizer.state.values())}
    return {k: v.clone() for k, v in (state["model"].module.state_dict() | moments).items()}


def _round_trip(run, **options):
    saved, restored = _ddp(0, **options), _ddp(10, **options)
    save(run, saved)
    restore(run, restored)
    return _own_values(saved), _own_values(restored)


def _zero(parameters, group=None):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, group)


def _split(parameters):
    """Sharding by hand: each rank steps its share with a plain optimizer, and sends it round."""

    def send_round(*_):
        for number, parameter in enumerate(parameters):
            dist.broadcast(parameter.data, number % 4)

    optimizer = torch.optim.AdamW(parameters[dist.get_rank() :: 4])
    optimizer.register_step_post_hook(send_round)
    return optimizer


def partly_shared(folder):
    rank = dist.get_rank()
    pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    results = {
        "subgroups": _round_trip(folder / "subgroups", group=pair),
        "ignored": _round_trip(folder / "ignored", ignored=["2.weight"]),
        "zero": _round_trip(folder / "zero", optimizer=_zero),
        "split": _round_trip(folder / "split", optimizer=_split),
    }
    if rank < 2:
        state = _ddp(0, pair, optimizer=lambda parameters: _zero(parameters, pair))
        results["zero_on_two"] = outcome(restore, folder / "zero", state, process_group=pair)
    return results


class _OwnOptimizer(torch.optim.AdamW):
    """It might keep a share of the state on each rank, for all that ckptd knows."""


def drifted(folder):
    """Rank 2 is one ulp off, in one element of a weight or of a moment."""
    results = {}
    for name in ("weight", "moment", "own_optimizer", "optimizer_dict"):
        optimizer = _OwnOptimizer if name == "own_optimizer" else torch.optim.AdamW
        saved, restored = (_ddp(seed, optimizer=optimizer) for seed in (0, 10))
        weight = saved["model"].module[2].weight
        changed = saved["optimizer"].state[weight]["exp_avg"] if name == "moment" else weight.data
        changed.view(torch.int32)[1, 2] += dist.get_rank() == 2
        as_dict = {"optimizer": saved["optimizer"].state_dict()} if name == "optimizer_dict" else {}
        save(folder / f"drifted_{name}", saved | as_dict)
        result = outcome(restore, folder / f"drifted_{name}", restored)
        results[name] = (_own_values(saved), _own_values(restored), result)
    return results


SCENARIOS = (own_state, fewer_saved, absent_parts, partly_shared, drifted)
