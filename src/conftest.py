import socket

import pytest


@pytest.fixture(autouse=True)
def one_rank(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """The examples of `tilewise.distributed` run in a group of this process alone."""
    if "distributed" in request.path.parts:
        import torch.distributed as dist

        monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
        store = request.getfixturevalue("tmp_path") / "store"
        dist.init_process_group("gloo", store.as_uri(), rank=0, world_size=1)
        request.addfinalizer(dist.destroy_process_group)
