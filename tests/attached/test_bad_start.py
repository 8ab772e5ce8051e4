"""A first loss that is NaN is blamed on the weight that held one, whatever else the model holds."""

import math

import pytest
import torch
from inline import spec_of

from stabsearch.core.attachment import Steering
from stabsearch.instrument import patches
from stabsearch.instrument.tap import Tap
from stabsearch.runners.attached.run import Channel
from stabsearch.runners.attached.trial import TrialRun


class Ended(BaseException):
    pass


class Ending(Channel):
    def stop(self):
        raise Ended


def test_a_frozen_float8_weight_does_not_hide_a_nan_in_another():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    model.base = torch.nn.Parameter(torch.ones(4).to(torch.float8_e4m3fn), requires_grad=False)
    model[0].bias.data[0] = math.nan
    tap = Tap(Steering())
    tap.model = model
    run = TrialRun(tap, spec_of(), Ending())
    patches.activate(tap)
    try:
        optimizer = torch.optim.SGD(model[0].parameters(), lr=0.1)
        model(torch.ones(2, 4)).sum().backward()
        with pytest.raises(Ended):
            optimizer.step()
    finally:
        patches.activate(None)
        run.close()
    assert (run.result.phase, run.result.where) == ("init", "0.bias")
