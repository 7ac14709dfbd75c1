"""Copying a Python environment from the hub to a host, file by file (see docs/howto/host-environments.md).

On the hub, survey.py and interpreter.py list what an environment consists of, in the parts of parts.py. bootstrap.py
sends labq's own over SSH, and serving.py answers a worker that asks for its jobs'.

On the host, build.py puts the parts together. It, installer.py, manifest.py, relocate.py and probe.py use only the
standard library and run on Python 3.6, since they must work before labq is there.
"""
