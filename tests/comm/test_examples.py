import contextlib
import io
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import ranks
from support.threads import on_threads

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def launched(name, nranks):
    command = [sys.executable, "-P", "-m", "ccl", "run", f"-n{nranks}", EXAMPLES / f"{name}.py"]
    return subprocess.check_output(command, text=True)


def test_four_ranks_end_with_the_weights_of_one_process():
    (alone,) = on_threads(example("train_numpy")["train"], 1)
    together = ranks.run(lambda comm: example("train_numpy")["train"](comm), 4)
    assert all(np.array_equal(weights, together[0]) for weights in together)
    np.testing.assert_allclose(together[0], alone, atol=1e-4)


def test_the_network_visibly_learns():
    accuracies = [float(text) for text in re.findall(r"([\d.]+)%", launched("train_numpy", 2))]
    assert accuracies[0] < 50
    assert accuracies[-1] > 98


@pytest.mark.parametrize("nranks", [1, 5, 6])
def test_halo_exchange_matches_the_undivided_plate(nranks):
    halo = example("halo_exchange")
    plate = np.pad(halo["initial_plate"](), 1)
    for _ in range(20):
        around = plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]
        plate[1:-1, 1:-1] += halo["DIFFUSIVITY"] * (around - 4 * plate[1:-1, 1:-1])
    np.testing.assert_array_equal(on_threads(halo["simulate"], nranks, 20)[0], plate[1:-1, 1:-1])


@pytest.mark.parametrize("n_tokens", [[9], [40, 0, 1, 17]])
def test_mixture_of_experts_matches_every_expert_run_in_one_place(n_tokens):
    moe = example("mixture_of_experts")

    def compare(comm):
        shape = (n_tokens[comm.rank], moe["WIDTH"])
        tokens = np.random.default_rng(comm.rank).normal(size=shape).astype(np.float32)
        output, received = moe["mixture"](comm, tokens)
        assert output.shape == shape
        for token, row, *picks in zip(
            tokens, output, *moe["route"](tokens, comm.size), strict=True
        ):
            answers = [w * moe["expert"](index, token) for index, w in zip(*picks, strict=True)]
            np.testing.assert_allclose(row, sum(answers), atol=1e-5)
        return sum(received)

    assert sum(on_threads(compare, len(n_tokens))) == sum(n_tokens) * min(2, len(n_tokens))


@pytest.mark.parametrize(
    ("name", "last_line"),
    [
        ("halo_exchange", "step 400"),
        ("mixture_of_experts", "expert 1"),
        ("publish_weights", "none was torn"),
    ],
)
def test_the_examples_run_as_scripts(name, last_line):
    assert last_line in launched(name, 2).splitlines()[-1]


@pytest.mark.parametrize("placement", ranks.PLACEMENTS)
def test_no_worker_reads_torn_weights(placement):
    def job(comm):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            example("publish_weights")["main"](comm)
        return "50 versions, and none was torn" in out.getvalue()

    assert ranks.run(job, 3, placement=placement) == [False, True, True]
