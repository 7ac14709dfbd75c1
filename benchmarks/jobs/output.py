"""output.py MEGABYTES: write a file of that size which does not compress, and say from when to when."""

import os
import sys
import time

print("began:", time.time())
block = os.urandom(1_000_000)
with open(os.path.join(os.environ["LABQ_OUT"], "model.bin"), "wb") as file:
    for _ in range(int(sys.argv[1])):
        file.write(block)
print("ended:", time.time())
