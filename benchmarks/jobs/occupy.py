"""Stay on a card for about argv[2] seconds, and keep a record of that in the folder argv[1].

A child does it, and heeds no SIGTERM, so that it outlives a killed worker and runner as a data loader may.
"""

import os
import random
import signal
import sys
import time

signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork():
    os.wait()
else:
    until = time.time() + float(sys.argv[2]) * random.uniform(0.5, 1.5)
    with open(os.path.join(sys.argv[1], f"{os.getpid()}-{until}"), "w", buffering=1) as record:
        print(os.environ["LABQ_GPU_UUIDS"], file=record)
        while (now := time.time()) < until:
            print(now, file=record)
            time.sleep(0.02)
