"""Data-parallel training in plain numpy: a small network learns to tell three spirals apart.

    ccl run -n 4 examples/train_numpy.py

Each rank computes the gradient of its share of the batch, and one all_reduce adds the shares up.
So any number of ranks ends with the weights that one process gets from the whole batch.
"""

import numpy as np

import ccl

CLASSES, POINTS, HIDDEN = 3, 600, 32
STEPS, LEARNING_RATE, MOMENTUM = 300, 0.3, 0.9
SHAPES = [(2, HIDDEN), (HIDDEN,), (HIDDEN, CLASSES), (CLASSES,)]


def spirals() -> tuple[np.ndarray, np.ndarray]:
    """Points in the plane, and the arm that each lies on. The same on every rank."""
    generator = np.random.default_rng(0)
    labels, radii = generator.integers(CLASSES, size=POINTS), generator.uniform(0.1, 1, POINTS)
    angles = 2 * np.pi * labels / CLASSES + 5 * radii + generator.normal(0, 0.15, POINTS)
    points = 2 * radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return points.astype(np.float32), labels


def layers(flat: np.ndarray) -> list[np.ndarray]:
    """Views of one flat array, so that a single call moves the whole model."""
    ends = np.cumsum([np.prod(shape) for shape in SHAPES])
    return [part.reshape(s) for part, s in zip(np.split(flat, ends[:-1]), SHAPES, strict=True)]


def backpropagate(
    weights: np.ndarray, points: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, float, int]:
    """These points' share of the gradient and of the loss, and how many are classed right."""
    w1, b1, w2, b2 = layers(weights)
    hidden = np.tanh(points @ w1 + b1)
    scores = hidden @ w2 + b2
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    odds /= odds.sum(axis=1, keepdims=True)
    truth = np.eye(CLASSES, dtype=np.float32)[labels]

    d_scores = (odds - truth) / POINTS
    d_hidden = (d_scores @ w2.T) * (1 - hidden**2)
    parts = [points.T @ d_hidden, d_hidden.sum(axis=0), hidden.T @ d_scores, d_scores.sum(axis=0)]
    gradient = np.concatenate([part.ravel() for part in parts])
    loss = -np.log((odds * truth).sum(axis=1)).sum() / POINTS
    return gradient, float(loss), int((scores.argmax(axis=1) == labels).sum())


def train(comm: ccl.Communicator) -> np.ndarray:
    """Returns the weights, which are the same on every rank."""
    points, labels = (whole[comm.rank :: comm.size] for whole in spirals())
    n_weights = sum(np.prod(shape) for shape in SHAPES)
    weights = np.random.default_rng(comm.rank).normal(0, 0.5, n_weights).astype(np.float32)
    comm.broadcast(weights, root=0)  # All ranks start from rank 0's.
    velocity = np.zeros_like(weights)

    for step in range(STEPS + 1):
        gradient, loss, n_right = backpropagate(weights, points, labels)
        comm.all_reduce(gradient)  # In place.
        velocity = MOMENTUM * velocity - LEARNING_RATE * gradient
        weights += velocity

        if step % 50 == 0:
            loss, n_right = comm.all_reduce(loss), comm.all_reduce(n_right)  # Numbers work too.
            if comm.rank == 0:
                print(f"step {step:3}  loss {loss:.4f}  accuracy {n_right / POINTS:.1%}")
    return weights


if __name__ == "__main__":
    with ccl.init() as comm:
        train(comm)
