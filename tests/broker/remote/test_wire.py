import os
import threading

import pytest

from broker.remote.wire import Hub, LinkDown, Refused, Server
from tests.waiting import wait_until


@pytest.fixture
def serve(tmp_path_factory):
    path, servers = tmp_path_factory.mktemp("wire") / "s", []

    def start(**handlers):
        servers.append(Server(path, "gpu1", handlers))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01]).start()
        return Hub(str(path))

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_streams_go_both_ways_whole_and_the_line_serves_again(serve):
    def reverse(call):
        call.reply.write(call.body.read()[::-1])
        return [call.host, call.args]

    hub, data = serve(reverse=reverse), os.urandom(1_500_000)
    for sent in (data, b"", data[:5]):
        got = []
        answer = hub.call(
            "reverse",
            {"a": 1},
            send=lambda body, sent=sent: body.write(sent),
            receive=lambda reply, got=got: got.append(reply.read()),
        )
        assert (answer, got) == (["gpu1", {"a": 1}], [sent[::-1]])


def test_a_reply_that_fails_halfway_is_a_refusal_and_no_short_file(serve):
    def fail(call):
        call.reply.write(b"half")
        raise OSError("the disk is gone")

    with pytest.raises(Refused, match="the disk is gone"):
        serve(fail=fail).call("fail", {}, send=lambda body: body.write(bytes(2_000_000)), receive=lambda it: it.read())


def test_a_body_that_is_cut_never_passes_for_a_whole_one(serve):
    seen = []

    def keep(call):
        try:
            seen.append(call.body.read())
        except LinkDown:
            seen.append("cut")
            raise

    def send(body):
        body.write(bytes(1_000_000))
        raise KeyError

    with pytest.raises(KeyError):
        serve(keep=keep).call("keep", {}, send=send)
    wait_until(lambda: seen, "the hub to notice")
    assert seen == ["cut"]


def test_no_hub_is_a_link_that_is_down(tmp_path):
    with pytest.raises(LinkDown):
        Hub(str(tmp_path / "none")).call("any", {})
