"""Groups across real network namespaces, under other people's libraries, and on a real card."""

import pytest

from tests.namespaces import network
from tests.waiting import wait_until

REDUCE = """
    import os, torch, torch.distributed as dist
    dist.init_process_group(os.environ["LABQ_BACKEND"])
    total = torch.tensor(dist.get_rank() + 1.0, device="cuda:0" if torch.cuda.is_available() else "cpu")
    dist.all_reduce(total)
    print("total:", total.item(), os.environ["MASTER_ADDR"], dist.get_backend(), total.device.type)
    dist.destroy_process_group()
"""
LIGHTNING = """
    import os, lightning, torch
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
        def training_step(self, batch):
            return self.layer(batch).sum()
        def on_train_end(self):
            print("total:", self.all_gather(torch.tensor(self.global_rank + 1.0)).sum().item(), "pid", os.getpid())
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))
"""
ACCELERATE = """
    import accelerate, torch
    accelerator = accelerate.Accelerator(cpu=True)
    print("total:", accelerator.gather(torch.tensor([accelerator.process_index + 1.0])).sum().item())
    accelerator.end_training()
"""
TOTAL = {"command": "python train.py", "metrics": {"total": "total: {}"}}


@pytest.mark.heavy
def test_a_group_spans_hosts_whose_names_resolve_to_loopback(local):
    with network(3) as (head, *hosts):
        local.env["LABQ_BROKER"] = f"redis://:secret@{head.address}:6379/0"
        redis = local.spawn(*head.prefix, "redis-server", "--requirepass", "secret", "--save", "", cwd=local.root)
        wait_until(lambda: "Ready to accept" in redis.log.read_text(), "Redis")
        for host in hosts:
            local.spawn(*host.prefix, "celery", "-A", "workers", "worker", "-Q", "gpu", cwd=local.root)
        local.write("train.py", REDUCE)
        local.run(*head.prefix, "labq", "train", local.config(**TOTAL, ddp={"ranks": 2, "nodes": 2}))
    assert local.results()[0]["total"] == "3.0"
    assert any(host.address in (local.run_dir() / "jobs/main/log.txt").read_text() for host in hosts)


@pytest.mark.heavy
@pytest.mark.parametrize("script", [LIGHTNING, ACCELERATE], ids=["lightning", "accelerate"])
def test_a_library_takes_our_ranks_as_it_takes_torchruns(lab, script):
    lab.write("train.py", script)
    lab.labq("train", lab.config(**TOTAL, ddp=2))
    assert lab.results()[0]["total"] == "3.0"
    assert (lab.run_dir() / "jobs/main/attempts/1/rank1.txt").read_text().count("total: 3.0") == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "backend", "total"), [(1, "nccl", "1.0"), (2, "gloo", "3.0")])
def test_ranks_reduce_on_a_real_card(local, ranks, backend, total):
    local.write("train.py", REDUCE)
    config = local.config(**TOTAL, ddp={"ranks": ranks, "backend": backend}, resources={"gpus": 1})
    local.labq("train", config, CUDA_VISIBLE_DEVICES=None)
    assert f"total: {total} 127.0.0.1 {backend} cuda" in (local.run_dir() / "jobs/main/log.txt").read_text()
