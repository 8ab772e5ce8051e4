"""However a sweep is cut off, the same command carries on."""

import json
import random
import resource
import signal

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

import stabsearch as ss
from experiments.faults.kills import WORKLOAD, Audit, Sweep, fault_run, stored
from stabsearch.core.errors import StabsearchError

pytestmark = pytest.mark.slow


@pytest.fixture
def sweep(tmp_path):
    sweep = Sweep(tmp_path)
    yield sweep
    sweep.driver.kill()
    sweep.driver.wait()


def assert_nothing_lost(audit):
    assert (audit.lost, audit.counted_twice, audit.left_behind) == (set(), 0, 0)
    assert audit.reported == len(audit.trials) > 0


def test_kills_at_random_moments_lose_no_trial_and_leave_no_process(sweep):
    audit = fault_run(sweep, ["worker", "SIGKILL", "worker", "SIGKILL"], random.Random(0))
    assert_nothing_lost(audit)


def test_signals_a_torn_journal_stale_locks_and_a_full_disk(sweep):
    audit, journal = Audit(), sweep.folder / "study.log"
    for blow in (signal.SIGINT, signal.SIGTERM):
        # A shell that runs the tests in the background has them ignore Ctrl-C.
        sweep.start("workers=1", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        sweep.wait_for_trials(4)
        with pytest.raises(StabsearchError, match="Another stabsearch is running"):
            ss.search(WORKLOAD, out=sweep.folder)
        sweep.driver.send_signal(blow)
        assert sweep.driver.wait() == 130
        assert f"run it again with --out {sweep.folder}" in sweep.said
        sweep.audit(audit)
        report = json.loads((sweep.folder / "report.json").read_text())
        assert (report["status"], report["cost"]["trials"]) == ("inconclusive", len(audit.trials))

    # Writes fail part of the way through at this size, as they do on a full disk.
    room, before = journal.stat().st_size + 8000, len(audit.trials)
    limit = resource.RLIMIT_FSIZE, (room, room)
    sweep.start("workers=1", preexec_fn=lambda: resource.setrlimit(*limit))
    assert sweep.driver.wait() == 2
    assert "The finished trials are kept" in sweep.said
    assert "Traceback" not in sweep.said
    sweep.audit(audit)
    assert len(audit.trials) > before
    assert (sweep.folder / "report.html").read_text().rstrip().endswith("</html>")

    with journal.open("a") as file:
        file.write('{"op_code":8,"worker_id":"')
    (sweep.folder / "study.log.lock").symlink_to("study.log")
    (draft := sweep.folder / f".report.json.{sweep.driver.pid}.draft").write_text("{")
    sweep.finish(audit, "workers=1")
    assert_nothing_lost(audit)
    assert not draft.exists()
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(journal)))
    trials = optuna.load_study(study_name="stabsearch", storage=storage).trials
    assert all(trial.state.is_finished() for trial in trials)
    assert sum(trial.state.name != "FAIL" for trial in trials) == len(audit.trials)


def test_a_sweep_is_extended_and_a_changed_factory_is_confirmed_afresh(tmp_path):
    model, out = tmp_path / "model.py", tmp_path / "sweep"
    with open(WORKLOAD.removesuffix(":build")) as source:  # noqa: PTH123
        model.write_text(source.read())

    def search(trials, space, **config):
        config |= {"trial_steps": 20, "confirm": {"runs": 2, "steps": 40}, "workers": 1}
        return ss.search(
            f"{model}:build", out=out, space=space, budget={"trials": trials}, **config
        )

    narrow = {"warmup_steps": [0], "params": {"scale": [1.0]}}
    assert search(12, narrow).cost.search_trials == 12
    first = stored(out)

    wider = {"warmup_steps": [0, 5], "params": {"scale": [1.0, 4.0]}}
    extended = search(30, wider)
    assert (extended.status, extended.cost.search_trials) == ("recommended", 30)
    assert first.items() <= stored(out).items()
    assert len(extended.region) == 4
    assert 4.0 in set(extended.trials["params.scale"])

    model.write_text(model.read_text().replace("0.1 *", "0.2 *"))
    before = stored(out)
    with pytest.raises(StabsearchError, match=r"`load` in model\.py.*allow_changed=true"):
        search(30, wider)
    assert stored(out) == before

    allowed = search(30, wider, allow_changed=True)
    fresh = [record["spec"]["kind"] for n, record in stored(out).items() if n not in before]
    assert fresh.count("confirm") >= 2
    assert "search" not in fresh
    assert any("`load` in model.py" in note for note in allowed.notes)
