"""Runs as each Python process of a job starts. Any Python can parse it, since a job may start an old one."""

import os
import sys

if sys.version_info >= (3, 8):  # noqa: UP036
    __import__("_labq_imports")

    if "LABQ_FROZEN" in os.environ:
        __import__("_labq_rmtree")
        __import__("_labq_reads").install()

    if "LABQ_NOTE" in os.environ:  # for the job's top process alone
        __import__("_labq_watch").Watch(os.environ.pop("LABQ_NOTE"), os.environ.pop("LABQ_DRAFT", None))

    if "LABQ_DEBUG" in os.environ:
        __import__("_labq_debug")

    if "LABQ_WANDB" in os.environ:
        __import__("_labq_wandb")

    if "LABQ_STACKS_AT" in os.environ:  # a rank's timeout. This needs no signal, and works in a hung collective
        left_s = float(os.environ["LABQ_STACKS_AT"]) - __import__("time").time()
        if left_s > 0:
            __import__("faulthandler").dump_traceback_later(left_s, file=2)
elif os.path.exists(os.environ.get("LABQ_CONTEXT", "") + ".reads"):  # this Python is too old to take notes
    with open(os.environ["LABQ_CONTEXT"] + ".reads", "ab") as notes:
        notes.write(b"Upython\0")

here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]

# This file hides the environment's own sitecustomize, which runs now.
ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", ours)
