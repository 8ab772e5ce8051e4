"""What runs inside a worker, on any executor."""

import pickle
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from stabsearch.core.command import Command
from stabsearch.core.errors import StabsearchError
from stabsearch.core.secrets import masked_fields, secrets_in_environment, secrets_in_files
from stabsearch.core.trial import SETTING_UP, Kind, TrialResult, TrialSpec
from stabsearch.executors.base import WorkerSetup
from stabsearch.hook.install import phase
from stabsearch.processes.isolation import Protection, take_opened_files
from stabsearch.processes.peers import Peers
from stabsearch.runners.script.attached import AttachedRunner
from stabsearch.runners.script.run_script import run_script_trial

HEARTBEAT_SECONDS = 0.2

Run = Callable[[TrialSpec, Callable[[int], None]], TrialResult]


class TrialRunner:
    """Loads the factory once, then runs trials. Bad input raises a StabsearchError."""

    def __init__(
        self, setup: WorkerSetup, peers: Peers | None = None, scratch: Path | None = None
    ) -> None:
        """`scratch` is that of the hook, where this process has one."""
        self._setup = setup
        self._scratch = scratch
        self._secrets = set(setup.secrets)
        self._run: Run
        if isinstance(setup.factory, Command):  # its workers need no torch
            self._run = _script_run(setup.factory, setup.base_dir, setup.protection)
        else:
            self._run = _training_run(setup.factory, setup.device, peers)

    def run(self, spec: TrialSpec, heartbeat: Callable[[int], None]) -> TrialResult:
        """`heartbeat` is told the current step a few times a second."""
        last_beat = 0.0

        def on_step(step: int) -> None:
            nonlocal last_beat
            if step == SETTING_UP or time.monotonic() - last_beat > HEARTBEAT_SECONDS:
                last_beat = time.monotonic()
                heartbeat(step)

        settings = spec.settings.unmasked(self._setup.secret_params)
        result = self._run(replace(spec, settings=settings), on_step)
        if self._scratch:
            result.opened_files |= take_opened_files(self._scratch)
        self._secrets.update(secrets_in_files(result.opened_files))
        # The environment is read now, since the user's code may have loaded a file into it.
        masked = masked_fields(result, [*self._secrets, *secrets_in_environment()])
        return replace(masked, libraries=result.libraries)  # they only go on to other workers


def _script_run(command: Command, directory: Path, protection: Protection) -> Run:
    attached = AttachedRunner(command, directory, protection)

    def run(spec: TrialSpec, on_step: Callable[[int], None]) -> TrialResult:
        if command.is_attached or (spec.experiment and spec.experiment.survey):
            return attached(spec, on_step)
        return run_script_trial(command, directory, spec, on_step, protection)

    return run


def _training_run(source: str | bytes, device_name: str, peers: Peers | None) -> Run:
    from stabsearch.diagnosis.worker.replay import replay
    from stabsearch.instrument import ranks
    from stabsearch.instrument.sources import explain
    from stabsearch.runners.factory.dry_run import run_dry
    from stabsearch.runners.factory.loading import load_factory
    from stabsearch.runners.factory.loop import run_trial
    from stabsearch.runners.factory.precision import resolve_device

    device = resolve_device(device_name, peers.rendezvous.local_rank if peers else 0)
    if peers:
        ranks.join(peers, device)
    try:
        with phase("loading"):
            factory = load_factory(source) if isinstance(source, str) else pickle.loads(source)
    except StabsearchError:
        raise
    except (Exception, SystemExit) as error:
        raise StabsearchError(f"The factory could not be loaded:\n{explain(error)}") from None

    def run(spec: TrialSpec, on_step: Callable[[int], None]) -> TrialResult:
        plain = run_dry if spec.kind is Kind.PREFLIGHT else run_trial
        return (replay if spec.experiment else plain)(factory, spec, device, on_step)

    return run
