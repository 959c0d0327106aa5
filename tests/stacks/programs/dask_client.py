"""In each turn a worker fetches what one on the other node holds, and it has never asked that one before."""

from distributed import Client
from turns import TURNS, done, wait_for

ROUTE = ["first", "second-0", "first", "second-1"]


def extend(numbers, turn):
    return [*numbers, sum(numbers) + turn]


with Client("n1:8786") as client:
    client.wait_for_workers(len(set(ROUTE)))
    numbers = client.submit(list, range(1000), workers=ROUTE[0])
    for turn in TURNS:
        wait_for(f"go.{turn}")
        numbers = client.submit(extend, numbers, turn, workers=ROUTE[turn + 1])
        assert len(numbers.result()) == 1001 + turn
        done(turn)
    wait_for("end")
    print(f"ends with {numbers.result()[-1]}")
    client.shutdown()
