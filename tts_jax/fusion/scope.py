"""The variables of one jaxpr, and for how long each piece of memory is needed."""

import collections
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from tts_jax.fusion.emitter import Emitter
from tts_jax.fusion.formulas import Formula
from tts_jax.fusion.memory import Memory
from tts_jax.fusion.operands import Operand, stored


class Scope:
    """`uses` lists the operands of each equation. The scope follows them one at a time."""

    def __init__(
        self,
        emit: Emitter,
        uses: Sequence[Sequence[Any]],
        outputs: Sequence[Any],
        homes: Sequence[Operand],
    ):
        self._emit, self._time = emit, 0
        self._last_use = {x: time for time, atoms in enumerate([*uses, outputs]) for x in atoms}
        self._readers = collections.Counter(x for atoms in uses for x in set(atoms))
        self._homes = {x: y for x, y in zip(outputs, homes, strict=False) if isinstance(y, Memory)}
        self._known: dict[Any, Operand | Formula] = {}
        self._pointers: dict[Any, set[str | None]] = {}  # what each live variable reads
        self._owned: dict[str | None, bool] = {}

    def bind(self, variables: Sequence[Any], operands: Sequence[Operand | Formula]) -> None:
        for variable, x in zip(variables, operands, strict=True):
            self._known[variable] = x
            if isinstance(x, Memory):
                self._pointers[variable] = {x.pointer}
                self._owned[x.pointer] = self._owned.get(x.pointer, False) or x.writable
            elif isinstance(x, Formula):
                self._pointers[variable] = {part.pointer for part in x.inputs}

    def advance(self, variables: Sequence[Any], results: Sequence[Operand | Formula]) -> None:
        """Take the results of an equation, and move to the next."""
        self.bind(variables, results)
        self._time += 1
        live = self._pointers.items()
        self._pointers = {x: y for x, y in live if self._last_use.get(x, -1) >= self._time}

    def read(self, variable: Any) -> Operand | Formula:
        if not isinstance(x := self._known[variable], Memory):
            return x
        later = [y for y in self._pointers if self._last_use.get(y, -1) > self._time]
        return replace(x, writable=self._owned[x.pointer] and not self._needs(later, x.pointer))

    def operands(self, variables: Sequence[Any]) -> list[Operand]:
        """Read variables, and compute those that are formulas."""
        self._store([x for x in variables if isinstance(self._known[x], Formula)], {})
        operands: list[Any] = list(map(self.read, variables))
        return operands

    def settle(self, everything: bool) -> None:
        """End a pass over the long arrays: store what a later pass would compute again.

        An output is stored too, as soon as it can go to its home.
        """
        formulas = {x: f for x in self._pointers if isinstance(f := self._known[x], Formula)}
        due = [
            x
            for x, f in formulas.items()
            if everything or (self._readers[x] > 1 and not f.is_cheap)
        ]
        chosen = due + [x for x in formulas if x in self._homes and x not in due]
        while True:
            same = {formulas[x] for x in chosen}
            others = [x for x in self._pointers if formulas.get(x) not in same]
            homes = {
                formulas[x]: home
                for x in chosen
                if (home := self._homes.get(x))
                and self._owned.get(home.pointer, home.writable)
                and not self._needs(others, home.pointer)
            }
            if (kept := [x for x in chosen if x in due or formulas[x] in homes]) == chosen:
                break
            chosen = kept
        self._store(chosen, homes)

    def _needs(self, variables: Collection[Any], pointer: str) -> bool:
        return any(pointer in self._pointers[x] for x in variables)

    def _store(self, variables: Sequence[Any], homes: dict[Formula, Memory]) -> None:
        formulas: list[Any] = list(dict.fromkeys(self._known[x] for x in variables))
        results = stored(self._emit, formulas, list(map(homes.get, formulas)))
        for formula, result in zip(formulas, results, strict=True):
            same = [x for x in self._pointers if self._known[x] is formula]
            self.bind(same, [result] * len(same))
