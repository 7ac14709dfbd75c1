"""Learn CartPole with PPO, from the rollouts of a `labq.parallel.Collector`. Random actions score about 22 of 500."""

import statistics

import torch
from torch import nn
from torch.distributions import Categorical

import labq

ENVS, STEPS = 16, 64  # of a rollout
DISCOUNT, TRACE_DECAY, CLIP = 0.98, 0.8, 0.2


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def act(policy: nn.Module, observations: torch.Tensor) -> dict[str, torch.Tensor]:
    """Runs in the workers. What it returns beside `action` is kept in the rollout too."""
    choices = Categorical(logits=policy(observations), validate_args=False)
    action = choices.sample()
    return {"action": action, "log_prob": choices.log_prob(action)}


@torch.no_grad()
def add_advantages(rollout: labq.parallel.Rollout, critic: nn.Module) -> None:
    values, next_values = critic(rollout["obs"])[:, 0], critic(rollout["next_obs"])[:, 0]
    advantages = (rollout["reward"] + DISCOUNT * next_values * ~rollout["terminated"] - values).view(STEPS, ENVS)
    goes_on = ~(rollout["terminated"] | rollout["truncated"]).view(STEPS, ENVS)
    for step in reversed(range(STEPS - 1)):
        advantages[step] += DISCOUNT * TRACE_DECAY * goes_on[step] * advantages[step + 1]
    rollout["advantage"] = advantages.flatten()
    rollout["target"] = rollout["advantage"] + values


def loss(batch: dict[str, torch.Tensor], policy: nn.Module, critic: nn.Module) -> torch.Tensor:
    ratio = (Categorical(logits=policy(batch["obs"])).log_prob(batch["action"]) - batch["log_prob"]).exp()
    advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
    gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
    return nn.functional.mse_loss(critic(batch["obs"])[:, 0], batch["target"]) - gain


def train(lr: float = 3e-3, seed: int = 1, updates: int = 40) -> dict[str, float]:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    policy, critic = network(2), network(1)
    optimizer = torch.optim.Adam([*policy.parameters(), *critic.parameters()], lr=lr)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, updates)
    returns: list[float] = []
    with labq.parallel.Collector("CartPole-v1", policy, act=act, envs=ENVS, workers=2, seed=seed) as collector:
        for _ in range(updates):
            rollout = collector.collect(STEPS * ENVS)
            add_advantages(rollout, critic)
            for batch in labq.data.rebatch([rollout] * 6, 256, shuffle_buffer=STEPS * ENVS):
                optimizer.zero_grad()
                loss(batch, policy, critic).backward()
                optimizer.step()
            schedule.step()
            returns = (returns + rollout.episode_returns)[-ENVS:]
            labq.log(step=collector.transitions, episode_return=statistics.mean(returns))
    return {"episode_return": statistics.mean(returns), "episodes": collector.episodes}


if __name__ == "__main__":
    print(train())
