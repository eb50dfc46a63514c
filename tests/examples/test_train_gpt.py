import pytest

from examples import train_gpt

SMALL = ["--steps=8", "--tokens=400", "--window=24", "--layers=2", "--heads=1"]


def losses(attention, *more):
    return [loss for loss, _ in train_gpt.train(train_gpt.parse([*SMALL, *more]), attention)]


def test_the_loss_falls_and_follows_the_dense_model_step_for_step():
    ours = losses("tilewise")
    assert ours == pytest.approx(losses("dense"), rel=1e-5)
    assert ours[-1] < ours[0] - 0.3
    assert ours != pytest.approx(losses("dense", "--window=25"), rel=1e-5)
