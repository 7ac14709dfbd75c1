"""Process groups for tests, forked from a server that has imported torch once."""

import multiprocessing

import labq

multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "pytest", "labq.trainer.base"])


def run_ranks(function, inputs, **options):
    return labq.dist.run_group(function, inputs, start_method="forkserver", **{"timeout_s": 150, **options})
