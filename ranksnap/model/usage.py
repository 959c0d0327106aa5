"""How much of the store each job takes up."""

from collections.abc import Iterable

from ranksnap.model.record import Record


class Use(Record):
    owner: str
    job: str | None = None
    """None for all the owner's jobs together."""
    checkpoints: int
    size: int
    """Of their images, before sharing and compression."""
    stored_bytes: int
    """What they added to the store, and what is left of the removed ones that they share with."""


class Usage(Record):
    jobs: tuple[Use, ...]
    owners: tuple[Use, ...]
    """The largest first."""
    complete: bool
    """False if the store did not say in time what is left of removed checkpoints, so that figures are low."""

    @classmethod
    def of(cls, jobs: Iterable[Use], *, complete: bool) -> "Usage":
        by_owner: dict[str, list[Use]] = {}
        for use in (jobs := tuple(jobs)):
            by_owner.setdefault(use.owner, []).append(use)
        owners = (
            Use(
                owner=owner,
                checkpoints=sum(use.checkpoints for use in uses),
                size=sum(use.size for use in uses),
                stored_bytes=sum(use.stored_bytes for use in uses),
            )
            for owner, uses in by_owner.items()
        )
        return cls(jobs=jobs, owners=tuple(sorted(owners, key=lambda u: -u.stored_bytes)), complete=complete)
