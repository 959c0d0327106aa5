"""A chain of hashes in GPU memory, beside threads that never stop polling a stream and an event.

python3 gpu_polling.py FOLDER
"""

import hashlib
import threading

from gpu_memory import Device
from gpu_repeats import repeat

NOT_READY = 600
device, done = Device(), threading.Event()
event = device.make("cuEventCreate", 2)
device.call("cuEventRecord", event, None)
errors = []


def poll(name, what):
    device.join()
    query = device.cuda[name]
    while not done.is_set():
        if (status := query(what)) not in (0, NOT_READY):
            errors.append(f"{name} failed with {status}")


def chain():
    device.write(bytes(32))
    for _ in range(100):
        device.write(value := hashlib.sha256(device.read(32)).digest())
        device.call("cuEventRecord", event, None)
        assert not errors, errors[0]
        yield value[:4].hex()


for arguments in (("cuStreamQuery", None), ("cuEventQuery", event)):
    threading.Thread(target=poll, args=arguments).start()
try:
    repeat(chain)
finally:
    done.set()
