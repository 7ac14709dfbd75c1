"""How a run is placed on a hub and the hosts that it remembers."""

import json

import pytest

from broker.hosts import Card, Host, shortfall
from broker.remote import registry
from broker.remote.layout import RemoteHost
from labq.errors import BadInput
from labq.model.spec import Plan, Policy, Resources, Stage
from producers.submitting.placement import choose_hosts, fit_to_hosts


def machine(name, cards):
    found = Host(name, name, [], 4, 4, [Card(index, f"GPU-{name}{index}", "X", 1 << 34) for index in range(cards)])
    return found if name == "hub" else registry.offer_of(found, name)


def plan_of(resources=None, hosts=None):
    return Plan("p", "/src", "python", {"main": Stage(resources=resources or Resources())}, policy=Policy(hosts=hosts))


def placed(hosts, **resources):
    request = fit_to_hosts(plan_of(Resources(**resources)), hosts, print).stages["main"].resources
    return request.gpus, [host.name for host in hosts if not shortfall(host, request)]


@pytest.fixture(autouse=True)
def own_home(monkeypatch, tmp_path):
    monkeypatch.setenv("LABQ_HOME", str(tmp_path))
    for name in ("LABQ_BROKER", "CELERY_BROKER_URL", "SLURM_JOB_ID", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    with registry.editing() as known:
        known.hosts["gpu1"] = registry.Entry(RemoteHost("gpu1", "/x"), "python", machine("gpu1", 2))


def test_jobs_get_cards_if_any_host_has_them():
    assert placed([machine("hub", 0), machine("gpu1", 2)]) == (1, ["gpu1"])
    assert placed([machine("hub", 0), machine("gpu1", 0)]) == (0, ["hub", "gpu1"])


def test_the_submitters_visible_cards_limit_only_the_hub(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert placed([machine("hub", 2), machine("gpu1", 2)], gpus=2) == (2, ["gpu1"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert placed([machine("hub", 2), machine("gpu1", 2)]) == (1, ["gpu1"])
    assert placed([machine("hub", 2), machine("gpu1", 0)]) == (0, ["hub", "gpu1"])


def test_what_no_host_could_run_is_refused():
    hosts = [machine("hub", 0), machine("gpu1", 2)]
    with pytest.raises(BadInput, match="gpu1 has only GPU 0"):
        placed(hosts, gpus=3)
    with pytest.raises(BadInput, match="needs 3 workers, and this run has 2 hosts"):
        placed(hosts, nodes=3)
    with pytest.raises(BadInput, match="hub has none"):
        placed(hosts, nodes=2)


def test_an_unknown_host_gets_the_nearest_name():
    assert choose_hosts(plan_of(hosts=["local"]), print) == {}
    with pytest.raises(BadInput, match="Did you mean `gpu1`"):
        choose_hosts(plan_of(hosts=["gpul"]), print)


@pytest.mark.parametrize(("name", "value"), [("LABQ_BROKER", "redis://127.0.0.1:1"), ("SLURM_JOB_ID", "7")])
def test_another_cluster_says_that_it_does_not_use_the_hosts(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    said = []
    assert choose_hosts(plan_of(), said.append) == {}
    assert "does not use gpu1" in said[0]
    with pytest.raises(BadInput, match="are not used"):
        choose_hosts(plan_of(hosts=["gpu1"]), print)


@pytest.mark.parametrize(("text", "cause"), [(json.dumps({"version": 2}), "Upgrade labq"), ("{", "damaged")])
def test_a_registry_that_cannot_be_read_is_not_taken_for_an_empty_one(text, cause):
    registry.path().write_text(text)
    with pytest.raises(BadInput, match=cause):
        registry.load()
