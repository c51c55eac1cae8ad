import importlib.util
import os
import re
from pathlib import Path

import pytest

from support.launching import CCL_RUN, finish, started

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.timeout(400)
def test_ddp_training_learns(run_script):
    result = run_script(EXAMPLES / "train_ddp.py", nranks=2)
    assert result.status == 0, result.err
    accuracies = [float(text) for text in re.findall(r"accuracy ([\d.]+)%", result.out)]
    assert accuracies[0] < 90 < accuracies[-1]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("nranks", [2, 5])
def test_a_split_model_generates_the_whole_models_tokens(nranks, monkeypatch, tmp_path_factory):
    """Downloads distilgpt2. 5 ranks get unequal shares."""
    monkeypatch.setenv(
        "HF_HOME", os.environ.get("HF_HOME", f"{tmp_path_factory.getbasetemp()}/hub")
    )
    if not importlib.util.find_spec("transformers"):
        pytest.skip('needs transformers: pip install ".[test-all]"')
    with started(*CCL_RUN, "-n", nranks, EXAMPLES / "generate_tensor_parallel.py") as process:
        result = finish(process, 580)
    assert result.status == 0, result.err
    assert f"{nranks} ranks gave the same 30 tokens as the whole model" in result.out
