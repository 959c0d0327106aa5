"""The store's speed against rclone, what it saves, and its memory."""

import asyncio
import os
import re
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

from ranksnap.model.ids import new_operation_id
from ranksnap.storage import Store, bound_memory
from ranksnap.toolchain.programs import from_conda_forge
from tests.bench.resident import medians
from tests.storage.images import MIB, PAGE, changed, noise, write
from tests.storage.seaweed import BUCKET, Seaweed


def random_image(folder, mib):
    with open(write(folder, {}) / "pages-1.img", "wb") as file:
        for block in range(0, mib, 16):
            file.write(noise(min(16, mib - block) * MIB, block))
    return folder


def timed(function, *arguments):
    os.sync()
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def round_trip(location, source, target):
    """Runs in a new process that has imported all that an agent does, so that its peak is an agent's."""
    bound_memory()
    for module in ("workflows.agent", "storage._upload", "storage._download"):
        import_module(f"ranksnap.{module}")
    store, checkpoint = Store(location), new_operation_id()
    cpu = time.process_time()
    up, tree = timed(asyncio.run, store.upload(checkpoint, source))
    down, _ = timed(asyncio.run, store.download(tree, target))
    cpu = time.process_time() - cpu
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    asyncio.run(store.drop(checkpoint))
    asyncio.run(store.collect())
    return {"upload_s": up, "download_s": down, "cpu_s": cpu, "peak_mib": peak}


def same_then_removed(source, target):
    subprocess.run(["diff", "-rq", source, target], check=True)
    shutil.rmtree(target)


def with_ranksnap(location, source, target):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        figures = process.submit(round_trip, location, source, target).result()
    same_then_removed(source, target)
    return figures


def with_rclone(server, source, target):
    environment = {
        "RCLONE_CONFIG": os.devnull,
        "RCLONE_S3_PROVIDER": "SeaweedFS",
        "RCLONE_S3_ENDPOINT": server.endpoint,
        "RCLONE_S3_ACCESS_KEY_ID": server.environment["AWS_ACCESS_KEY_ID"],
        "RCLONE_S3_SECRET_ACCESS_KEY": server.environment["AWS_SECRET_ACCESS_KEY"],
        "RCLONE_S3_NO_CHECK_BUCKET": "true",
    }
    program, remote = from_conda_forge("rclone", ">=1.60", print) / "rclone", f":s3:{BUCKET}/rclone"

    def rclone(*arguments):
        subprocess.run([program, "-q", *arguments], env=environment, check=True)

    up, _ = timed(rclone, "copy", source, remote)
    down, _ = timed(rclone, "copy", remote, target)
    rclone("delete", remote)
    same_then_removed(source, target)
    return {"upload_s": up, "download_s": down}


def speed(root, mib, repeats):
    source, target = random_image(root / "in", mib), root / "out"
    ours, theirs, local = [], [], []
    for repeat in range(repeats):
        with Seaweed(write(root / "seaweed", {})) as server:
            os.environ.update(server.environment)
            # A new server is slow to take its first objects, whoever sends them.
            with_rclone(server, random_image(root / "warm-up", 64), target)
            contenders = [
                lambda: ours.append(with_ranksnap(f"s3://{BUCKET}/ranksnap", source, target)),
                lambda server=server: theirs.append(with_rclone(server, source, target)),
            ]
            for run in contenders[:: -1 if repeat % 2 else 1]:
                run()
        shutil.rmtree(root / "seaweed")
        local.append(with_ranksnap(root / "store", source, target))
    s3, rclone = medians(ours), medians(theirs)
    ratios = {name.removesuffix("_s"): round(rclone[name] / s3[name], 2) for name in rclone}
    return {"mib": mib, "s3": s3, "rclone": rclone, "of_rclones_speed": ratios, "folder": medians(local)}


async def savings(root, mib):
    memory, store = noise(mib * MIB), Store(root / "shared")

    async def stored(checkpoint, *nodes):
        folders = [write(root / f"node{number}", files) for number, files in enumerate(nodes)]
        trees = await asyncio.gather(*(store.upload(checkpoint, folder) for folder in folders))
        for folder in folders:
            shutil.rmtree(folder)
        return sum(tree.stored_bytes for tree in trees)

    first, shares = await stored("first", {"pages": memory}), {}
    for runs in (4, 16):
        shares[f"changed_in_{runs}_runs"] = await stored(f"second{runs}", {"pages": changed(memory, runs)})
        await store.drop(f"second{runs}")
    await store.drop("first")
    ranks = [{f"pages-{n}": noise(n * 37 * PAGE, n) + memory} for n in range(1, 5)]
    shares["4_ranks_on_1_node"] = await stored("one", {k: v for rank in ranks for k, v in rank.items()})
    await store.drop("one")
    shares["4_ranks_on_4_nodes"] = await stored("four", *ranks)
    return {"mib": mib} | {name: round(size / first, 4) for name, size in shares.items()}


def measure(repeats, mib=4096):
    with tempfile.TemporaryDirectory() as root:
        stored = asyncio.run(savings(Path(root), 256))
        return {"speed": [speed(Path(root), size, repeats) for size in (mib // 10, mib)], "stored": stored}
