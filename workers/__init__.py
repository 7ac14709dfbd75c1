"""The Celery worker, one per host: `celery -A workers worker -Q gpu`. Nothing here is for import by users.

A message's way: hooks (Celery's side) -> dispatch (book, claim, run, report) -> admission and allocation (cards) ->
attempt and ranks -> launch and runner (the job's processes) -> verdict. `worker` is the daemon's heartbeat and its
stopping. Celery finds the app in workers/celery.py.
"""
