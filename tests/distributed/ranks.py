"""Real processes, joined by gloo on the loopback interface, that run what a test sends them."""

import datetime
import multiprocessing
import os
import pickle
import socket

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
PATIENCE = 120  # seconds, after which a rank counts as hung
# In the smaller groups a rank's number is not its number in the world.
MEMBERS = {1: [2], 2: [1, 3], 3: [0, 1, 3], 4: [0, 1, 2, 3]}


class Ranks:
    def __init__(self, store):
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for rank in MEMBERS[4]:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, store, rank), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def outcomes(self, size, function, *arguments):
        """What `function(group, *arguments)` returns or raises on each rank; None if it died."""
        pipes = [self._pipes[rank] for rank in MEMBERS[size]]
        for pipe in pipes:
            pipe.send_bytes(pickle.dumps((size, function, arguments)))
        return [_receive(pipe) for pipe in pipes]

    def run(self, size, function, *arguments):
        outcomes = self.outcomes(size, function, *arguments)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def _receive(pipe):
    assert pipe.poll(PATIENCE), "a rank hangs"
    try:
        return pickle.loads(pipe.recv_bytes())
    except EOFError:
        return None


def _serve(pipe, store, rank):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE / 2)
    dist.init_process_group("gloo", store.as_uri(), timeout, world_size=4, rank=rank)
    groups = {size: dist.new_group(MEMBERS[size], timeout) for size in (1, 2, 3)} | {4: None}
    while True:
        size, function, arguments = pickle.loads(pipe.recv_bytes())
        try:
            outcome = function(groups[size], *arguments)
        except Exception as error:
            outcome = error
        pipe.send_bytes(pickle.dumps(outcome))
