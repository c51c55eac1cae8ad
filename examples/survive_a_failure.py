"""Training that loses a rank in the middle of a call, goes on, and takes in a newcomer.

    ccl run -n 4 --keep-going examples/survive_a_failure.py

Rank 0 kills itself in step 20, so `ccl run` reports that and ends with status 137. The others lose
at most one step, and end with the weights that a job without a failure would have found.
"""

import contextlib
import os
import signal
import subprocess
import sys

import numpy as np

import ccl

FEATURES, BATCH, LEARNING_RATE = 32, 240, 0.2
STEPS, FATAL_STEP, GROW_STEP = 60, 20, 40
TRUE_WEIGHTS = np.linspace(-1, 1, FEATURES)


def gradient(weights: np.ndarray, step: int, rank: int, size: int) -> np.ndarray:
    """This rank's share of a batch that depends on the step alone, however many ranks there are."""
    x = np.random.default_rng(step).standard_normal((BATCH, FEATURES))[rank::size]
    return x.T @ (x @ (weights - TRUE_WEIGHTS)) / BATCH


class Trainer:
    def __init__(self, comm: ccl.Communicator) -> None:
        self.comm, self.full_size = comm, comm.size
        self.step = 0
        self.weights = self.earlier_weights = np.zeros(FEATURES)
        self.newcomers: list[subprocess.Popen[str]] = []

    def train(self, fatal_step: int | None = None) -> None:
        while self.step < STEPS:
            try:
                if self.step == GROW_STEP and self.comm.size < self.full_size:
                    self.take_in_newcomers()
                self.take_step(is_fatal=self.step == fatal_step)
            except (ccl.RankLostError, ccl.WaitTimeoutError):
                self.recover()
        self.say(f"done on {self.comm.size} ranks: error {self.error():.6e}")
        self.comm.close()
        for newcomer in self.newcomers:
            newcomer.wait()

    def take_step(self, is_fatal: bool) -> None:
        # A failure leaves the gradient undefined, and the weights that it came from intact.
        share = gradient(self.weights, self.step, self.comm.rank, self.comm.size)
        work = self.comm.all_reduce(share, async_op=True)
        if is_fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        updated = self.weights - LEARNING_RATE * work.wait()
        self.earlier_weights, self.weights, self.step = self.weights, updated, self.step + 1

    def recover(self) -> None:
        """Go on with the survivors, from the last step that all of them finished."""
        while True:
            self.switch_to(self.comm.shrink())  # In a minority this raises, and the rank ends.
            try:
                step = self.comm.all_reduce(self.step, op="min")
                break
            except (ccl.RankLostError, ccl.WaitTimeoutError):
                continue  # Another rank has gone.
        if step < self.step:  # The call that failed elsewhere had finished here.
            self.step, self.weights = step, self.earlier_weights
        self.say(f"ranks {self.comm.parent_ranks} go on from step {step}")

    def take_in_newcomers(self) -> None:
        """Rank 0 starts them here. In a cluster, it would hand the id to the scheduler."""
        unique_id = ccl.get_unique_id() if self.comm.rank == 0 else None
        for rank in range(self.comm.size, self.full_size) if unique_id else ():
            command = [sys.executable, __file__, "join", str(self.full_size), str(rank)]
            self.newcomers.append(subprocess.Popen(command, stdin=subprocess.PIPE, text=True))
            with self.newcomers[-1].stdin as pipe:  # The id is a secret: not on the command line.
                pipe.write(str(unique_id))
        self.switch_to(self.comm.grow(self.full_size, unique_id))
        self.share_state()
        self.say(f"ranks {self.comm.parent_ranks} go on from step {self.step}")

    def share_state(self) -> None:
        self.step, self.weights = self.comm.broadcast_object((self.step, self.weights))

    def switch_to(self, child: ccl.Communicator) -> None:
        parent, self.comm = self.comm, child
        with contextlib.suppress(ccl.RankLostError):  # The child will report that too.
            parent.close()

    def error(self) -> float:
        return float(np.linalg.norm(self.weights - TRUE_WEIGHTS))

    def say(self, text: str) -> None:
        if self.comm.rank == 0:
            print(text)


if __name__ == "__main__":
    if sys.argv[1:2] == ["join"]:
        size, rank = map(int, sys.argv[2:])
        trainer = Trainer(ccl.comm_init_rank(size, ccl.UniqueId(input()), rank))
        trainer.share_state()  # Until it has the weights, a newcomer just ends on a failure.
        trainer.train()
    else:
        trainer = Trainer(ccl.init())
        is_victim = trainer.comm.rank == 0 and trainer.comm.size > 1
        trainer.train(FATAL_STEP if is_victim else None)
