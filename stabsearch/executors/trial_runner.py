"""What runs inside a worker, on any executor."""

import pickle
import time
from collections.abc import Callable

from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import Kind, TrialResult, TrialSpec
from stabsearch.executors.base import WorkerSetup

HEARTBEAT_SECONDS = 0.2


class TrialRunner:
    """Loads the factory once, then runs trials. Bad input raises a StabsearchError."""

    def __init__(self, setup: WorkerSetup) -> None:
        from stabsearch.training.factory import explain, load_factory
        from stabsearch.training.precision import resolve_device

        self.device = resolve_device(setup.device)
        try:
            source = setup.factory
            self.factory = load_factory(source) if isinstance(source, str) else pickle.loads(source)
        except StabsearchError:
            raise
        except (Exception, SystemExit) as error:
            raise StabsearchError(f"The factory could not be loaded:\n{explain(error)}") from None

    def run(self, spec: TrialSpec, heartbeat: Callable[[int], None]) -> TrialResult:
        """`heartbeat` is told the current step a few times a second."""
        from stabsearch.diagnose.replay import replay
        from stabsearch.training.loop import run_trial
        from stabsearch.training.rehearsal import rehearse

        last_beat = 0.0

        def on_step(step: int) -> None:
            nonlocal last_beat
            if time.monotonic() - last_beat > HEARTBEAT_SECONDS:
                last_beat = time.monotonic()
                heartbeat(step)

        run = {Kind.PREFLIGHT: rehearse, Kind.DIAGNOSIS: replay}.get(spec.kind, run_trial)
        return run(self.factory, spec, self.device, on_step)
