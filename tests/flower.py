"""A real Flower of a Lab, and its HTTP side."""

import base64
import json
import time
import urllib.error
import urllib.request
from contextlib import suppress

from tests.lab import free_port
from tests.waiting import wait_until

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Flower:
    def __init__(self, lab, command=("labq", "flower"), **env):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = lab.spawn(*command, f"--port={self.port}", **env)
        self.login = None

        def answers():
            assert self.process.poll() is None, self.process.log.read_text()
            with suppress(OSError):
                return self.ask("/healthcheck")[0] == 200

        wait_until(answers, "Flower to answer", 90)
        kept = [path.read_text().strip() for path in lab.root.glob("home/*/flower-login")]
        self.login = env.get("FLOWER_BASIC_AUTH") or next(iter(kept), None)

    def ask(self, path, data=None, *, logged_in=True):
        """The status and the text of a page."""
        headers = {}
        if self.login and logged_in:
            headers["Authorization"] = f"Basic {base64.b64encode(self.login.encode()).decode()}"
        try:
            with _DIRECT.open(urllib.request.Request(self.url + path, data, headers), timeout=60) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def wait_for(self, job, state, attempt=1, result=""):
        """The task of an attempt, once it shows in that state, and with that in its result."""
        seen = []

        def shown():
            time.sleep(0.1)
            tasks = json.loads(self.ask("/api/tasks")[1]).values()
            seen[:] = [task for task in tasks if f"'job': '{job}', 'attempt': {attempt}," in (task["kwargs"] or "")]
            return next((task for task in seen if task["state"] == state and result in (task["result"] or "")), None)

        try:
            return wait_until(shown, f"{job} to show as {state}", 60)
        except AssertionError as error:
            raise AssertionError(f"{error}; it is {seen}") from None

    def terminate(self, task):
        return self.ask(f"/api/task/revoke/{task['uuid']}", b"terminate=true")
