import pytest
import torch

from inductor_ext.select import timer


@pytest.mark.gpu
def test_every_rival_runs_equally_often_and_cold_turns_use_every_copy():
    runs = {(name, copy): 0 for name in "ab" for copy in range(timer.MOST_LAUNCHES + 1)}
    x = torch.zeros(8, device="cuda")

    def launch(name, copy):
        def run():
            runs[name, copy] += 1
            x.add_(1)

        return run

    rivals = {name: [launch(name, copy) for copy in range(timer.MOST_LAUNCHES + 1)] for name in "ab"}
    timings = timer.measure(rivals, evict=x.zero_, rounds=3)
    assert timings.keys() == {"a", "b"}
    assert all(runs["a", copy] == runs["b", copy] for copy in range(timer.MOST_LAUNCHES + 1))
    assert runs["a", 1] == 3
