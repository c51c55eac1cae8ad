"""A mixture-of-experts layer with one expert on each rank.

    ccl run -n 4 examples/mixture_of_experts.py

A router picks two experts for each token. One ragged all_to_all takes the tokens to their experts,
and another brings the answers back. No rank knows beforehand how many tokens it will get.
"""

import numpy as np

import ccl

WIDTH, HIDDEN, TOP_K = 16, 64, 2


def expert(index: int, tokens: np.ndarray) -> np.ndarray:
    """A two-layer network, whose weights follow from its index."""
    generator = np.random.default_rng([1, index])
    w1 = generator.normal(0, WIDTH**-0.5, (WIDTH, HIDDEN)).astype(np.float32)
    w2 = generator.normal(0, HIDDEN**-0.5, (HIDDEN, WIDTH)).astype(np.float32)
    return np.maximum(tokens @ w1, 0) @ w2


def route(tokens: np.ndarray, n_experts: int) -> tuple[np.ndarray, np.ndarray]:
    """For each token, its best experts and their weights, which add up to 1."""
    router = np.random.default_rng(2).normal(0, 1, (WIDTH, n_experts)).astype(np.float32)
    scores = tokens @ router
    choices = np.argsort(-scores, axis=1)[:, :TOP_K]
    odds = np.exp(np.take_along_axis(scores, choices, axis=1) - scores.max(axis=1, keepdims=True))
    return choices, odds / odds.sum(axis=1, keepdims=True)


def mixture(comm: ccl.Communicator, tokens: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The layer's output for this rank's tokens, and how many its expert got from each rank."""
    choices, weights = route(tokens, comm.size)
    order = np.argsort(choices, axis=None)  # The pairs of token and expert, by expert.
    sent = np.bincount(choices.ravel(), minlength=comm.size)

    # With send_counts alone, the counts are exchanged first.
    arrived, received = comm.all_to_all(
        tokens[order // choices.shape[1]], send_counts=sent, return_counts=True
    )
    # On the way back both are known, which saves that exchange.
    answers = comm.all_to_all(expert(comm.rank, arrived), send_counts=received, recv_counts=sent)

    by_token = answers[np.argsort(order)].reshape(*choices.shape, WIDTH)
    return (weights[:, :, None] * by_token).sum(axis=1), received


if __name__ == "__main__":
    with ccl.init() as comm:
        generator = np.random.default_rng([3, comm.rank])
        tokens = generator.normal(0, 1, (generator.integers(100, 200), WIDTH)).astype(np.float32)
        output, received = mixture(comm, tokens)
        table = comm.gather(np.array([received]), root=0)
        if comm.rank == 0:
            for index, counts in enumerate(table):
                print(f"expert {index} served {counts.sum():4} tokens, by rank: {counts}")
