"""nap.py LOG SECONDS: sleep, and note from when to when."""

import sys
import time

began = time.time()
time.sleep(float(sys.argv[2]))
with open(sys.argv[1], "a") as log:
    log.write(f"{began} {time.time()}\n")
