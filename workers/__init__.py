"""The Celery worker, one per host: `celery -A workers worker -Q gpu`. Nothing here is for import by users.

A message's way: hooks (Celery's side) -> worker (the daemon's life) -> admission and allocation (cards) -> attempt
(claim, run, report) -> launch and runner (the job's processes). Celery finds the app in workers/celery.py.
"""
