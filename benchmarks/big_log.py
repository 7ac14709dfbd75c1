"""Time and peak memory of reading a metric from a 1 GB log, beside grep."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

LOG_BYTES = 1 << 30
READER = """
import sys
from pathlib import Path
from labq.model.spec import Metric, Stage
from labq.reading.metrics import read_metrics
from labq.reading.sources import Sources
from labq.model.paths import AttemptDir
folder, text, keep = sys.argv[1:]
stage = Stage(metrics=[Metric("m", text=text, keep=keep)])
reading = read_metrics(Sources(stage, AttemptDir(Path(folder)), [Path(folder)], is_complete=True))
print(reading.values["m"])
"""
CASES = {
    "last match, near the end": ("loss: {}", "last", "0.25"),
    "last match, on the first line": ("accuracy: {}%", "last", "82.3"),
    "keep: min, a match on every line": ("loss: {}", "min", "0.125"),
}


def measure(argv):
    """A command's output, CPU seconds and peak memory in MB."""
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as child:
        output = child.stdout.read().strip()
        usage = os.wait4(child.pid, 0)[2]
    return output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main():
    line = b"epoch 12 [ 340/1000] time 0.123 (0.125) data 0.001 (0.002) lr 1.0e-03 loss: 0.25 eta 0:12:34\n"
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log.txt"), "wb") as log:
        log.write(b"accuracy: 82.3% loss: 0.125\n")
        while log.tell() < LOG_BYTES:
            log.write(line * 10_000)
        log.flush()
        grep_s = measure(["grep", "-cE", "loss: [0-9.]+", log.name])[1]
        print(f"{'grep -c':34} {grep_s:5.1f} s of CPU")
        for name, (text, keep, expected) in CASES.items():
            output, seconds, megabytes = measure([sys.executable, "-c", READER, folder, text, keep])
            assert output == expected, output
            print(f"{name:34} {seconds:5.1f} s of CPU, {seconds / grep_s:4.1f} x grep, {megabytes:3.0f} MB")


if __name__ == "__main__":
    main()
