"""A replayed step does what the step itself does, and a step that a replay would get wrong is not replayed."""

import pytest
import torch
from test_methods import of_model, update_of
from test_on_a_gpu import UPDATES, through

from fedsim.attacks.analysis.pipeline import estimate_gradient
from fedsim.attacks.matching.loop import Matching, _Search
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.attacks.numerics.kernels import _writer
from fedsim.attacks.numerics.low_rank import is_white
from fedsim.attacks.numerics.optimize import Variable, _Adam, minimise
from fedsim.attacks.numerics.recording import Occasionally, Recording
from fedsim.core.seeds import seeded
from fedsim.core.spaces import SequenceSpace
from helpers import attack, mlp, noisy, observe

MATCHED = UPDATES | {kind: lambda kind=kind: update_of(kind) for kind in ("image", "patches", "table", "sequence")}
MATCHED["square sequence"] = lambda: of_model("gru", SequenceSpace(shape=(3, 2)), 3, hidden=16, readout="mean")
RUN_IN_FULL = {
    "lstm": lambda: of_model("lstm", SequenceSpace(shape=(3, 2)), 2, hidden=16),
    "abs": lambda: through(mlp(activation=torch.nn.Softsign)),
}


@pytest.mark.parametrize("update", RUN_IN_FULL)
def test_a_model_that_cannot_be_replayed_is_searched_all_the_same(update):
    result = attack("cosine", RUN_IN_FULL[update](), steps=80)
    assert (result.residual < 0.1, [note for note in result.notes if "crashed" in note]) == (True, [])


@pytest.mark.parametrize("fault", ["wrong", "crash"])
def test_a_faulty_replay_is_noticed_and_leaves_no_trace(monkeypatch, fault):
    def search(replay):
        value = torch.ones(8)
        minimise(lambda _: [(value - 3).square().sum()] * 2, [Variable(value, 0.01)], 80, Deadline(), replay=replay)
        return value

    def faulty(kernel, varying):
        return (lambda: kernel.results[0].detach().add_(9)) if fault == "wrong" else lambda: torch.ones(2).view(3)

    monkeypatch.setattr("fedsim.attacks.numerics.recording.repeater", faulty)
    assert torch.equal(search(True), search(False))


@pytest.mark.parametrize("update", MATCHED)
def test_a_replay_gives_the_gradient_at_other_inputs(update):
    with seeded(0, "test"):
        estimate = estimate_gradient(MATCHED[update](), torch.device("cpu"))
        search = _Search(Matching(masked=False)._fitted(estimate), [estimate], estimate.samples)

        def recorded():
            search._excess = -1.0, None
            loss = search._loss(0.5)[0].sum()
            return loss.detach(), *torch.autograd.grad(loss, search.inputs)

        recorded()
        recording = Recording(recorded, [search.inputs])
        before = recording.result[1].clone()
        with torch.no_grad():
            search.inputs.copy_(estimate.feasible.typical(estimate.samples))
    assert recording.replayable
    (loss, gradient), (expected_loss, expected) = recording(), recorded()
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-4)
    assert (gradient - expected).norm() < 1e-3 * expected.norm() < (before - expected).norm()


def test_replayed_steps_of_adam_follow_the_schedule():
    def search(replay):
        value, matrix = torch.ones(64, 256), torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
        adam, recording = (
            _Adam(lambda _: [(value @ matrix).sin().mean()] * 2, [Variable(value, 0.1, torch.relu_)]),
            None,
        )
        for step in range(6):
            adam.schedule(step, step / 6)
            if not replay:
                adam.step(0.0)
            elif recording:
                recording()
            else:
                recording = Recording(lambda: adam.step(0.0), [value, *adam.lengths])
        return value.detach()

    assert (search(True) - search(False)).abs().median() < 1e-4 < (search(True) - 1).abs().median()


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * x.sum().item(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x.tolist()[0],
        lambda x: x * float(x.numpy()[0]),
        lambda x: x[x > 0].sum(),
        lambda x: x.nonzero().sum(),
        lambda x: x + torch.randn(3),
        lambda x: torch.eye(3).to_sparse() @ x,
    ],
)
def test_a_step_that_depends_on_python_or_on_chance_is_not_replayed(step):
    value = torch.ones(3)
    assert not Recording(lambda: step(value), [value]).replayable


def test_a_constant_may_be_read_and_a_fresh_tensor_is_fresh_in_each_replay():
    value, constant = torch.ones(3), torch.tensor([2.0, 0.0, 1.0])

    def step():
        return torch.tensor(1.0).add_(torch.zeros(3).add_(value[constant.long()]).sum() * constant.max().item())

    recording = Recording(step, [value])
    value.fill_(2)
    assert [recording().item() for _ in range(2)] == [13, 13]


def test_an_occasional_part_keeps_its_period():
    total, at_times = torch.zeros(2), Occasionally(3)

    def step():
        total[0] += 1
        at_times(lambda: total[1].add_(1))

    recording = Recording(step, [])
    for _ in range(7):
        recording()
    assert total.tolist() == [8, 4]  # when it was recorded, and in steps 2, 5 and 8


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("shape", [(256, 785), (64, 40), (512, 3073)])
def test_white_noise_is_told_from_noise_with_a_direction_in_it(shape, seed):
    with seeded(seed, "test"):
        noise, sides = 1e-20 * torch.randn(shape), [torch.nn.functional.normalize(torch.randn(n), dim=0) for n in shape]
    assert is_white(noise) or min(shape) < 100
    assert not is_white(noise + 1.5e-20 * sum(side**0.5 for side in shape) * torch.outer(*sides))


@pytest.mark.parametrize(("snr", "searched"), [(-12, True), (-45, False)])
def test_auto_searches_the_hull_unless_noise_hides_every_direction(snr, searched):
    plain = UPDATES["plain"]()
    notes = attack("auto", observe(plain.model, noisy(plain.update, snr), samples=4), steps=3).notes
    assert any("Searched the affine hull" in note for note in notes) == searched


@pytest.mark.parametrize(
    ("name", "overload", "writer"),
    [("sum", "dim_IntList", "IntList_out"), ("clamp_min", "default", "out"), ("clamp_min", "Tensor", "Tensor_out")],
)
def test_a_kernel_is_repeated_by_the_form_that_takes_its_arguments(name, overload, writer):
    packet = getattr(torch.ops.aten, name)
    assert _writer(getattr(packet, overload)) == (getattr(packet, writer), ["out"])
