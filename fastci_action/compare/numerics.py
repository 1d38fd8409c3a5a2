"""Finds the first step whose gradients or updates differ from the base's beyond rounding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastci_action.compare.matching import Pair
from fastci_action.compare.model import Difference, Numerics
from fastci_action.evidence.training import Change, Sketch, Step

# What a sum in another order may do to a gradient, by the binary digits of the coarsest type.
_ROUNDING = {4: 0.4, 8: 0.06, 11: 0.01}
_ROUNDING_OF_FLOAT32 = 1e-4
_SMALL_SHARE = 0.05  # of all gradients' norm; a smaller gradient may be nothing but rounding
_GROWTH, _SENSITIVITY = 10, 30  # of a step's error from the last one's, and from the weights'
_HOPELESS = 0.5


class _Parting(NamedTuple):
    step: int
    rank: int
    difference: Difference


def compare_numerics(pairs: Sequence[Pair]) -> tuple[Numerics | None, Difference | None]:
    steps = [each for pair in pairs for each in pair.steps()]
    if not any(Change.unpacked(step.total).gradient.norm for each in steps for step in each):
        return None, None
    if all(base.hash == head.hash for base, head in steps):
        return "identical", None
    if partings := [found for pair in pairs if (found := _Walk(pair).first_parting())]:
        return "changed", min(partings, key=lambda each: each[:2]).difference
    is_whole = all(base.layout == head.layout for base, head in steps)
    return "rounding" if is_whole else "unmatched", None


class _Walk:
    """Rounding grows from step to step, and a fault jumps. So each step is allowed some multiple
    of the error that those before it have shown."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._rounding = _ROUNDING.get(
            min(pair.base.digits, pair.head.digits), _ROUNDING_OF_FLOAT32
        )
        self._error = self._drift = 0.0  # of gradients and of weights, as shares of their norms
        self._is_exact = True

    def first_parting(self) -> _Parting | None:
        last = 0
        for base, head in self._pair.steps():
            allowed = self._rounding + _GROWTH * self._error + _SENSITIVITY * self._drift
            if allowed > _HOPELESS or (base.number > last + 1 and not self._is_exact):
                return None
            if base.hash != head.hash and (found := self._compare(base, head, allowed, last)):
                return _Parting(base.number, self._pair.head.rank, found)
            self._is_exact &= base.hash == head.hash
            last = base.number
        return None

    def _compare(self, base: Step, head: Step, allowed: float, last: int) -> Difference | None:
        totals = Change.unpacked(base.total), Change.unpacked(head.total)
        matches = ((n, self._pair.parameters.get(n, -1)) for n in base.details)
        details = {
            ours: (Change.unpacked(base.details[theirs]), Change.unpacked(head.details[ours]))
            for theirs, ours in matches
            if ours in head.details
        }
        whole = max(each.gradient.norm for each in totals)
        if not math.isfinite(sum(each.gradient.norm for each in totals)):
            if math.isfinite(totals[0].gradient.norm):
                return self._difference(base, head, last, "Gradients are not finite", None)
            self._drift = math.inf
            return None
        errors = {
            index: _error(was.gradient, now.gradient, _SMALL_SHARE * whole)
            for index, (was, now) in details.items()
        }
        is_alike = base.layout == head.layout
        error = _error(totals[0].gradient, totals[1].gradient) if is_alike else 0
        worst = max(errors, key=errors.__getitem__, default=None)
        if error > allowed or (worst is not None and errors[worst] > allowed):
            was, now = (each.gradient for each in totals)
            subject = "Gradients"
            if worst is not None and not (error > allowed and _factor(was, now, allowed)):
                was, now = (each.gradient for each in details[worst])
                subject = f"The gradients of {self._pair.name_of(worst)}"
            return self._difference(base, head, last, *_how(subject, was, now, allowed))
        self._error = max(self._error, error, *errors.values())
        significant = {
            index: each
            for index, each in details.items()
            if each[0].gradient.norm >= _SMALL_SHARE * whole
        }
        if found := self._in_updates(base, head, last, totals if is_alike else None, significant):
            return found
        for theirs, ours in [totals] if is_alike else details.values():
            self._drift += theirs.update.distance(ours.update) / (totals[0].weight or 1)
        return None

    def _in_updates(
        self,
        base: Step,
        head: Step,
        last: int,
        totals: tuple[Change, Change] | None,
        details: dict[int, tuple[Change, Change]],
    ) -> Difference | None:
        """Adam makes a full step of a gradient that is only rounding. So unless the gradients are
        the base's bit for bit, most of the large ones must agree that the step is another."""
        is_exact = self._is_exact and not self._error
        allowed = 1e-3 if is_exact else 0.05 + 4 * math.sqrt(self._error)
        grain = 2**-7 if base.has_narrow_weights or head.has_narrow_weights else 2**-21

        def differs(was: Change, now: Change) -> bool:
            size = max(was.update.norm, now.update.norm)
            return was.update.distance(now.update) > allowed * size + grain * was.weight

        moved = [index for index, each in details.items() if differs(*each)]
        if is_exact and totals and differs(*totals) and len(moved) in (0, len(details)):
            subject, changes = "Updates", totals
        elif moved and (is_exact or 2 * len(moved) > len(details)):
            subject, changes = f"The updates of {self._pair.name_of(moved[0])}", details[moved[0]]
        else:
            return None
        said, ratio = _how(subject, changes[0].update, changes[1].update, 0.02)
        sample = self._pair.course.last_samples[head.number]
        message = f"{said} {_when(head, last)}{self._on_rank()}. The gradients are the same."
        return Difference("numerics", sample.location, head.number, message, ratio)

    def _difference(
        self, base: Step, head: Step, last: int, said: str, ratio: float | None
    ) -> Difference:
        sample = self._pair.course.last_samples[head.number]
        message, location = f"{said} {_when(head, last)}{self._on_rank()}.", sample.location
        if base.loss is not None and head.loss is not None:
            if math.isclose(base.loss, head.loss, rel_tol=self._rounding):
                message += " The loss is the same."
            else:
                message += f" The loss is {head.loss:.4g}, against {base.loss:.4g}."
                location = sample.loss_location
        pairs = (
            (self._pair.base.parameters[a], self._pair.head.parameters[b])
            for a, b in self._pair.parameters.items()
        )
        if not last and any(was.start != now.start for was, now in pairs):
            message += " Training starts from other weights."
        if unmatched := len(self._pair.base.parameters) - len(self._pair.parameters):
            message += f" {unmatched:,} of the base's parameters could not be matched."
        return Difference("numerics", location, head.number, message, ratio)

    def _on_rank(self) -> str:
        return f" on rank {self._pair.head.rank}" * bool(self._pair.head.rank)


def _error(base: Sketch, head: Sketch, least: float = 0) -> float:
    return base.distance(head) / (max(base.norm, head.norm, least) or 1)


def _factor(base: Sketch, head: Sketch, allowed: float) -> float | None:
    """If the head's is just a multiple of the base's."""
    for factor in (sign * head.norm / base.norm for sign in (1, -1) if base.norm):
        scaled = Sketch(head.norm, tuple(factor * each for each in base.projections))
        if _error(scaled, head) <= allowed:
            return factor
    return None


def _how(subject: str, base: Sketch, head: Sketch, allowed: float) -> tuple[str, float | None]:
    if not head.norm or not base.norm:
        return f"{subject} are {'no longer ' * bool(head.norm)}zero", None if head.norm else 0
    if factor := _factor(base, head, allowed):
        digits = max(3, 2 - math.floor(math.log10(abs(factor - 1) or 1)))
        return f"{subject} are {factor:.{digits}g} times the base's", factor
    share = percent(base.distance(head) / base.norm)
    return f"{subject} differ from the base's by about {share}", head.norm / base.norm


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def _when(step: Step, last: int) -> str:
    if step.number == last + 1:
        return f"at step {step.number}"
    return f"at step {step.number}, and not at step {last}"
