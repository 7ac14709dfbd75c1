"""Import what train.py needs, and say how much of this process's memory is shared with no other."""

import torch
import torch._dynamo  # noqa: F401  (Adam would import it)

with open("/proc/self/smaps_rollup") as rollup:
    print("private:", sum(int(line.split()[1]) for line in rollup if line.startswith("Private_Dirty")) * 1024 / 1e6)
