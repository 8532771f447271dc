"""What the axes of a fit's batch mean."""

import dataclasses

from jaxlsq._input.labels import Names

# The roles that the last axes of a batch can have. Any axes before them are a plain stack.
SERIES, TARGETS = "groups or windows", "targets"


@dataclasses.dataclass(frozen=True)
class Kind:
    """What is static about a `Fit`."""

    intercept: bool
    multi_target: bool  # the last batch axis is the targets
    grouped: bool  # the axis before that is the groups
    compute_dtype: str
    rolling: bool = False  # the axis before the targets is the rows, each with the fit of its own window
    cov: str = "classical"
    names: Names = Names()  # noqa: RUF009
    consecutive: bool = True  # the windows are those of adjacent rows, in order, so a lag can count them

    @property
    def roles(self) -> tuple[str, ...]:
        return (SERIES,) * (self.grouped or self.rolling) + (TARGETS,) * self.multi_target

    def keeping(self, roles: tuple[str, ...]) -> Kind:
        """The kind of a batch in which only these roles are left."""
        kind = self
        if SERIES not in roles:
            kind = dataclasses.replace(kind, grouped=False, rolling=False, consecutive=True)
        if TARGETS not in roles:
            kind = dataclasses.replace(kind, multi_target=False, names=kind.names._replace(targets=None))
        return kind
