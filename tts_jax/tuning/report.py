"""What `diagnose` returns."""

import dataclasses
import textwrap
from typing import Any

from tts_jax.results import summary

OK, NOTE, WARNING, ALARM, SKIPPED = "ok", "note", "warning", "alarm", "skipped"
WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Check:
    """One finding, in words and in `values`. `exact` is false for a sampled estimate.

    `status` is "alarm" if the runs will not reach the solution, and "warning" if they may not, or
    not at the usual rate. A "note" is information only. The others are "ok" and "skipped".
    """

    status: str
    text: str
    exact: bool = False
    values: dict[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.values.update({name: float(value) for name, value in self.values.items()})


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """The `checks` by name, and the prediction: mean `metric` ≈ `constant` · k^`slope`.

    `min_steps` is the shortest study whose last decade shows that slope. Each of the three is None
    where there is no prediction.
    """

    checks: dict[str, Check]
    metric: str
    steps: int | None
    slope: float | None = None
    constant: float | None = None
    min_steps: float | None = None

    @property
    def alarms(self) -> list[str]:
        """The checks by which the runs will not reach the solution."""
        return [name for name, check in self.checks.items() if check.status == ALARM]

    @property
    def warnings(self) -> list[str]:
        """The checks by which they may not reach it, or not at the usual rate."""
        return [name for name, check in self.checks.items() if check.status == WARNING]

    @property
    def ok(self) -> bool:
        """Whether no check raised an alarm."""
        return not self.alarms

    @property
    def long_enough(self) -> bool:
        """Whether `steps` was given, and reaches `min_steps`."""
        return (
            self.steps is not None and self.min_steps is not None and self.steps >= self.min_steps
        )

    def to_dict(self) -> dict[str, Any]:
        """Return every field as plain numbers and text."""
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        rows = self._rows()
        margin = max(len(name) for name, _ in rows) + 2
        return "\n".join(
            textwrap.fill(
                text, WIDTH, initial_indent=name.ljust(margin), subsequent_indent=" " * margin
            )
            for name, text in rows
        )

    def _repr_html_(self) -> str:
        return summary.as_html(self._rows(), "Diagnosis")

    def _rows(self) -> list[tuple[str, str]]:
        found = {"alarms": self.alarms, "warnings": self.warnings}
        verdict = "; ".join(
            f"{kind}: {', '.join(x)}" if x else f"no {kind}" for kind, x in found.items()
        )
        rows = [("verdict", verdict)]
        for name, check in self.checks.items():
            status = check.status.upper() if check.status in (WARNING, ALARM) else check.status
            basis = "" if check.status == SKIPPED else " [exact]" if check.exact else " [sampled]"
            rows.append((f"{status:<8}{name}", check.text + basis))
        return rows
