"""Describes a machine to the NVML stand-in.

machine = Machine(tmp_path / "nvml.json", cards=2)
subprocess.Popen(worker, env=os.environ | machine.env)
machine.add_process(0, pid=1)    # a stranger takes card 0, while the worker runs
"""

import json
import os
from pathlib import Path

GIB = 1 << 30


class Machine:
    """Faults are NVML's error names without `NVML_ERROR_`, such as "GPU_IS_LOST". `fault` is that of `nvmlInit`."""

    def __init__(self, path, cards=2, memory=16 * GIB, fault=None):
        self.path = Path(path)
        self.uuids = [f"GPU-{index + 1:x}bcdef00-1111-2222-3333-444444444444" for index in range(cards)]
        blank = {"name": "Stand-in", "memory": memory, "unlisted": 0, "processes": [], "fault": None, "faults": {}}
        blank |= {"busy": 0, "mode": 0, "mig": None}  # per cent, NVML's compute mode, and its MIG mode if any
        self._state = {"fault": fault, "missing": [], "cards": [{**blank, "uuid": uuid} for uuid in self.uuids]}
        self._state["cuda"] = 12040
        self._write()

    @property
    def env(self):
        """Add this to a worker's environment, and leave CUDA_VISIBLE_DEVICES out of it."""
        search = filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")])
        locks = f"{self.path}.locks"  # each machine has a meeting place of its own
        return {"LABQ_TEST_NVML": str(self.path), "LABQ_LOCKS": locks, "PYTHONPATH": os.pathsep.join(search)}

    def set_card(self, index, **changes):
        """Set `memory`, `unlisted` (bytes of no process), `busy`, `mode`, `bus`, `processes`, `fault` or `faults`."""
        self._state["cards"][index].update(changes)
        self._write()

    def add_process(self, index, pid=1, memory=GIB, kind="compute"):
        """Put a process, by default a stranger's, on a card. `kind` is "compute" or "graphics"."""
        listed = self._state["cards"][index]["processes"]
        self.set_card(index, processes=[*listed, {"pid": pid, "memory": memory, "kind": kind}])

    def clear(self, index):
        self.set_card(index, processes=[], unlisted=0, fault=None, faults={})

    def lacks(self, *symbols):
        """Make the driver an old one, without these C functions."""
        self._state["missing"] = symbols
        self._write()

    def _write(self):
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(self._state))
        partial.replace(self.path)
