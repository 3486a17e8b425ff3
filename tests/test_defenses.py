from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest

from fedsim.config import Policy
from fedsim.core.errors import InputError
from fedsim.core.tensors import norm
from fedsim.defenses import Clip, Noise, Prune, build_defenses, defend
from helpers import make

vectors = st.lists(st.floats(-1e6, 1e6, width=32), min_size=1, max_size=30).map(torch.tensor)
updates = st.dictionaries(st.sampled_from("abc"), vectors, min_size=1)


def flat(update):
    return torch.cat(list(update.values()))


def policy(**places):
    return build_defenses(Policy.model_validate(places), Path())


@given(updates, st.floats(1e-3, 1e3))
def test_clip_only_ever_shortens(update, bound):
    clipped = Clip(max_norm=bound).apply(update)
    assert norm(clipped) == pytest.approx(min(norm(update), bound), rel=1e-5, abs=1e-30)
    assert (flat(clipped) * flat(update) >= 0).all()


@given(updates, st.floats(0.01, 1))
def test_prune_keeps_the_largest_entries_unchanged(update, keep):
    before, after = flat(update), flat(Prune(keep=keep).apply(update))
    count = max(1, round(keep * len(before)))
    assert ((after == before) | (after == 0)).all()
    assert after.count_nonzero() == min(count, before.count_nonzero())
    assert after.abs().topk(count).values.tolist() == before.abs().topk(count).values.tolist()


@pytest.mark.parametrize("defense", [Clip(max_norm=1), Prune(keep=0.5), Noise(multiplier=0)])
def test_zero_updates_and_counters_pass_through(defense):
    update = {"weight": torch.zeros(3, 2), "scalar": torch.tensor(0.0), "count": torch.tensor(7)}
    torch.testing.assert_close(defense.apply(update), update)


@pytest.mark.parametrize("defense", [Clip(max_norm=1), Prune(keep=0.2), Noise(multiplier=1)])
def test_no_defense_hides_nan(defense):
    assert defense.apply({"w": torch.tensor([1, 2, torch.nan, 3, 4])})["w"].isnan().any()


@pytest.mark.parametrize(("clip", "std"), [([{"name": "clip", "max_norm": 3}], 1.5), ([], 0.5)])
def test_noise_is_gaussian_and_scaled_by_the_clip(clip, std):
    chain = policy(client=[*clip, {"name": "noise", "multiplier": 0.5}]).client
    noise = make(lambda: defend({"a": torch.zeros(20_000), "b": torch.zeros(20_000)}, chain))
    assert kstest(flat(noise) / std, "norm").pvalue > 0.01
    assert torch.corrcoef(torch.stack(list(noise.values())))[0, 1].abs() < 0.03


def test_the_server_clips_each_update_and_noises_the_mean():
    built = policy(server=[{"name": "clip", "max_norm": 2}, {"name": "noise", "multiplier": 1}])
    assert (built.server_each, built.server_mean) == ([Clip(max_norm=2)], [Noise(multiplier=1, scale=2)])


@pytest.mark.parametrize(("name", "key"), [("clip", "max_norm"), ("noise", "multiplier"), ("prune", "keep")])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1, "1", True])
def test_senseless_settings_are_refused(name, key, value):
    with pytest.raises(InputError, match=key):
        policy(client=[{"name": name, key: value}])
