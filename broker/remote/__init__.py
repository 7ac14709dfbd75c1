"""Hosts that are reached by SSH and share no disk (see docs/howto/hosts.md). Private.

The submitting host is the hub. Its one connection to a host forwards two Unix sockets there: Redis's, for an ordinary
Celery worker, and that of wire.py, through which the worker fetches what its jobs need and sends their files home.
What runs on the host is in workers/remote/.
"""
