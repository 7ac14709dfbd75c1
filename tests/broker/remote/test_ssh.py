"""The connection to a host, against a real sshd."""

import socket

import pytest

from broker.remote.ssh import Connection, LoginRefused, Unreachable, check_name, socket_folder
from labq.errors import BadInput


@pytest.fixture
def hosts(ssh_hosts, monkeypatch):
    for name in ("LABQ_SSH", "LABQ_HOME"):
        monkeypatch.setenv(name, ssh_hosts.lab.env[name])
    return ssh_hosts


@pytest.mark.parametrize("name", ["-oProxyCommand=x", "a b", "a;b", "", "local", "a\n", "$(a)"])
def test_a_name_is_never_an_option_or_a_command(name):
    with pytest.raises(BadInput):
        check_name(name)


@pytest.mark.heavy
@pytest.mark.parametrize("isolated", [False, True])
def test_commands_share_one_connection_and_arrive_as_they_are_written(hosts, isolated):
    host, connection = hosts.start("gpu1", isolated=isolated), Connection("gpu1")
    done = connection.run("printf '%s\\n' 'a\\tb!' \"$HOME\"\ncat; exit 3", send=lambda to: to.write(b"\0data"))
    assert (done.returncode, done.stdout) == (3, f"a\\tb!\n{host.home_inside}\n\0data".encode())
    assert connection.run(f"test -e {__file__}").returncode == isolated
    assert host.relay.connections == 1
    host.relay.down()
    with pytest.raises(Unreachable):
        connection.run("true")
    host.relay.heal()
    assert connection.run("id -un").stdout.decode().strip() == host.user


@pytest.mark.heavy
def test_a_key_that_is_refused_is_told_from_a_host_that_is_down(hosts):
    hosts.start("gpu1", sshd={"AuthorizedKeysFile": "none"})
    with pytest.raises(LoginRefused, match="Permission denied"):
        Connection("gpu1").open()


@pytest.mark.heavy
def test_a_socket_can_be_forwarded_again_on_the_same_connection(hosts):
    hosts.start("gpu1")
    connection, here, there = Connection("gpu1"), socket_folder() / "here", socket_folder() / "there"
    connection.open()
    with socket.create_server(str(here), family=socket.AF_UNIX) as server:
        server.settimeout(30)
        for _ in range(2):
            connection.cancel({str(there): here})
            there.unlink(missing_ok=True)
            connection.forward({str(there): here})
            with socket.socket(socket.AF_UNIX) as client:
                client.connect(str(there))
                client.sendall(b"x")
                with server.accept()[0] as served:
                    assert served.recv(1) == b"x"
