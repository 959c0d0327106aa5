import pytest

from tests.exchange import LabJob


@pytest.fixture
def new_job(lab):
    made = []

    def make(kind=LabJob):
        made.append(kind(lab))
        return made[-1]

    yield make
    for job in made:
        job.clean_up()
