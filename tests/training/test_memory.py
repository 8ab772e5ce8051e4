"""A trial frees its own model, and leaves frozen what the worker has frozen."""

import gc
import weakref

from inline import faults, trial_of


def test_what_was_frozen_before_a_trial_stays_frozen():
    imported = []
    gc.freeze()
    trial_of(lambda trial: faults.workload(faults.mlp()), steps=3)
    assert not any(each is imported for each in gc.get_objects())


def test_a_model_that_a_library_holds_until_the_next_trial_is_freed_then():
    library, weights = {}, []

    def build(trial):
        model = library["latest"] = faults.mlp()
        model.owner = [model]
        weights.append(weakref.ref(model[0].weight))
        return faults.workload(model)

    for _ in range(2):
        trial_of(build, steps=3)
    assert weights[0]() is None
