"""save_total_limit: which of the lineage's checkpoints count, and the removal of the others."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from ckptd._api import run_folders
from ckptd._api.adapter_api import AdapterCheckpointer
from ckptd._api.history import Checkpoint
from ckptd._api.ticket import Ticket

_ALL = 10**9


def folder_name(step: int) -> str:
    return f"checkpoint-{step}"


@dataclass
class _Step:
    earlier: list[Checkpoint] = field(default_factory=list)  # that earlier jobs saved
    saves: list[Ticket] = field(default_factory=list)
    removal: Ticket | None = None

    def folders(self, step: int) -> set[str]:
        own = {folder_name(step) for save in self.saves if save.state == "durable"}
        return own | {os.path.basename(each.path) for each in self.earlier}

    def is_being_saved(self) -> bool:
        return any(save.state in ("accepted", "staged") for save in self.saves)

    def is_being_removed(self) -> bool:
        return self.removal is not None and self.removal.state != "failed"


class Rotation:
    """Only rank 0 uses it. The core removes once the saves so far are durable, unless one fails."""

    def __init__(self, directory: str, checkpointer: AdapterCheckpointer) -> None:
        self._directory = directory
        self._checkpointer = checkpointer
        self._steps: dict[int, _Step] = {}  # oldest first
        self._knows_lineage = False

    def continue_from(self, restored: Checkpoint, newer_are_damaged: bool) -> None:
        """Count the checkpoints of its lineage. Those that proved damaged go first."""
        listed = run_folders.members(self._directory)
        listed.sort(key=lambda each: not newer_are_damaged or each.commit <= restored.commit)
        self._count_earlier(listed, restored.lineage)

    def _count_earlier(self, listed: list[Checkpoint], lineage: int) -> None:
        earlier: dict[int, _Step] = {}
        for each in listed:
            if each.lineage == lineage and each.step not in self._steps:
                entry = earlier[each.step] = earlier.pop(each.step, _Step())
                entry.earlier.append(each)
        self._steps = earlier | self._steps
        self._knows_lineage = True

    def _learn_lineage(self) -> None:
        """If the job restored no member, its first durable save shows which lineage it is in."""
        saves = (save for entry in self._steps.values() for save in entry.saves)
        if self._knows_lineage or not any(save.state == "durable" for save in saves):
            return
        if listed := run_folders.members(self._directory):
            self._count_earlier(listed, listed[-1].lineage)

    def note_save(self, step: int, save: Ticket, name_was_taken: bool) -> None:
        """As in the stock Trainer, it replaces an earlier save of that step."""
        if name_was_taken or step in self._steps:
            self._checkpointer.remove_displaced(folder_name(step))
        entry = self._steps.pop(step, _Step())
        self._steps[step] = _Step() if entry.is_being_removed() else entry
        self._steps[step].saves.append(save)

    def is_removing(self, step: int) -> bool:
        removal = self._steps.get(step, _Step()).removal
        return removal is not None and removal.state in ("accepted", "staged")

    def rotate(self, limit: int, best_step: int | None, in_use: set[int | None]) -> None:
        """As in the stock Trainer, the newest and the best stay whatever the limit.

        The steps `in_use` are left for a later call.
        """
        steps = self._counted()
        spare = [step for step in steps[:-1] if step != best_step]
        self._remove([step for step in spare[: max(len(steps) - limit, 0)] if step not in in_use])

    def keep_only(self, best_step: int | None) -> None:
        if best_step in (steps := self._counted()):
            self._remove([step for step in steps if step != best_step])

    def _counted(self) -> list[int]:
        """The steps that are under way, or still lie in the run, oldest first."""
        self._learn_lineage()
        self._steps = {
            step: entry
            for step, entry in self._steps.items()
            if entry.removal is None or entry.removal.state != "durable"
        }
        under_way = {step for step, entry in self._steps.items() if entry.is_being_saved()}
        present = set(os.listdir(self._directory))
        return [
            step
            for step, entry in self._steps.items()
            if not entry.is_being_removed() and (step in under_way or entry.folders(step) & present)
        ]

    def _links(self) -> list[tuple[str, str]]:
        """Each link in the run, and the child of the run that it leads to or into.

        The core heeds those in the folders beside the checkpoints, unless they go by a label that
        has been removed. So these are sought only while a checkpoint has its save's label.
        """
        top = Path(os.path.realpath(self._directory))
        with os.scandir(top) as children:
            links = [Path(child) for child in children if child.is_symlink()]
        earlier = (each for entry in self._steps.values() for each in entry.earlier)
        if any(set(each.labels) & set(each.saved_names) for each in earlier):
            links += [path for path in top.glob("[!.]*/*") if path.is_symlink()]
        targets = {str(link.relative_to(top)): Path(os.path.realpath(link)) for link in links}
        inside = {name: to for name, to in targets.items() if top in to.parents}
        return [(name, to.relative_to(top).parts[0]) for name, to in inside.items()]

    def _remove(self, steps: list[int]) -> None:
        """A link keeps its checkpoint, unless the save itself has made it.

        The name goes first, since it can always go. The last checkpoint without NaN then stays.
        """
        links = self._links() if steps else []
        for step in steps:
            entry = self._steps[step]
            own = {folder_name(step)} if entry.saves else set()
            saved_names = own.union(*(each.saved_names for each in entry.earlier))
            folders = own | entry.folders(step)
            keepers = {name for name, target in links if target in folders}
            if not keepers <= saved_names:
                continue
            for name in keepers | (folders & saved_names):
                self._checkpointer.release(name, keep_last=_ALL)
            for name in saved_names:
                entry.removal = self._checkpointer.remove_displaced(name)
            if not saved_names:
                entry.removal = self._checkpointer.remove(step)
