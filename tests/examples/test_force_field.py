import pytest

from examples.force_field import dense_attention, tiled_attention, train


def test_the_loss_falls_and_follows_the_dense_model_on_the_kernels_alone(caplog):
    with caplog.at_level("DEBUG", "tilewise"):
        ours = list(train(tiled_attention, steps=40, atoms=16))
    assert ours == pytest.approx(list(train(dense_attention, steps=40, atoms=16)), rel=1e-3)
    assert sum(ours[-5:]) < sum(ours[:5]) / 2
    assert "composite" not in caplog.text
