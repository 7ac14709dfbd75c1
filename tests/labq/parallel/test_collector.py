"""The Collector, with real environments and worker processes."""

import os
import time

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from labq.data import rebatch
from labq.errors import BadInput
from labq.parallel import Collector


class Clock:
    """Shows the step of its episode, in an array that it reuses. The reward is the action."""

    def __init__(self, length=3):
        self.length, self.now = length, np.zeros(1)

    def reset(self, seed=None):
        self.now[:] = 0
        return self.now, {}

    def step(self, action):
        self.now += 1
        return self.now, action[0], False, self.now[0] == self.length, {}


def constant(value):
    policy = nn.Linear(1, 1)
    nn.init.zeros_(policy.weight), nn.init.constant_(policy.bias, value)
    return policy


@pytest.mark.parametrize(("envs", "workers"), [(5, 2), (1, 3), (4, 3)])
def test_exactly_n_transitions_come_from_environments_that_take_turns(envs, workers):
    with Collector(Clock, constant(2), envs=envs, workers=workers) as collector:
        sizes = [1, 7, 2, 30]
        rollouts = [collector.collect(size) for size in sizes]
    assert [len(rollout["obs"]) for rollout in rollouts] == sizes and collector.transitions == 40
    (whole,) = rebatch(rollouts, 40)
    steps = torch.arange(40) // envs % 3
    assert whole["env"].tolist() == [row % envs for row in range(40)]
    assert whole["obs"][:, 0].tolist() == steps.tolist() and torch.equal(whole["next_obs"], whole["obs"] + 1)
    assert torch.equal(whole["truncated"], steps == 2) and not whole["terminated"].any()
    episodes = [
        each for rollout in rollouts for each in zip(rollout.episode_returns, rollout.episode_lengths, strict=True)
    ]
    assert episodes == [(6, 3)] * collector.episodes and collector.episodes == (steps == 2).sum()


def test_workers_act_with_the_weights_as_they_were_at_the_request():
    def act(policy, observations, bonus=0):
        time.sleep(0.002)
        return {"action": policy(observations) + bonus, "value": observations[:, 0]}

    policy = constant(1)
    with Collector(Clock, policy, act=act) as collector:
        collector.request(20)
        nn.init.constant_(policy.bias, 2)
        assert collector.result()["reward"].tolist() == [1] * 20
        rollout = collector.collect(4, bonus=10)
    assert rollout["reward"].tolist() == [12] * 4 and torch.equal(rollout["value"], rollout["obs"][:, 0])


def test_cartpole_rollouts_follow_the_seed_whatever_the_split():
    def roll(seed, workers):
        with Collector("CartPole-v1", envs=3, workers=workers, seed=seed) as collector:
            return collector.collect(300)

    rollout = roll(1, 1)
    torch.testing.assert_close(rollout, roll(1, 2), rtol=0, atol=0)
    starts = torch.cat([rollout["obs"][:3, 0], roll(2, 2)["obs"][:3, 0]])
    assert len(starts.unique()) == 6
    assert rollout.episode_returns == rollout.episode_lengths and len(rollout.episode_lengths) > 3
    going_on = ~rollout["terminated"][:-3]
    assert torch.equal(rollout["next_obs"][:-3][going_on], rollout["obs"][3:][going_on])


def test_nested_observations_are_kept_and_environments_are_closed(tmp_path):
    class Noted(gymnasium.Wrapper):
        def close(self):
            (tmp_path / str(os.getpid())).touch()

    def act(_, observations):
        return (observations[0] < 17).long()

    with Collector([lambda: Noted(gymnasium.make("Blackjack-v1"))] * 2, act=act) as collector:
        rollout = collector.collect(9)
    assert [part.shape for part in rollout["obs"]] == [(9,)] * 3
    assert torch.equal(rollout["action"], (rollout["obs"][0] < 17).long())
    assert sorted(int(path.name) for path in tmp_path.iterdir()) == sorted(collector.pids)


@pytest.mark.parametrize(
    ("make", "act", "text"),
    [
        (Clock, lambda *_: torch.zeros(3, 1), r"action of shape \(3, 1\) for 2 observations"),
        (Clock, lambda *_: {"logits": 0}, "must have 'action'"),
        (["CartPole-v1", "Acrobot-v1"], None, r"obs \(4,\), obs \(6,\)"),
        (Clock(), None, "a function that makes an environment"),
    ],
)
def test_misuse_of_a_collector_is_named(make, act, text):
    with pytest.raises(BadInput, match=text), Collector(make, act=act, envs=2, workers=1) as collector:
        collector.collect(4)
