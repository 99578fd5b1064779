"""An agent's acting is part of its updates' steps, and evaluation that looks like it stays evaluation."""

import math
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from under_load import repeat_until_sampled

import nbgpudiag
from nbgpudiag.measure.hooks.detail import DetailProbes
from nbgpudiag.measure.timing import bursts
from nbgpudiag.record.totals import stage_totals

LOOPS = {}


def loop(training, evaluation=()):
    """Register a loop with the sample counts that its steps must have."""
    return lambda function: LOOPS.setdefault(function.__name__, (function, list(training), list(evaluation)))


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, observations):
        return self.head(self.body(observations).relu())


def rows(count):
    return torch.randn(count, 4)


def update(loss, net):
    loss.mean().backward()
    torch.optim.SGD(net.parameters(), lr=0.0).step()


@loop([32] * 30)
def dqn(net):
    target = Policy()
    for tick in range(120):
        with torch.no_grad():
            net(rows(1)).argmax().item()
        if tick % 4 == 3:
            with torch.no_grad():
                wanted = target(rows(32))
            update(net(rows(32)) - wanted, net)


@loop([128] * 30)
def dqn_that_acts_with_gradients_on(net):
    for tick in range(300):
        net(rows(1)).argmax()
        if tick % 10 == 9:
            update(net(rows(128)), net)


@loop([64] * 30)
def double_dqn_in_evaluation_mode_on_unbatched_observations(net):
    def act():
        net.eval()
        with torch.no_grad():
            net(torch.randn(4))
        net.train()

    def learn():
        with torch.no_grad():
            wanted = net(rows(64))
        update(net(rows(64)) - wanted, net)

    for _ in range(30):
        act()
        learn()


@loop([64] * 30)
def actor_and_critic(actor):
    critic = nn.Linear(6, 1)
    target = Policy()
    for _ in range(30):
        with torch.no_grad():
            actor(rows(1))
            actions = target(rows(64))
        update(critic(torch.cat([rows(64), actions], 1)), critic)
        update(critic(torch.cat([rows(64), actor(rows(64))], 1)), actor)


@loop([128] * 48)
def ppo(net):
    for _ in range(3):
        for _ in range(40):
            with torch.no_grad():
                net(rows(1))
        for _ in range(16):
            update(net(rows(128)), net)


@loop([64] * 24)
def ppo_with_several_environments_and_one_call_site(net):
    def distribution(observations):
        return net(observations)

    for _ in range(3):
        net.eval()
        with torch.no_grad():
            for _ in range(20):
                distribution(rows(8))
        net.train()
        for _ in range(8):
            update(distribution(rows(64)), net)


@loop([64] * 24)
def ppo_whose_update_calls_the_critic_first(actor):
    critic = nn.Linear(4, 1)
    for _ in range(3):
        with torch.no_grad():
            for _ in range(30):
                actor(rows(2))
                critic(rows(2))
            critic(rows(2))
        for _ in range(8):
            update(critic(rows(64)) + actor(rows(64)), actor)


@loop([64] * 24)
def ppo_that_values_the_last_states_of_episodes(actor):
    critic = nn.Linear(4, 1)
    for _ in range(3):
        with torch.no_grad():
            for tick in range(30):
                actor(rows(4))
                for _ in range(4 if tick == 20 else 0):
                    critic(rows(1))
        for _ in range(8):
            update(actor(rows(64)) + critic(rows(64)), actor)


@loop([64] * 60)
def long_rollouts_after_random_actions(actor):
    critic = nn.Linear(6, 1)
    for round_number in range(3):
        with torch.no_grad():
            for _ in range(50 if round_number else 0):
                actor(rows(1))
        for _ in range(20):
            update(critic(torch.randn(64, 6)), critic)


@loop([20] * 12)
def ppo_with_a_loader_over_its_rollout(net):
    for _ in range(3):
        with torch.no_grad():
            for _ in range(40):
                net(rows(1))
        batches = DataLoader(rows(40), 20)
        for _ in range(2):
            for batch in batches:
                update(net(batch), net)


@loop([32] * 12, [50] * 3)
def ppo_that_is_also_evaluated(net):
    for _ in range(3):
        with torch.no_grad():
            for _ in range(20):
                net(rows(1))
        for _ in range(4):
            update(net(rows(32)), net)
        with torch.no_grad():
            net(rows(50))


@loop(range(5, 35))
def reinforce(net):
    for length in range(5, 35):
        update(torch.stack([net(rows(1)) for _ in range(length)]), net)


@loop(range(5, 35))
def reinforce_calling_forward_directly(net):
    for length in range(5, 35):
        update(torch.stack([net.forward(torch.randn(4)) for _ in range(length)]), net)


@loop([1] * 20)
def recurrent_cell_on_one_sequence(net):
    cell = nn.GRUCell(4, 4)
    for _ in range(20):
        state = torch.zeros(1, 4)
        for letter in torch.randn(6, 1, 4):
            state = cell(letter, state)
        update(state, cell)


@loop([12] * 30, [12] * 30)
def loss_estimated_on_random_batches_from_the_start(net):
    for number in range(30):
        if number % 10 == 0:
            net.eval()
            with torch.no_grad():
                for _ in range(10):
                    net(rows(12)).mean().item()
            net.train()
        update(net(rows(12)), net)


@loop([64] * 15, [1] * 90)
def evaluation_sample_by_sample(net):
    for _ in range(3):
        for _ in range(5):
            update(net(rows(64)), net)
        with torch.no_grad():
            for _ in range(30):
                net(rows(1))


@loop([64] * 15, [1] * 90)
def stored_samples_evaluated_before_training_too(net):
    held_out = rows(30)
    for _ in range(3):
        with torch.no_grad():
            for row in held_out:
                net.eval()(row[None])
        for _ in range(5):
            update(net.train()(rows(64)), net)


@loop([90] * 20, [10] * 20)
def whole_sets_in_every_epoch(net):
    for _ in range(20):
        update(net(rows(90)), net)
        with torch.no_grad():
            net(rows(10))


def infer(model, samples, calls):
    with torch.no_grad():
        for _ in range(calls):
            model(rows(samples))


# A second model's first call is part of the step before it.


@loop([], [3] * 30 + [5] * 29 + [7] * 29)
def one_model_after_another_in_one_function(net):
    others = Policy(), Policy()
    infer(net, 3, calls=30)
    infer(others[0], 5, calls=30)
    infer(others[1], 7, calls=30)


@loop([8] * 30, [6] * 57)
def samples_of_an_averaged_copy(net):
    averaged = Policy()
    for _ in range(3):
        for _ in range(10):
            update(net(rows(8)), net)
        infer(averaged, 6, calls=20)


@loop([32] * 30, [2] * 57)
def few_samples_of_an_averaged_copy_after_a_loader(net):
    averaged = Policy()
    for _ in range(3):
        for batch in DataLoader(rows(320), 32):
            update(net(batch), net)
        infer(averaged, 2, calls=20)


@loop([], [3] * 40)
def decoder_called_for_each_token(encoder):
    decoder = Policy()
    with torch.no_grad():
        for number in range(40):
            encoder(rows(3))
            infer(decoder, 3, calls=1 + number % 5)


@loop([], [3] * 60)
def ensemble_with_an_occasional_member(net):
    members = [net, Policy(), Policy()]
    for number in range(60):
        for member in members[: 3 if number % 20 == 19 else 2]:
            infer(member, 3, calls=1)


@pytest.mark.parametrize("untimed_steps", [0, 7, 1000])
@pytest.mark.parametrize("name", LOOPS)
def test_counts(name, untimed_steps, monkeypatch):
    monkeypatch.setattr(DetailProbes, "switches_left", math.inf)
    monkeypatch.setattr(bursts.Bursts, "_steps_to_skip", lambda *_: untimed_steps)
    function, training, evaluation = LOOPS[name]
    with nbgpudiag.profile() as session:
        function(Policy())

    run = session.run
    steps = run.steps
    assert steps.samples[steps.training].tolist() == training
    assert steps.samples[~steps.training].tolist() == evaluation
    assert sum(span.steps for span in run.record.spans) == len(steps)
    assert run.phases.seconds.sum() == pytest.approx(run.wall_s)
    loop_s = sum(span.seconds for span in run.record.spans if span.stage != "outside")
    assert steps.seconds.sum() == pytest.approx(loop_s, rel=1e-4)
    assert len(run.models) == bool(training)
    assert not [note for note in run.record.notes if "Error" in note]


def test_a_limit_ends_a_second_models_inference():
    first, second = Policy(), Policy()
    with nbgpudiag.profile(steps=100) as session:
        infer(first, 3, calls=50)
        infer(second, 3, calls=10_000)
    assert (len(session.run.steps), session.run.record.outcome) == (100, "stopped")


def test_the_time_of_a_rollout_is_training_time():
    """Load only adds time, so a lower bound holds on any machine."""
    net = Policy()
    with nbgpudiag.profile() as session:
        for _ in range(4):
            for _ in range(20):
                with torch.no_grad():
                    net(rows(1))
                time.sleep(0.002)
            for _ in range(8):
                update(net(rows(128)), net)

    record = session.run.record
    assert not stage_totals(record, "evaluation").seconds
    assert stage_totals(record, "training").seconds >= 3 * 20 * 0.002
    assert "evaluation" not in [finding.id for finding in session.run.findings]


@pytest.mark.parametrize(("rollouts", "steady_updates"), [(1, 14), (2, 16), (5, 64)])
def test_the_steady_loop_has_as_many_rounds_of_updates_as_rollouts(rollouts, steady_updates):
    net = Policy()
    with nbgpudiag.profile() as session:
        for _ in range(rollouts):
            for _ in range(20):
                with torch.no_grad():
                    net(rows(1))
            for _ in range(16):
                update(net(rows(128)), net)

    record = session.run.record
    assert stage_totals(record, "training").steps == record.models[0].steady_steps == steady_updates
    assert len(session.run.steps) == 16 * rollouts


def test_only_the_lines_between_actions_are_marked_as_acting():
    def simulate():
        return sum(range(100_000))

    def log():
        return max(range(100_000))

    net = Policy()
    with nbgpudiag.profile() as session:
        for round_number in range(3):
            for _ in range(8):
                with torch.no_grad():
                    net(rows(1))
                if round_number == 2:
                    repeat_until_sampled(simulate, "return sum(range(100_000))")
            update(net(rows(128)), net)
            if round_number == 1:
                repeat_until_sampled(log, "return max(range(100_000))")

    samples = session.run.record.samples
    in_acting = {sample.location.source: sample.in_acting for sample in samples if sample.location}
    assert in_acting["return sum(range(100_000))"]
    assert not in_acting["return max(range(100_000))"]
