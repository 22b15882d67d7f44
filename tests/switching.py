"""Makes `accelerate` take every call that it can match, however small.

As a plug-in (`pytest -p switching`), it runs another project's tests that way.
"""

import sys
from collections import defaultdict
from contextlib import contextmanager

import pytest

import einsmith as es
from einsmith.integrations.switch import contractions, for_numpy, for_tensorly, ledger


@contextmanager
def taking_all(**options):
    judge = ledger.Kind.judge
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ledger.Kind, "judge", lambda kind, _: judge(kind, ledger.Estimate(1, 0, 0)))
        patch.setattr(ledger, "_kinds", {})
        patch.setattr(ledger, "_account", ledger._Account())
        patch.setattr(contractions.HostContraction, "small_size", 0)
        patch.setattr(for_tensorly._Mttkrp, "small_size", 0)
        patch.setattr(for_numpy, "_SHORT_ELEMENTS", 0)
        patch.setattr(ledger, "rests", defaultdict(dict))
        patch.setattr(contractions, "_WORTH_A_LOOK", 0)
        if "torch" in sys.modules:
            patch.setattr("einsmith.integrations.switch.convolutions._SMALL_SIZE", 0)
            patch.setattr("einsmith.integrations.switch.layers._SMALL_SIZE", 0)
        with es.accelerate(**options) as report:
            yield report


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    with taking_all() as report:
        outcome = yield
    print(f"\n{report}")
    return outcome
