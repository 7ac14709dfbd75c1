"""Written for torchrun: say when the first all_reduce is done."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
reduced_at = time.time()
assert total.item() == 2
if dist.get_rank() == 0:
    print("reduced at:", reduced_at)
dist.destroy_process_group()
