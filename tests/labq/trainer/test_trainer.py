import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import labq
from labq.errors import BadInput, JobFailed, MachineFault
from labq.trainer.sampling import move
from tests.labq.ranks import run_ranks
from tests.labq.trainer.trainers import Digits, Interruptible, Noisy, fit, fit_each, save_digits

ROOT = Path(__file__).parents[3]
HALF_ON_CPUS = pytest.mark.skipif(torch.__version__ < "2.2", reason="this torch has fp16 on GPUs only")


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return save_digits(tmp_path_factory.mktemp("digits") / "digits.pt")


@pytest.fixture(scope="module")
def new(data, tmp_path_factory):
    """Make a trainer, with a directory of its own unless it is given one."""
    return lambda kind=Digits, **settings: kind(**{"data": data, "out": tmp_path_factory.mktemp("out"), **settings})


@pytest.fixture(scope="module")
def alone(new):
    trainer = new()
    return {**fit(trainer), "out": trainer.out}


def last(out):
    return torch.load(Path(out) / "checkpoints" / "last.pt", weights_only=True)


def assert_identical(result, expected):
    assert_close(result["weights"], expected["weights"], rtol=0, atol=0)
    assert result["metrics"] == pytest.approx(expected["metrics"], rel=1e-12)


def test_one_process_trains_as_a_plain_loop_does(alone, new):
    trainer = new()
    torch.manual_seed(0)
    model = trainer.make_model()
    optimizer = trainer.make_optimizer(model)
    pixels, labels = torch.load(trainer.data)
    for order in alone["seen"].values():
        for batch in torch.tensor(order).split(48):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pixels[batch]), labels[batch]).backward()
            optimizer.step()
    assert_close(alone["weights"], model.state_dict())
    logits, truth = model(pixels[435:636]), labels[435:636]
    assert alone["metrics"]["test.loss"] == pytest.approx(nn.functional.cross_entropy(logits, truth).item(), rel=1e-5)
    assert alone["metrics"]["test.accuracy"] == pytest.approx((logits.argmax(1) == truth).sum().item() / 201)


def test_each_epoch_takes_every_sample_once_in_a_new_order(alone, new):
    first, second = alone["seen"].values()
    assert first != second and sorted(first) == sorted(second) == list(range(385))
    other = fit(new(seed=1, epochs=1, drop_last=True))["seen"][1]
    assert len(set(other)) == len(other) == 384 and other != first[:384]


@pytest.mark.parametrize("count", [2, 3])
def test_ranks_reach_the_weights_and_metrics_of_one_process(alone, new, count):
    tiny = {"sizes": (53, 1, 2), "epochs": 1}  # a last batch of 5, and ranks with nothing to evaluate
    trainers = [new(), new(**tiny)]
    expected = [alone, fit(new(**tiny))]
    for results in run_ranks(fit_each, [trainers] * count):
        for result, wanted in zip(results, expected, strict=True):
            assert_close(result["weights"], wanted["weights"])
            assert result["metrics"] == pytest.approx(wanted["metrics"], rel=1e-5)
            assert result["evaluated"] == wanted["evaluated"]
        assert results[0]["evaluated"] == list(range(435, 636))
        assert len(results[0]["seen"][1]) == 384 // count + 1


def test_a_batch_that_does_not_divide_is_refused(new):
    with pytest.raises(BadInput, match=r"batch_size is 33\. It must be a multiple of 2"):
        run_ranks(fit, [new(batch_size=33)] * 2)


@pytest.mark.parametrize(
    ("count", "order", "settings", "saved"),
    [
        (2, "train-13", {"checkpoint_every_s": 0}, 13),
        (2, "train-13", {}, 9),
        (1, "train-13", {"checkpoint_every_s": 0, "loader_workers": 1, "epochs": 2, "splits": "train"}, 13),
        pytest.param(1, "eval-18", {"checkpoint_every_s": 0, "precision": "fp16"}, 18, marks=HALF_ON_CPUS),
    ],
    ids=["timer", "epoch", "workers", "evaluating"],
)
def test_a_killed_training_resumes_to_the_weights_of_an_unbroken_one(new, count, order, settings, saved):
    trainer = new(Noisy, **settings)
    (trainer.out / order).write_text("SIGKILL")
    with pytest.raises(JobFailed, match="SIGKILL"):
        run_ranks(fit, [trainer] * count)
    assert last(trainer.out)["step"] == saved
    unbroken = new(Noisy, **{**settings, "checkpoint_every_s": 600})
    for resumed, expected in run_ranks(fit_each, [[trainer, unbroken]] * count):
        assert 1 not in resumed["seen"]
        assert_identical(resumed, expected)
    assert last(trainer.out)["scaler"] == last(unbroken.out)["scaler"]


def test_a_training_goes_on_with_another_number_of_ranks(alone, new):
    trainer = new(Interruptible, checkpoint_every_s=0)
    (trainer.out / "train-12").write_text("SIGKILL")
    with pytest.raises(JobFailed, match="rank 1 was killed"):
        run_ranks(fit, [trainer] * 2)
    resumed = fit(trainer)
    assert resumed["seen"] == {2: alone["seen"][2][3 * 48 :]}
    assert_close(resumed["weights"], alone["weights"])
    assert resumed["metrics"] == pytest.approx(alone["metrics"], rel=1e-5)


def fit_twice(trainers):
    with pytest.raises(SystemExit, match="143"):
        trainers[0].fit()
    stopped_at = trainers[0].global_step, last(trainers[0].out)["step"]
    return stopped_at, *fit_each(trainers[1:])


@pytest.mark.parametrize(("order", "step"), [("train-2", 3), ("eval-9", 9)])
def test_sigterm_to_one_rank_makes_all_save_and_stop_at_one_step(new, order, step):
    trainer = new(Noisy, log_every_s=0)  # they meet at every step
    (trainer.out / order).write_text("SIGTERM")
    trainers = [trainer, new(Noisy, out=trainer.out), new(Noisy)]
    for stopped_at, resumed, expected in run_ranks(fit_twice, [trainers] * 2):
        assert stopped_at == (step, step)
        assert_identical(resumed, expected)


def test_in_a_job_a_stop_request_saves_and_returns(bench, data):
    code = f"""
        from tests.labq.trainer.trainers import Digits
        trainer = Digits(data={data!r}, epochs=10**6)
        trainer.fit()
        print("returned", trainer.stopped, trainer.global_step)
    """
    runner = bench.start(code, env={"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"})
    bench.wait_for("epoch 2/")
    runner.stop()
    assert runner.wait().code == 0, bench.log
    assert f"returned True {last(bench.job.out)['step']}\n" in bench.log
    assert bench.logged[0]["step"] == 9
    assert {"train.loss", "eval.accuracy", "time.loading_s", "time.computing_s"} <= set(bench.logged[0]["metrics"])


@pytest.mark.heavy
def test_the_same_class_runs_under_torchrun(alone, data, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        f"from tests.labq.trainer.trainers import Digits\nDigits(data={data!r}, out={str(tmp_path)!r}).fit()\n"
    )
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    env = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, *launch, "--local-addr=127.0.0.1", script], env=env, text=True)
    assert output.count("2 ranks on cpu") == output.count("test.loss") == 1
    assert_close(last(tmp_path)["model"], alone["weights"])


def test_without_train_it_makes_one_pass_from_a_checkpoint(alone, new, tmp_path):
    torch.save(alone["weights"], tmp_path / "bare.pt")
    expected = {name: value for name, value in alone["metrics"].items() if not name.startswith("train.")}
    for source in (alone["out"], alone["out"] / "checkpoints" / "last.pt", tmp_path / "bare.pt"):
        trainer = new(splits=["eval", "test"], checkpoint=source, seed=5)
        assert trainer.fit() == pytest.approx(expected)
        assert not list(trainer.out.iterdir())
    assert new(splits="test", out=alone["out"]).fit()["test.hits"] == expected["test.hits"]


def test_a_checkpoint_setting_gives_a_new_training_its_first_weights(alone, new):
    assert_close(fit(new(checkpoint=alone["out"], lr=0.0, epochs=1))["weights"], alone["weights"])


def test_a_finished_training_is_not_repeated_but_can_be_lengthened(alone, new):
    out = (short := new(epochs=1)).out
    metrics = short.fit()
    again = fit(new(epochs=1, out=out))
    assert (again["seen"], again["metrics"]) == ({}, metrics)
    assert_identical(fit(new(out=out)), alone)
    with pytest.raises(BadInput, match=r"with lr=0\.3, and this one has lr=0\.1"):
        new(out=out, lr=0.1).fit()


def test_a_damaged_checkpoint_gives_way_to_the_one_before(alone, new, capsys):
    (trainer := new()).fit()
    folder = trainer.out / "checkpoints"
    (folder / "last.pt").write_bytes((folder / "last.pt").read_bytes()[:5000])
    (folder / ".last.pt.0123abcd.partial").write_text("cut short")
    resumed = fit(new(out=trainer.out))
    assert list(resumed["seen"]) == [2] and "last.pt is damaged" in capsys.readouterr().err
    assert_identical(resumed, alone)
    assert sorted(path.name for path in folder.iterdir()) == ["last.pt", "previous.pt"]
    (folder / "last.pt").write_text("")
    (folder / "previous.pt").write_text("")
    with pytest.raises(BadInput, match="Remove that directory"):
        new(out=trainer.out).fit()


def fit_on_a_full_disk(trainer):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    sys.stdout = None
    trainer.fit()


def test_a_failed_write_leaves_the_last_checkpoint_whole(new):
    (trainer := new(epochs=1)).fit()
    with pytest.raises(MachineFault, match="cannot write a checkpoint"):
        run_ranks(fit_on_a_full_disk, [new(out=trainer.out)])
    assert last(trainer.out)["step"] == 9
    assert [path.name for path in (trainer.out / "checkpoints").iterdir()] == ["last.pt"]


def test_a_checkpoint_of_a_later_format_is_refused(alone, new, tmp_path):
    torch.save({**last(alone["out"]), "labq_checkpoint": 2}, tmp_path / "later.pt")
    with pytest.raises(BadInput, match="format 2"):
        new(checkpoint=tmp_path / "later.pt").fit()


def test_another_programs_checkpoint_is_not_overwritten(new):
    (folder := (trainer := new()).out / "checkpoints").mkdir()
    torch.save({"weights": torch.ones(1)}, folder / "last.pt")
    with pytest.raises(BadInput, match="another program's"):
        trainer.fit()


def test_hooks_run_in_order_and_may_add_metrics(new, capsys):
    calls = []

    class Hooked(Digits):
        def make_scheduler(self, optimizer):
            return torch.optim.lr_scheduler.MultiStepLR(optimizer, [1], 0.5)

        def on_epoch_start(self):
            calls.append(("start", self.epoch, self.optimizer.param_groups[0]["lr"]))

        def on_outputs(self, split, outputs):
            calls.append((split, sorted(outputs)))

        def on_epoch_end(self, metrics):
            calls.append(("end", "eval.loss" in metrics))
            metrics["mine"] = torch.tensor(self.epoch)

    assert new(Hooked).fit()["mine"] == 2
    between = [("eval", ["hit", "index"]), ("end", True)]
    assert calls == [("start", 1, 0.3), *between, ("start", 2, 0.15), *between, ("test", ["hit", "index"])]
    output = capsys.readouterr().out
    assert "2,410 parameters" in output
    assert re.search(r"epoch 2/2  step 18  train.loss: .* loading [\d.]+ s, computing [\d.]+ s", output)


def test_milestones_behind_a_warm_up_are_stored_plainly_and_hold_after_a_resume(new):
    class Stepped(Digits):
        def make_scheduler(self, optimizer):
            kinds = torch.optim.lr_scheduler
            parts = [kinds.ConstantLR(optimizer, 0.1, 2), kinds.MultiStepLR(optimizer, [1], 0.5)]
            return kinds.SequentialLR(optimizer, parts, [2])

    (first := new(Stepped, epochs=1)).fit()
    assert type(last(first.out)["scheduler"]["_schedulers"][1]["milestones"]) is dict
    (resumed := new(Stepped, epochs=3, out=first.out)).fit()
    assert resumed.optimizer.param_groups[0]["lr"] == pytest.approx(0.15)


def test_a_plateau_scheduler_follows_the_eval_loss(new):
    class Patient(Digits):
        def make_scheduler(self, optimizer):
            return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)

    assert (trainer := new(Patient, epochs=1)).fit()["eval.loss"] == trainer.scheduler.best


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), pytest.param("fp16", torch.float16, marks=HALF_ON_CPUS)]
)
def test_mixed_precision_learns_the_same(new, precision, dtype):
    settings = {"drop_last": True, "clip_norm": 0.5}
    trainer = new(precision=precision, **settings)
    assert trainer.fit()["test.loss"] == pytest.approx(new(**settings).fit()["test.loss"], rel=0.05)
    assert trainer.dtype == dtype and trainer.model[0].weight.dtype == torch.float32
    assert torch.cat([each.grad.flatten() for each in trainer.model.parameters()]).norm() <= 0.5001


def test_the_deterministic_switch_reaches_torch(new, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    try:
        new(deterministic=True, epochs=1).fit()
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


def test_nested_batches_move_to_the_device():
    batch = {"x": [torch.ones(1), (torch.ones(1), "name")]}
    moved = move(batch, torch.device("meta"))
    assert moved["x"][0].is_meta and moved["x"][1][0].is_meta and moved["x"][1][1] == "name"
    assert not batch["x"][0].is_meta


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_a_killed_training_resumes_to_the_same_weights(new):
    settings = {"precision": "fp16", "deterministic": True, "checkpoint_every_s": 0, "loader_workers": 1}
    trainer = new(Noisy, **settings)
    (trainer.out / "train-13").write_text("SIGKILL")
    with pytest.raises(JobFailed, match="SIGKILL"):
        labq.dist.run_group(fit, [trainer], backend="nccl")
    [(resumed, expected)] = labq.dist.run_group(fit_each, [[trainer, new(Noisy, **settings)]], backend="nccl")
    assert resumed["weights"]["0.weight"].is_cuda
    assert_identical(resumed, expected)


@pytest.mark.parametrize(
    ("settings", "methods", "text"),
    [
        ({"epoch": 3}, {}, "no setting epoch. Did you mean epochs"),
        ({"step": 3}, {}, "no setting step"),
        ({"batch_size": "32"}, {}, "batch_size is '32'. It must be a whole number"),
        ({"precision": "half"}, {}, "one of fp32, bf16, fp16"),
        ({"deterministic": "off"}, {}, "true or false"),
        ({"checkpoint_every_s": "10m"}, {}, "a number"),
        ({"splits": "val"}, {}, "splits names val"),
        ({"splits": "test"}, {}, "Set `checkpoint`"),
        ({"checkpoint": "/nowhere.pt"}, {}, "no checkpoint at /nowhere.pt"),
        ({"checkpoint": __file__}, {}, "is damaged"),
        ({"drop_last": True, "batch_size": 500}, {}, "leaves nothing"),
        ({}, {"make_model": labq.Trainer.make_model}, "must define make_model"),
        ({}, {"make_datasets": lambda self: {"val": [1]}}, r"the keys \['val'\]"),
        ({}, {"make_datasets": lambda self: {"train": iter([1])}}, "__len__ and __getitem__"),
        ({}, {"make_datasets": lambda self: {"train": []}}, "train is empty"),
        ({}, {"step": lambda self, model, batch: model(batch[0])}, r"shape \[48, 10\] as its loss"),
        ({}, {"extra_state": lambda self: Path("x")}, "weights_only"),
    ],
)
def test_mistakes_are_named_with_their_remedy(new, settings, methods, text):
    with pytest.raises(BadInput, match=text):
        new(type("Mine", (Digits,), methods), **settings).fit()
