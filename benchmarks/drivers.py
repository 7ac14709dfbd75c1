"""drivers.py PEER SLOTS: start a peer from nothing, run the tasks on standard input, and stop it.

A task is {"argv": [script, argument, ...], "after": the index of an earlier task, or null}. This file runs under the
peers' interpreter. Ray and Dask run functions, so there a task runs its script in the process that it is given.
"""

import gc
import json
import os
import runpy
import sys
import tempfile
from pathlib import Path

from namespace import is_sealed

# What a bare fork imports first, by script: all that the script would.
IMPORTS = {
    "train.py": "import torch, torch._dynamo",
    "finetune.py": "from transformers import AutoModelForSequenceClassification, BertModel, Trainer",
}


def call(argv, *_after):
    sys.argv = argv
    runpy.run_path(argv[0], run_name="script")


def ray_with(tasks, slots, **options):
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    import ray

    with tempfile.TemporaryDirectory() as folder:
        # Without a cluster's config in the home folder, Ray asks the clouds' metadata services where it is running.
        os.environ["HOME"] = folder
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        local = {"_node_ip_address": "127.0.0.1", "_temp_dir": folder, "include_dashboard": False}
        ray.init("local", num_cpus=slots, num_gpus=0, object_store_memory=100 << 20, log_to_driver=False, **local)
        remote, results = ray.remote(num_cpus=1, **options)(call), []
        for task in tasks:
            results.append(remote.remote(task["argv"], *_earlier(task, results)))
        ray.get(results)
        ray.shutdown()


def ray_reusing(tasks, slots):
    ray_with(tasks, slots)


def ray_fresh(tasks, slots):
    """What Ray does by default for tasks that use a GPU."""
    ray_with(tasks, slots, max_calls=1)


def dask(tasks, slots):
    from distributed import Client, LocalCluster

    shape = {"n_workers": slots, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**shape) as cluster, Client(cluster) as client:
        futures = []
        for task in tasks:
            futures.append(client.submit(call, task["argv"], *_earlier(task, futures), pure=False))
        client.gather(futures)


def hyperqueue(tasks, slots):
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    with tempfile.TemporaryDirectory() as folder, LocalCluster(folder, WorkerConfig(cores=slots)) as cluster:
        job, added, client = Job(), [], cluster.client()
        for task in tasks:
            added.append(job.program(["python", *task["argv"]], deps=_earlier(task, added)))
        client.wait_for_jobs([client.submit(job)])


def fork(tasks, slots):
    """The floor: import once, fork for each task, and leave without tidying up. It keeps no log and no record."""
    exec(IMPORTS.get(tasks[0]["argv"][0], ""), {})
    gc.freeze()
    for number, task in enumerate([*tasks, *[None] * slots]):
        if slots <= number and os.wait()[1]:
            sys.exit("a task failed")
        if task and not os.fork():
            call(task["argv"])
            os._exit(0)


def _earlier(task, handles):
    return [] if task["after"] is None else [handles[task["after"]]]


if __name__ == "__main__":
    if sys.argv[1] != "fork" and not is_sealed():
        sys.exit("This peer runs only in a network namespace with nothing but loopback.")
    globals()[sys.argv[1]](json.load(sys.stdin), int(sys.argv[2]))
