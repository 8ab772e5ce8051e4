"""The store: an Optuna journal that plain Optuna opens. The driver is its only writer."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, Generic, Self, TypeVar

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages import BaseStorage, JournalStorage
from optuna.trial import FrozenTrial, TrialState
from pydantic import TypeAdapter

from stabsearch.config.plan import Plan
from stabsearch.core.errors import StabsearchError, refuse_newer_format
from stabsearch.core.facts import Facts
from stabsearch.core.settings import PRECISIONS, Settings
from stabsearch.core.summary import Conclusion
from stabsearch.core.trial import Kind, Trial, TrialResult, TrialSpec
from stabsearch.store.folder import JOURNAL, SPENDING, is_sweep
from stabsearch.store.format_1 import added_attributes, migrated_record
from stabsearch.store.journal_file import JournalFile, cut_torn_line, stored_format, uninterrupted
from stabsearch.store.records import Answer, Definition, Source, Spent, Stamp, record_of, trial_of

STUDY_NAME = "stabsearch"
FORMAT = 2
T = TypeVar("T")


class _Attribute(Generic[T]):
    """One of the study's attributes, read and written as its own type."""

    def __init__(self, kind: Any, default: Any) -> None:
        self._adapter = TypeAdapter[T](kind)
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, journal: "Journal", owner: type) -> T:
        return self._adapter.validate_python(journal.attributes.get(self._name, self._default))

    @uninterrupted()
    def __set__(self, journal: "Journal", value: T) -> None:
        plain = json.loads(json.dumps(self._adapter.dump_python(value), allow_nan=False))
        if journal.attributes.get(self._name) != plain:
            journal.study.set_user_attr(self._name, plain)


@contextmanager
def quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def last_ending(trials: Iterable[FrozenTrial]) -> str | None:
    """Optuna 4 writes times without a zone, and reads those of later versions with one."""
    endings = [each.datetime_complete.astimezone() for each in trials if each.datetime_complete]
    return max(endings).isoformat(timespec="seconds") if endings else None


class Journal:
    format = _Attribute[int](int, 0)
    # None until the preflight has passed.
    plan = _Attribute[Plan | None](Plan | None, None)
    facts = _Attribute[Facts](Facts, {})
    conclusion = _Attribute[Conclusion](Conclusion, {})
    source = _Attribute[Source](Source, None)
    definition = _Attribute[Definition | None](Definition | None, None)
    allowed_changes = _Attribute[list[str]](list[str], [])
    # The steps of dry runs and replays, by kind.
    probe_steps = _Attribute[dict[str, int]](dict[str, int], {})
    # Their cost as samples times parameters. Release 0.1 did not record it.
    probe_cost = _Attribute[float](float, 0.0)
    probe_runs = _Attribute[int](int, 0)
    # The cell whose job `budget.share` was a share of.
    job_cell = _Attribute[dict[str, Any] | None](dict[str, Any] | None, None)
    # The trials numbered below this were run under an earlier budget, and count from the start.
    carried_over = _Attribute[int](int, 0)
    # That of the commands that have ended, or that a later one found killed.
    settled = _Attribute[Spent](Spent, {})
    # What an unfinished command decided by the clock, so that carrying on decides the same.
    decisions = _Attribute[dict[str, int]](dict[str, int], {})
    # The trials numbered below this were run before the last change that was allowed.
    changed_at = _Attribute[int](int, 0)
    # The user's files that the trials read, by their paths from the config's folder.
    inputs = _Attribute[dict[str, Stamp]](dict[str, Stamp], {})
    # One for each question that the folder has answered, the latest last.
    answers = _Attribute[list[Answer]](list[Answer], [])

    def __init__(self, folder: Path, *, writable: bool) -> None:
        """To write, the caller must have claimed the folder."""
        self.folder = folder
        path = (folder / JOURNAL).absolute()
        if not writable and not is_sweep(folder):
            raise StabsearchError(f"{folder} is not a sweep's folder: it has no {JOURNAL} of ours.")
        if path.exists():
            refuse_newer_format(folder, stored_format(path), FORMAT)
        if writable and path.exists():
            cut_torn_line(path)
        try:
            self._storage: BaseStorage = JournalStorage(JournalFile(path))
        except (ValueError, KeyError, TypeError) as error:
            raise StabsearchError(
                f"{path} is damaged ({error}). Restore it from a copy, or use another folder."
            ) from None
        with quiet_optuna():
            if self._storage.get_all_studies():
                self.study = optuna.load_study(study_name=STUDY_NAME, storage=self._storage)
            else:
                self.study = optuna.create_study(study_name=STUDY_NAME, storage=self._storage)
        self._read_trials(writable=writable)
        if writable and not self.format:
            self.format = FORMAT

    @classmethod
    def of_study(cls, study: optuna.Study) -> Self | None:
        """To read a sweep that plain Optuna has opened. None for any other study."""
        if not {"format", "plan", "definition"} <= study.user_attrs.keys():
            return None
        journal = cls.__new__(cls)
        journal.folder = Path(study.study_name)
        journal.study = study
        journal._storage = study._storage
        refuse_newer_format("The study", study.user_attrs["format"], FORMAT)
        journal._read_trials(writable=False)
        return journal

    def _read_trials(self, *, writable: bool) -> None:
        self.trials: list[Trial] = []
        self._choices: dict[str, BaseDistribution] = {}
        self._running: dict[int, tuple[int, TrialSpec]] = {}
        is_older = self.format < FORMAT
        for frozen in self.study.get_trials(deepcopy=False):
            self._choices.update(frozen.distributions)
            record = frozen.user_attrs.get("record")
            if record:
                record = migrated_record(record) if is_older else record
                self.trials.append(trial_of(frozen.number, record))
            if writable and not frozen.state.is_finished():  # the last driver died
                self._close(frozen._trial_id, self.trials[-1] if record else None)

    @property
    def attributes(self) -> dict[str, Any]:
        stored = self._storage.get_study_user_attrs(self.study._study_id)
        if stored.get("format") == 1:
            return stored | added_attributes(stored, self.next_trial)
        return stored

    @property
    def spent(self) -> Spent:
        """With that of a command that is running, or was killed."""
        try:
            return self.settled + Spent(**json.loads((self.folder / SPENDING).read_bytes()))
        except (OSError, ValueError):  # a power cut may leave it empty
            return self.settled

    def note_spending(self, spent: Spent) -> None:
        """This is called several times a second, so it is kept out of the journal."""
        draft = self.folder / f"{SPENDING}.new"
        draft.write_text(json.dumps(asdict(spent)))
        draft.replace(self.folder / SPENDING)

    @uninterrupted()
    def settle_spending(self) -> None:
        self.settled = self.spent
        (self.folder / SPENDING).unlink(missing_ok=True)

    @property
    def name(self) -> str:
        given = self.attributes.get("source", {}).get("config", {}).get("name")
        return str(given or self.folder.resolve().name)

    @property
    def next_trial(self) -> int:
        return 1 + max((trial.number for trial in self.trials), default=-1)

    def add_probe(self, kind: Kind, steps: int, cost: float) -> None:
        self.probe_cost += cost
        self.probe_steps = dict(Counter(self.probe_steps) + Counter({kind.value: steps}))
        self.probe_runs += 1

    def clear_conclusion(self) -> None:
        """For when the question changes. The faults stay, to show whether they are still there."""
        self.conclusion = Conclusion(diagnoses=self.conclusion.diagnoses)
        self.decisions = {}

    def declare_choices(self, axes: dict[str, list[Any]]) -> None:
        """Optuna fixes a categorical parameter's choices with the first trial that uses it."""
        for name, values in axes.items():
            self._choices.setdefault(name, CategoricalDistribution(values))

    def _distributions(self, settings: Settings) -> dict[str, BaseDistribution]:
        """A value added to a param later is left out here; the trial's record always has it."""
        found: dict[str, BaseDistribution] = {
            "lr": FloatDistribution(min(1e-12, settings.lr), max(1e4, settings.lr), log=True),
            "warmup_steps": IntDistribution(0, max(2**31, settings.cell.warmup_steps)),
            "precision": CategoricalDistribution(PRECISIONS),
            "batch_size": IntDistribution(1, max(2**31, settings.cell.batch_size)),
        }
        for name, value in settings.cell.axes().items():
            known = self._choices.get(name)
            if isinstance(known, CategoricalDistribution) and value in known.choices:
                found.setdefault(name, known)
        return found

    @uninterrupted()
    def start(self, spec: TrialSpec) -> int:
        distributions = self._distributions(spec.settings)
        values = {"lr": spec.settings.lr, **spec.settings.cell.axes()}
        template = optuna.create_trial(
            state=TrialState.RUNNING,
            params={name: values[name] for name in distributions},
            distributions=distributions,
        )
        trial_id = self._storage.create_new_trial(self.study._study_id, template)
        number = self._storage.get_trial_number_from_id(trial_id)
        self._running[number] = trial_id, spec
        return number

    @uninterrupted()
    def finish(self, number: int, result: TrialResult) -> Trial:
        trial_id, spec = self._running.pop(number)
        trial = Trial(number=number, spec=spec, result=result)
        # The record is one line, so a trial is either stored whole or not at all.
        self._storage.set_trial_user_attr(trial_id, "record", record_of(trial))
        self.trials.append(trial)
        self._close(trial_id, trial)
        return trial

    @uninterrupted()
    def abandon_running(self) -> None:
        for trial_id, _ in self._running.values():
            if not self._storage.get_trial(trial_id).state.is_finished():
                self._close(trial_id, None)
        self._running.clear()

    def _close(self, trial_id: int, trial: Trial | None) -> None:
        """Everything here follows from the record, so the next driver can finish it."""
        if trial is None:
            self._storage.set_trial_state_values(trial_id, TrialState.FAIL)
            return
        result = trial.result
        labels: dict[str, Any] = {"outcome": result.outcome.value, "kind": trial.spec.kind.value}
        if result.failed:
            labels |= {"step": result.steps, "phase": result.phase}
        for key, value in labels.items():
            self._storage.set_trial_user_attr(trial_id, key, value)
        if result.outcome.survived:
            final_loss = [fmean(result.losses[-10:])]
            self._storage.set_trial_state_values(trial_id, TrialState.COMPLETE, final_loss)
        else:
            state = TrialState.PRUNED if result.outcome.failed else TrialState.FAIL
            self._storage.set_trial_state_values(trial_id, state)
