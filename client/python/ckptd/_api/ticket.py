"""What a save returns."""

from ckptd._session.session import Run, Save, State


class Ticket:
    """One save or removal. `step` is None for the removal of a label, and for a file."""

    def __init__(
        self, owner: object, run: Run, save: Save, step: int | None, path: str | None = None
    ) -> None:
        self.step = step
        self._owner = owner  # whose collection would close the run
        self._run = run
        self._save = save
        self._subject = path or ("a label" if step is None else f"step {step}")

    @property
    def state(self) -> State:
        """One of "accepted", "staged", "durable", "failed", "superseded" and "skipped"."""
        return self._run.state(self._save)

    def wait(self) -> None:
        """Return once the save is durable, superseded or skipped, or raise its failure.

        A save with `persist=False` that is still the newest is written out.
        """
        self._run.wait(self._save)

    def __repr__(self) -> str:
        return f"<ckptd.Ticket for {self._subject}>"
