"""A real `labq ui` of a Lab, and its HTTP side."""

import http.client
import json
import re

from producers.commands.ui.shelf import key_of
from results.rundir import RunDir
from tests.waiting import wait_until


class Ui:
    def __init__(self, lab, **env):
        self.process = lab.spawn("labq", "ui", "--port", "0", **env)

        def address():
            assert self.process.poll() is None, self.process.log.read_text()
            return re.search(r"^http://127.0.0.1:(\d+)/#token=(\S+)\n", self.process.log.read_text(), re.MULTILINE)

        found = wait_until(address, "labq ui to listen", 120)
        self.url, self.port, self.token = found[0].strip(), int(found[1]), found[2]

    def request(self, path, body=None, **headers):
        """A POST with the token if there is a body. Gives the reply, with its bytes as `data`."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=150)
        own = {} if body is None else {"Authorization": f"Bearer {self.token}"}
        text = body if body is None or isinstance(body, str) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, text, own | headers)
        reply = connection.getresponse()
        reply.data = reply.read()
        connection.close()
        return reply

    def ask(self, name, status=200, **arguments):
        reply = self.request(f"/api/{name}", arguments)
        assert reply.status == status, reply.data
        return json.loads(reply.data)


def key(run):
    return key_of(RunDir(run))
