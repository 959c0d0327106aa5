"""Each job goes through checkpoints and a restore, and ends as an uninterrupted run does, bit for bit."""

import pytest

pytestmark = pytest.mark.root


def on(machine, *job, gpu_users=1, marks=()):
    marks = [*marks, *([pytest.mark.gpu] if machine == "real" else [])]
    return pytest.param(machine, job, gpu_users, marks=marks, id="-".join([machine, *job]))


@pytest.mark.parametrize(
    ("machine", "command", "gpu_users"),
    [
        on("real", "torch_layers.py", "graphs"),
        on("real", "torch_shared.py", "native", gpu_users=2),
        on("real", "torch_shared.py", "expandable", gpu_users=2),
        on("real", "gpu_jax.py"),
        on("real", "torch_layers.py", "native"),
        on("real", "torch_layers.py", "expandable"),
        on("real", "torch_layers.py", "pools"),
        on("real", "gpu_cupy.py"),
        on("real", "gpu_shared.py", "ipc", gpu_users=2),
        on("real", "gpu_shared.py", "cumem", gpu_users=2),
        on("fake", "gpu_shared.py", "ipc", gpu_users=2),
        on("fake", "gpu_shared.py", "cumem", gpu_users=2, marks=[pytest.mark.full]),
    ],
    indirect=["machine"],
)
def test_checkpoints_on_both_sides_of_a_restore_change_no_result(machine, command, gpu_users):
    job = machine.repeating_job(*command)
    job.save()
    job.make_progress()
    job.stop_and_restore(gpu_users)
    job.make_progress()
    job.save()
    job.finish()


@pytest.mark.full
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("machine", "command", "gpu_users"),
    [
        on("fake", "gpu_polling.py"),
        on("real", "gpu_polling.py"),
        on("real", "gpu_jax.py"),
        on("real", "torch_compiled.py"),
    ],
    indirect=["machine"],
)
def test_thirty_checkpoints_and_three_restores_change_no_result(machine, command, gpu_users):
    job = machine.repeating_job(*command)
    for number in range(1, 31):
        if number % 10:
            job.save()
        else:
            job.stop_and_restore(gpu_users)
        job.make_progress()
    job.finish()
