"""Telling the models of a sweep or k-fold, which train one after another, from modules that train together."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from nbgpudiag.measure.steps.called_modules import CalledModule
from nbgpudiag.measure.timing.turn_totals import TurnTotals
from nbgpudiag.record.model import Record, TrainedModel

# A new module begins a new model only after this many steps without one. Sooner, it is a GAN's other half, or one of
# the copies that meta-learning makes all the time.
MIN_MODEL_STEPS = 10
MAX_MODELS = 200  # bounds the record's size; later models are added to the last


@dataclass
class Turn:
    """The steps from one model's first until the next model's first."""

    model: int  # several turns are one model's, if its modules took turns
    name: str | None = None  # of its largest module
    parameters: int | None = None
    models: int = 1  # more only in the last turn of a sweep that is too long to list


class Sweep:
    """Numbers the turns of the modules that are trained. The training thread adds; any thread may read."""

    def __init__(self) -> None:
        self.turns = [Turn(0)]
        self._latest_arrival: int | None = None  # the number of training steps before the latest new module's first

    def begins_turn(self, module: CalledModule | None, earlier_steps: int) -> bool:
        """Take the module of a training step that has ended, and return whether it is the first step of a new model."""
        if module is None:
            return False
        if module.turn is not None:
            self._join_turns(module.turn)
            return False

        arrival = self._latest_arrival
        self._latest_arrival = earlier_steps
        is_new_model = arrival is not None and earlier_steps - arrival >= MIN_MODEL_STEPS
        turn = self.turns[-1]
        if is_new_model and len(self.turns) < MAX_MODELS:
            turn = Turn(turn.model + 1)
            self.turns.append(turn)
        elif is_new_model:
            turn.models += 1
        if turn.name is None or (module.parameters or 0) > (turn.parameters or 0):
            turn.name = module.name
            turn.parameters = module.parameters
        module.turn = len(self.turns) - 1
        return is_new_model

    def add_models(self, record: Record, totals: dict[int, TurnTotals]) -> Record:
        """Return `record` with its models, and with its spans numbered by model instead of by turn."""
        turns = [replace(turn) for turn in self.turns]
        members: dict[int, list[tuple[Turn, TurnTotals]]] = defaultdict(list)
        for number, turn in enumerate(turns):
            if number in totals and totals[number].steps:
                members[turn.model].append((turn, totals[number]))
        rows = {model: row for row, model in enumerate(members)}
        spans = tuple(
            span if span.model is None else replace(span, model=rows.get(turns[span.model].model))
            for span in record.spans
        )
        return replace(record, spans=spans, models=tuple(map(_describe_model, members.values())))

    def _join_turns(self, first: int) -> None:
        """A module of the turn `first` trains again, so the modules since then have trained beside it."""
        model = self.turns[first].model
        if self.turns[-1].model != model:
            for turn in self.turns[first:]:
                turn.model = model


def _describe_model(members: list[tuple[Turn, TurnTotals]]) -> TrainedModel:
    turns, totals = zip(*members)
    largest = max(turns, key=lambda turn: turn.parameters or 0)
    return TrainedModel(
        name=largest.name,
        parameters=largest.parameters,
        start_s=totals[0].start_s,
        seconds=sum(part.seconds for part in totals),
        steps=sum(part.steps for part in totals),
        steady_s=sum(part.steady_s for part in totals),
        steady_steps=sum(part.steady_steps for part in totals),
        steady_samples=sum(part.steady_samples for part in totals),
        gpu_bytes=totals[-1].gpu_bytes,
        count=turns[-1].models,
    )
