"""The driver's rules for memory, without any of ranksnap. The fake must keep those that a real card keeps."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.fakes.gpu import GPUS, PAGE
from tests.gpu.ranks import JOBS


def named(program, kind):
    return re.findall(rf"^def ({kind}_\w+)", (JOBS / program).read_text(), re.MULTILINE)


def outcome(program, rule, tools, environment):
    variables = {**os.environ, **environment, "CUDA_CHECKPOINT": str(tools / "bin/cuda-checkpoint")}
    return subprocess.run([sys.executable, "-S", JOBS / program, rule], env=variables, timeout=120).returncode


@pytest.mark.parametrize("rule", named("gpu_rules.py", "rule"))
@pytest.mark.parametrize("driver", ["fake", pytest.param("real", marks=pytest.mark.gpu)])
def test_a_rule_that_one_card_can_show(request, tools, driver, rule):
    fake = request.getfixturevalue("fake") if driver == "fake" else None
    assert outcome("gpu_rules.py", rule, *((fake.tools, fake.job_environment) if fake else (tools, {}))) == 0


@pytest.mark.parametrize("rule", named("gpu_node_rules.py", "rule"))
def test_a_rule_that_only_the_fake_can_show(fake, rule):
    fake.install("610.1", GPUS[:8])
    assert outcome("gpu_node_rules.py", rule, fake.tools, fake.job_environment) == 0


@pytest.mark.parametrize("misuse", named("gpu_node_rules.py", "fatal"))
def test_a_fault_on_the_fake_gpu_ends_the_process(fake, misuse):
    assert outcome("gpu_node_rules.py", misuse, fake.tools, fake.job_environment) == -signal.SIGABRT
    assert len(fake.xids()) == 1 and fake.used_bytes(GPUS[0]) == 0


def test_the_fake_gpu_can_be_small_exclusive_and_dirty(fake):
    fake.configure(capacity=4 * PAGE, exclusive=True, dirty=True)
    assert (
        outcome("gpu_node_rules.py", "in_a_small_exclusive_dirty_gpu", fake.tools, fake.job_environment) == 0
    )
