"""Silent faults from public bug threads, written without sight of the rules that judge them."""

import importlib

import pytest
from inline import check

pytestmark = pytest.mark.usefixtures("unfixed")

reported = importlib.import_module("reported")
BASELINES = {factory.__name__: baseline for factory, baseline in reported.FAULTS}


def checked(name, folder):
    lengths = {"trial_steps": 60, "job_steps": 200, "confirm": {"runs": 1}, "budget": {"trials": 6}}
    return check(getattr(reported, name), folder, baseline=BASELINES[name], **lengths)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["attention_across_batch", "lora_all_zero", "rescaled_twice", "summed_kl", "unsorted_masks"],
)
def test_a_model_that_learns_nothing_is_a_no_go(tmp_path, name):
    result = checked(name, tmp_path)
    assert (result.baseline.verdict, result.diagnoses[0].cause) == ("no_go", "not_learning")


@pytest.mark.parametrize(
    ("name", "words"),
    [("double_softmax", "is given probabilities"), ("reshape_for_permute", "constant guess")],
)
@pytest.mark.slow
def test_one_that_learns_a_little_is_warned_of(tmp_path, name, words):
    assert any(words in each for each in checked(name, tmp_path).warnings)
