"""Warm against cold with the real libraries. The first job, which is cold, stands as the reference."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

TRAIN = """
    import os, sys, time
    os.environ.update(OMP_NUM_THREADS="2", MKL_NUM_THREADS="2", TORCH_COMPILE_DISABLE="1")
    import random; random.seed(0)
    import numpy, torch
    unseeded = [torch.rand(1).item(), numpy.random.rand()]
    assert "torch._dynamo" not in sys.modules
    torch.manual_seed(0); numpy.random.seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    if sys.argv[1:]:
        print("up"); time.sleep(600)
    loading = dict(batch_size=8, shuffle=True, num_workers=2, multiprocessing_context="fork")
    for batch in torch.utils.data.DataLoader(torch.randn(32, 8), **loading):
        optimizer.zero_grad(); model(batch).pow(2).mean().backward(); optimizer.step()
    print(torch.get_num_threads(), torch._dynamo.config.disable, (torch.ones(500, 500) @ torch.ones(500)).sum())
    print(random.random(), numpy.random.rand(), os.environ.get("TORCHINDUCTOR_CACHE_DIR"))
    torch.save(model.state_dict(), os.environ["LABQ_OUT"] + "/model.pt")
    print(*unseeded, file=open("unseeded", "a"))
    torch.ones(2) @ torch.ones(3)
"""
HEAVY = {
    "mp.spawn": """
        import torch
        def work(rank, total): total[rank] = rank + 1
        if __name__ == "__main__":
            total = torch.zeros(2).share_memory_()
            torch.multiprocessing.spawn(work, (total,), nprocs=2); print(total)
    """,
    **{
        f"torch.compile with {backend}": f"""
            import torch
            torch.manual_seed(0); x = torch.randn(8, requires_grad=True)
            torch.compile(lambda x: (x.sin() * 2).sum(), backend="{backend}")(x).backward(); print(x.grad)
        """
        for backend in ("aot_eager", "inductor")
    },
    "an operator of the job's own, and torch's at exit": """
        import torch, weakref
        own = torch.library.Library("own", "DEF")
        own.define("twice(Tensor x) -> Tensor"); own.impl("twice", lambda x: 2 * x, "CPU")
        weakref.finalize(own, lambda: print(torch.ops.own.twice(torch.ones(1)), torch.ops.prims.sin(torch.ones(1))))
    """,
    "tensorboard": """
        import tempfile
        from torch.utils.tensorboard import SummaryWriter
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        with tempfile.TemporaryDirectory() as folder:
            with SummaryWriter(folder) as writer: writer.add_scalar("loss", 0.5, 1)
            print(EventAccumulator(folder).Reload().Scalars("loss")[0].value)
    """,
    "pandas and sklearn": """
        import joblib, pandas
        from sklearn import datasets
        from sklearn.ensemble import RandomForestClassifier
        x, y = datasets.load_iris(return_X_y=True)
        forest = RandomForestClassifier(5, random_state=0, n_jobs=2).fit(pandas.DataFrame(x), y)
        print(pandas.Series(forest.feature_importances_).describe())
    """,
    "transformers": """
        import os; os.environ.update(HF_HOME="/nowhere", HF_HUB_OFFLINE="1")
        import torch, transformers, huggingface_hub.constants
        transformers.set_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8))
        tokens = torch.arange(4)[None]
        print(model(tokens, labels=tokens).loss, huggingface_hub.constants.HF_HOME)
    """,
    "the Trainer of transformers": """
        import tempfile, torch
        from transformers import AutoModelForSequenceClassification as Auto, BertConfig, Trainer, TrainingArguments
        from transformers import PrinterCallback, set_seed
        set_seed(0)
        model = Auto.from_config(BertConfig(vocab_size=9, hidden_size=12, intermediate_size=8, num_hidden_layers=1))
        examples = [{"input_ids": tokens, "labels": tokens[0] % 2} for tokens in torch.randint(9, (16, 4))]
        with tempfile.TemporaryDirectory() as folder:
            arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, save_strategy="no", report_to=[])
            trainer = Trainer(model, arguments, train_dataset=examples)
            trainer.remove_callback(PrinterCallback)
            print(trainer.train().training_loss, model.classifier.weight.tolist(), torch.rand(1))
    """,
}


def real(twins, script, **env):
    twins.env = {"OMP_NUM_THREADS": "1", "HOME": str(twins.root), "TMPDIR": str(twins.root), **env}
    twins.write("job.py", script)
    cold = twins.see()
    assert twins.see() == cold
    assert twins.ended.start == "warm", twins.ended
    # Where rich is installed, parts of sklearn import it, and it draws a random number.
    assert all(refusal.startswith("sklearn.") for refusal in twins.ended.start_why.split("; not ")[1:])
    return cold


@pytest.mark.skipif(version("torch").startswith("2.0."), reason="its optimisers do not import torch._dynamo")
@pytest.mark.heavy
def test_a_torch_training_is_the_same_draws_its_own_numbers_and_shares_its_parents_memory(twins):
    cold = real(twins, TRAIN)
    assert (cold.code, cold.log.split()[:2], list(cold.files)) == (1, ["2", "True"], ["model.pt"])
    assert {"torch", "torch._dynamo"} <= set(twins.ended.start_why.replace(",", "").split())
    twins.see()
    assert len(set((twins.src / "unseeded").read_text().split())) == 6
    runner = twins.begin("job.py", "wait")
    twins.wait_for("up")
    (job,) = psutil.Process(runner.pid).children()
    assert job.memory_full_info().uss < 50e6


@pytest.mark.heavy
@pytest.mark.timeout(600)
@pytest.mark.parametrize("case", HEAVY)
def test_a_job_with_heavier_libraries_is_the_same(twins, case):
    cold = real(twins, HEAVY[case])
    assert cold.code == 0, cold.log


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_lightning_tells_each_rank_its_own_number_even_if_asked_to_be_preloaded(twins):
    twins.env = {"LABQ_PRELOAD": "lightning"}
    twins.write("job.py", "import torch, lightning; print(lightning.pytorch.utilities.rank_zero_only.rank)")
    assert [twins.see(env={"RANK": rank}).log for rank in "012"] == ["0\n", "1\n", "2\n"]
    assert twins.ended.start_why.startswith("preloaded torch; not lightning: ")


@pytest.mark.heavy
def test_jobs_that_use_llvms_openmp_leave_no_file_of_its_in_shared_memory(twins):
    """Conda's torch has that OpenMP, and pip's has another. Each process that gets a file notes its own id."""
    library = f"""
        import ctypes, os
        omp = ctypes.CDLL("libomp.so.5")
        def note():
            omp.omp_get_num_procs()
            if os.path.exists(path := f"/dev/shm/__KMP_REGISTERED_LIB_{{os.getpid()}}_{{os.getuid()}}"):
                with open("{twins.root}/made", "a") as file: print(path, file=file)
        note()
        os.register_at_fork(after_in_child=note)
    """
    twins.install("other.py", library)
    twins.write("job.py", "import os, sys, other\nif sys.argv[1:]: os.kill(os.getpid(), 9)")
    assert twins.compare().code == 0
    assert (twins.see("job.py", "die").code, twins.ended.start_why) == (-9, "preloaded other")
    assert twins.see("job.py", "die", warm=False).code == -9
    made = set((twins.root / "made").read_text().split())
    assert len(made) == 9  # three cold jobs, the parent and its trial fork, and two warm jobs with their runners
    assert not list(filter(os.path.exists, made))


@pytest.fixture
def cards():
    code = "import torch; print(*(torch.cuda.get_device_properties(n).uuid for n in range(torch.cuda.device_count())))"
    uuids = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    return [f"GPU-{uuid}" for uuid in uuids] or pytest.skip("there is no GPU")


def on(card):
    return {"CUDA_VISIBLE_DEVICES": card, "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}


@pytest.mark.gpu
def test_a_forked_job_trains_on_the_card_that_it_was_given_and_its_parent_holds_none(twins, cards):
    script = """
        import os, torch
        assert f"GPU-{torch.cuda.get_device_properties(0).uuid}" == os.environ["CUDA_VISIBLE_DEVICES"]
        with open("unseeded", "a") as file: print(torch.rand(1, device="cuda").item(), file=file)
        torch.manual_seed(0)
        model = torch.nn.Linear(8, 1).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(4, 8, device="cuda")).sum().backward(); optimizer.step()
        print(torch.cuda.device_count(), model.weight.tolist())
    """
    assert real(twins, script, **on(cards[0])).code == 0
    assert (twins.see(env=on(cards[-1])).code, twins.ended.start) == (0, "warm")
    assert len(set((twins.src / "unseeded").read_text().split())) == 3
    held = [os.readlink(fd) for parent in twins.parents() for fd in Path(f"/proc/{parent.pid}/fd").iterdir()]
    assert not any(path.startswith("/dev/nvidia") for path in held)


@pytest.mark.gpu
def test_a_forked_job_with_nccl_and_a_profiler_exits_the_same(twins, cards):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        with torch.profiler.profile() as profile:
            dist.all_reduce(total := torch.ones(1, device="cuda"))
        dist.destroy_process_group()
        raise SystemExit(3 * int(total.item()) * bool(profile.events()))
    """
    twins.env = on(cards[0])
    twins.write("job.py", script)
    assert [(twins.see().code, twins.ended.start) for _ in range(2)] == [(3, "cold"), (3, "warm")]


@pytest.mark.gpu
def test_a_library_that_touches_cuda_on_import_is_left_to_the_job(twins, cards):
    twins.install("other.py", "import torch; torch._C._cuda_getDeviceCount()")
    twins.write("job.py", "import torch, other; print(torch.ones(1, device='cuda').item())")
    assert twins.compare(env=on(cards[0])).log == "1.0\n"
    assert "not other: it touches CUDA" in twins.ended.start_why
