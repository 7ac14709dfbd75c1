"""What a run with no metrics ends with."""

import pytest

from producers.terminal.found_numbers import numbers_in_log

SCRIPT = """
    import sys
    x = int(sys.argv[1])
    print(f"epoch 1 val loss 0.5 acc 0.{x}")
    print({"test_acc": x / 100})
    if x == 1:
        print("only here: 0.25")
"""


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("step 10: train loss 4.1, val loss 4.2\n", {"train_loss": "4.1", "val_loss": "4.2"}),
        ("global_step=488, episodic_return=[22.]\nSPS: 310\n", {"episodic_return": "22"}),
        ("2026-01-02 10:00:03,123 INFO \x1b[1mtop1\x1b[0m:   71\r\n", {"top1": "71"}),
        ("ece=tensor(0.125), kappa -1e-3, solved 53%\n", {"ece": "0.125", "kappa": "-1e-3", "solved": "53"}),
        ("acc: 0.5\ntest acc: 0.5\n", {"test_acc": "0.5"}),
        ("Python 3.11.2, 1,000 samples, epoch 3/10, lr 0.1, wall 0:01:23.50, done in 3.2s\n", {}),
        ("100%|███| 10/10 [00:01<00:00, 9.1it/s, loss=0.3]\n", {}),
    ],
)
def test_results_are_found_and_times_counters_and_bars_are_not(tmp_path, output, expected):
    (log := tmp_path / "log.txt").write_bytes(output.encode())
    assert {metric.name: number for metric, (_, number) in numbers_in_log(log).items()} == expected


def test_only_the_end_of_a_huge_log_is_read(tmp_path):
    with open(log := tmp_path / "log.txt", "wb") as file:
        file.seek(10**11)
        file.write(b"\nloss 0.5\n")
    assert [metric.text for metric in numbers_in_log(log)] == ["loss {}"]
    log.unlink()


def test_the_lines_to_paste_fill_the_table_and_run_nothing_again(lab):
    lab.write("train.py", SCRIPT)
    lab.config(command="python train.py {x}", grid={"x": [1, 2]})
    _, lines, command = lab.labq("grid", "sweep.yaml").stderr.split("\n\n")
    with open(lab.dir / "sweep.yaml", "a") as config:
        config.write(lines)
    assert "no metrics" not in lab.run("bash", "-c", command.splitlines()[-1]).stderr
    assert [(row["val_acc_mean"], row["test_acc_mean"]) for row in lab.summary()] == [("0.2", "0.02"), ("0.1", "0.01")]
    assert [row["attempts"] for row in lab.results()] == ["1", "1"]


def test_a_run_with_no_config_file_gets_one_command_and_a_single_job_none(lab):
    lab.write("train.py", SCRIPT)
    lab.write("cmds.txt", "python train.py 1\npython train.py 2\n")
    advice = lab.labq("run", "--file", "cmds.txt").stderr
    lab.run("bash", "-c", advice[advice.index("labq resume") :])
    found = [(row["val_acc"], row["test_acc"], row["attempts"]) for row in lab.results()]
    assert found == [("0.1", "0.01", "1"), ("0.2", "0.02", "1")]
    assert "no metrics" not in lab.labq("run", "--", "python", "train.py", "1").stderr


def test_the_advice_for_a_printed_dict_is_readable_and_works(lab):
    lab.write("train.py", "print({'eval_loss': 0.25})")
    lab.write("cmds.txt", "python train.py 1\npython train.py 2\n")
    advice = lab.labq("run", "--file", "cmds.txt").stderr
    assert "--set \"metrics.eval_loss='eval_loss': {}\"" in advice
    lab.run("bash", "-c", advice[advice.index("labq resume") :])
    assert [row["eval_loss"] for row in lab.results()] == ["0.25", "0.25"]
