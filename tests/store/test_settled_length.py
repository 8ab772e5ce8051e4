from dataclasses import replace

import pytest
from synthetic import learns, trial

from stabsearch.config.target import resolve
from stabsearch.core.errors import UnlikeTrials
from stabsearch.store.definition import check_resumable
from stabsearch.store.journal import Journal


def test_a_folder_takes_the_length_that_its_preflight_settled_on(tmp_path):
    def resume(**config):
        request = resolve(None, {"workload": "model:build", "job_steps": 20_000, **config})
        return check_resumable(journal, None, request, request.plan(check=False))

    journal = Journal(tmp_path, writable=True)
    journal.plan = replace(resume(), trial_steps=28)
    stored = trial(0.1, learns())
    journal.finish(journal.start(stored.spec), stored.result)
    assert resume(trial_steps=28).trial_steps == 28
    with pytest.raises(UnlikeTrials, match="from 28 to 30"):
        resume(trial_steps=30)
