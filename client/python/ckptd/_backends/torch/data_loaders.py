"""Data loaders: torchdata's, Accelerate's, and those that cannot say where they are."""

import base64
import copy
import itertools
import sys
from typing import Any

import torch

from ckptd._state.handlers import Handler
from ckptd.errors import warn

_REMEDY = (
    "use torchdata's StatefulDataLoader, or with Accelerate set "
    "DataLoaderConfiguration(use_stateful_dataloader=True)"
)
# These draw an epoch's order from a generator, and keep no record of it.
_FORGETFUL_SAMPLERS = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")
_DRAWN_AT_ONCE = 32  # indices, by a RandomSampler with replacement


def _base(loader: Any) -> Any:
    """The loader inside Accelerate's."""
    return vars(loader).get("base_dataloader", loader)


def _has_position(loader: Any) -> bool:
    return hasattr(_base(loader), "state_dict") and hasattr(_base(loader), "load_state_dict")


def _next_epoch(loader: Any) -> int:
    """Accelerate's count, as it is when the next batch is drawn."""
    active = getattr(getattr(loader, "gradient_state", None), "active_dataloader", None)
    at_last_batch = active is loader and getattr(loader, "end_of_dataloader", False)
    return int(loader.iteration) + bool(at_last_batch)


def _is_between_epochs(loader: Any) -> bool:
    """Only Accelerate's loaders can tell."""
    if (gradient_state := getattr(loader, "gradient_state", None)) is None:
        return False
    started = any(each is loader for each in gradient_state.dataloader_references)
    return not started or bool(loader.end_of_dataloader)


def _has_begun(loader: Any) -> bool:
    """Whether Accelerate's loader is within an epoch, or one from `skip_first_batches` for it."""
    sampler = _samplers(_base(loader))[-1]
    return any(
        each is not None and not each.end_of_dataloader and _samplers(_base(each))[-1] is sampler
        for each in loader.gradient_state.dataloader_references
    )


def _samplers(loader: Any) -> list[Any]:
    """From the one that the loader asks for indices to the one that chooses their order."""
    chain = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while True:
        inner = getattr(chain[-1], "batch_sampler", None)
        inner = getattr(chain[-1], "sampler", None) if inner is None else inner
        if inner is None or any(inner is outer for outer in chain):
            return chain
        chain.append(inner)


def _seedable_sampler(loader: Any) -> Any:
    """Accelerate's, whose order follows from its seed and its epoch."""
    sampler = _samplers(loader)[-1]
    return sampler if type(sampler).__name__ == "SeedableRandomSampler" else None


def _forgets_its_order(loader: Any) -> bool:
    chain = _samplers(loader)
    is_stateful = all(type(each).__module__.startswith("torchdata.") for each in chain)
    return type(chain[-1]).__name__ in _FORGETFUL_SAMPLERS and not is_stateful


def _bypasses_seedable_sampler(loader: Any) -> bool:
    """Accelerate starts a stateful loader's workers before it puts that sampler in place."""
    if (sampler := _seedable_sampler(_base(loader))) is None or not loader.num_workers:
        return False
    if sampler.generator is None:
        return True
    return not 0 <= sampler.generator.initial_seed() - sampler.initial_seed <= sampler.epoch


def _generators(loader: Any) -> dict[str, torch.Generator]:
    owners = {"loader": loader, "sampler": loader.sampler, "batch_sampler": _samplers(loader)[-1]}
    found = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
    return {name: item for name, item in found.items() if isinstance(item, torch.Generator)}


def _decoded(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)


def _set_generators(loader: Any, states: dict[str, str]) -> None:
    for name, generator in _generators(loader).items():
        if name in states:
            generator.set_state(_decoded(states[name]))


def _can_rewind(loader: Any) -> bool:
    """Whether its order comes from a generator of its own, which is all that records it."""
    return _forgets_its_order(loader) and "batch_sampler" in _generators(loader)


def _passes_through(sampler: Any, state: torch.Tensor) -> bool:
    """Draws an epoch's indices. Whether the sampler's generator has that state on the way."""
    indices = iter(sampler)
    count = _DRAWN_AT_ONCE if getattr(sampler, "replacement", False) else len(sampler)
    while list(itertools.islice(indices, count)):
        if torch.equal(sampler.generator.get_state(), state):
            return True
    return torch.equal(sampler.generator.get_state(), state)


def _rewind(loader: Any, metadata: dict[str, Any]) -> bool:
    """Set the sampler's generator to the start of the saved epoch, so that it repeats that order.

    The start is found by drawing the run's epochs again, up to the saved state. The run began from
    the generator's seed, or from where this process has left it.
    """
    sampler, saved = copy.copy(_samplers(loader)[-1]), metadata.get("generators", {})
    if not (metadata.get("begun") and _can_rewind(loader) and "batch_sampler" in saved):
        return False
    live, state = sampler.generator, _decoded(saved["batch_sampler"])
    sampler.generator = trial = torch.Generator(live.device)
    seeded = trial.manual_seed(trial.set_state(state).initial_seed()).get_state()
    for origin in (seeded, live.get_state()):
        trial.set_state(origin)
        for _ in range(
            metadata.get("epoch", 0) + 2
        ):  # Accelerate does not count a skipping loader's
            start = trial.get_state()
            if loader.generator is live:  # an iterator first draws a seed for its workers
                torch.empty((), dtype=torch.int64, device=live.device).random_(generator=trial)
            if _passes_through(sampler, state):
                _set_generators(loader, saved)
                live.set_state(start)
                return True
    return False


def _states_after_start(loader: Any, state: Any, metadata: dict[str, Any]) -> dict[str, str]:
    """Those to give a stateful loader's generators once it has made its iterator."""
    if _rewind(loader, {"begun": not state.get("_iterator_finished"), **metadata}):
        return {}
    if metadata.get("begun") and _can_rewind(loader):
        warn(
            "a data loader takes the rest of its epoch from another order, since other code also "
            "draws from its sampler's generator; give the sampler one of its own, or set "
            "DataLoaderConfiguration(use_seedable_sampler=True)"
        )
    return dict(metadata.get("generators", {}))


class _Restored(dict[str, Any]):
    """A position that a restore has given to Accelerate's loader, and that is right as it is."""


def _position(loader: Any) -> Any:
    """Older releases of Accelerate set a rank's own loader back by a batch for each other rank."""
    position = loader.state_dict()
    if isinstance(position, _Restored):
        return dict(position)
    shard = getattr(sys.modules.get("accelerate.data_loader"), "DataLoaderShard", None)
    if type(loader) is not shard or "adjust_state_dict_for_prefetch" in vars(type(loader)):
        return position
    if not any(each is loader for each in loader.gradient_state.dataloader_references):
        return position
    others = sys.modules["accelerate"].PartialState().num_processes - 1
    counts = position.keys() & {"_sampler_iter_yielded", "_num_yielded"}
    return position | {key: position[key] + others for key in counts}


class _Resumption:
    """Stands in for a loader's `_get_iterator`, once.

    Making an iterator draws a seed, which the unbroken run did not do in the middle of an epoch.
    That would shift dropout and the next epoch's order, so the generators are put back.
    """

    def __init__(self, loader: Any, states: dict[str, str]) -> None:
        self._loader = loader
        self._states = states

    def __call__(self) -> Any:
        del self._loader._get_iterator
        sampler = _seedable_sampler(self._loader)
        epoch = getattr(sampler, "epoch", None)
        with torch.random.fork_rng(devices=[]):
            iterator = self._loader._get_iterator()
        if sampler is not None:  # workers that prefetch past its end have moved it on
            sampler.set_epoch(epoch)
        _set_generators(self._loader, self._states)
        return iterator


class LoaderHandler(Handler):
    def state(self, target: Any) -> Any:
        return _position(target) if _has_position(target) else {}

    def template(self, target: Any) -> Any:
        """Asking a fresh loader for its state starts its workers and draws random numbers."""
        return None

    def warning(self, target: Any) -> str | None:
        if _is_between_epochs(target):
            return None
        if not _has_position(target):
            return (
                "is a data loader whose position cannot be saved, so a resumed run starts its "
                f"epoch again; {_REMEDY}"
            )
        is_rewound = _base(target) is not target and _can_rewind(_base(target))
        if _forgets_its_order(_base(target)) and not is_rewound:
            return (
                "is a data loader whose sampler cannot repeat its order, so a resumed run takes "
                "the rest of its epoch from another one; give torchdata's loader shuffle=True, "
                "or with Accelerate set DataLoaderConfiguration(use_seedable_sampler=True)"
            )
        if _bypasses_seedable_sampler(target):
            return (
                "is a data loader whose first epoch has an order that cannot be repeated; call its "
                "load_state_dict({}) right after accelerator.prepare"
            )
        return None

    def metadata(self, target: Any) -> dict[str, Any]:
        metadata: dict[str, Any] = {"position": _has_position(target)}
        if _base(target) is not target and hasattr(target, "iteration"):
            metadata["epoch"] = _next_epoch(target)
            metadata["begun"] = _has_begun(target)
        if (sampler := _seedable_sampler(_base(target))) is not None:
            metadata["seed"] = str(sampler.initial_seed)  # may be too large for a JSON number
        metadata["generators"] = {
            name: base64.b64encode(bytes(generator.get_state().tolist())).decode()
            for name, generator in _generators(_base(target)).items()
        }
        return metadata

    def load(self, target: Any, state: Any, metadata: dict[str, Any]) -> None:
        base, saved_position = _base(target), metadata.get("position", True)
        if base is not target and "epoch" in metadata:
            target.iteration = metadata["epoch"]
        if "seed" in metadata and (sampler := _seedable_sampler(base)) is not None:
            sampler.initial_seed = int(metadata["seed"])
            if "epoch" in metadata:  # older releases of Accelerate do not, on several ranks
                sampler.set_epoch(metadata["epoch"])
        if saved_position != _has_position(target):
            why = f"this one cannot take it; {_REMEDY}" if saved_position else "none was saved"
            warn(f"a data loader's position was not restored, since {why}")
        elif saved_position:
            target.load_state_dict(state)
            if base is not target:
                target.dl_state_dict = _Restored(state)  # what it reports until its next batch
            if getattr(base, "next_iter_state", None) is not None:
                base._get_iterator = _Resumption(base, _states_after_start(base, state, metadata))
        elif not _rewind(base, metadata):  # or it would repeat the orders of the run's first epochs
            _set_generators(base, metadata.get("generators", {}))
