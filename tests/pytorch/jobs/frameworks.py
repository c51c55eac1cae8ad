"""Programs that know nothing of ccl, on 2 ranks. Each prints numbers that its ranks made together.

The argument names the program to run.
"""

import json
import os
import sys

import torch
import torch.distributed as dist
from harness import batch, network, train

RANK = int(os.environ["RANK"])
ROWS = torch.cat([batch(step, 0) for step in range(4)])


def numbers(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).tolist()


def small_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 32}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=4))


def tokens(seed):
    return torch.randint(32, (8,), generator=torch.Generator().manual_seed(seed))


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = train(accelerator.prepare(network()), [RANK])
    mine = torch.tensor([RANK + 1.0])
    return numbers(
        [*model.parameters(), accelerator.gather(mine), accelerator.reduce(mine, "mean")]
    )


def trainer():
    from transformers import Trainer, TrainingArguments

    rows = [{"input_ids": tokens(seed), "labels": tokens(seed)} for seed in range(16)]
    arguments = TrainingArguments(
        "out", use_cpu=True, per_device_train_batch_size=2, max_steps=4, disable_tqdm=True
    )
    trainer = Trainer(model := small_llama(), arguments, train_dataset=rows, eval_dataset=rows)
    assert arguments.world_size == 2
    return [
        trainer.train().training_loss,
        trainer.evaluate()["eval_loss"],
        *numbers(model.parameters()),
    ]


def tensor_parallel():
    from transformers import AutoModelForCausalLM

    dist.init_process_group("gloo")
    small_llama().save_pretrained("llama")  # Only rank 0 writes.
    dist.barrier()
    model = AutoModelForCausalLM.from_pretrained("llama", tp_plan="auto")
    return numbers([model(tokens(0)[None]).logits])


def torchmetrics():
    from torchmetrics import CatMetric, MeanSquaredError

    dist.init_process_group("gloo")
    joined, error = CatMetric(), MeanSquaredError()
    joined.update(batch(0, RANK)[: 2 + RANK].flatten())
    error.update(batch(0, RANK), batch(1, RANK))
    assert len(joined.compute()) == 5 * 8
    return numbers([joined.compute(), error.compute()])


def fabric():
    from lightning import Fabric

    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    model = network()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.5))
    for step in range(3):
        optimizer.zero_grad()
        fabric.backward(model(batch(step, RANK)).square().mean())
        optimizer.step()
    return numbers([*model.parameters(), fabric.all_gather(torch.tensor(RANK))])


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, x):
            self.log("loss", loss := self.network(x).square().mean(), sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", devices=2, max_epochs=2, enable_progress_bar=False
    )
    trainer.fit(model := Module(), torch.utils.data.DataLoader(ROWS, 2))
    return numbers([*model.parameters(), trainer.callback_metrics["loss"]])


def deepspeed():
    import deepspeed

    results = []
    for stage in (1, 2, 3):
        config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage}}
        optimizer = torch.optim.AdamW((model := network()).parameters(), lr=0.01)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for step in range(3):
            engine.backward(engine(batch(step, RANK)).square().mean())
            engine.step()
        results += numbers([engine(ROWS)])
    return results


results = globals()[sys.argv[1]]()
assert dist.get_world_size() == 2
with open(f"results{RANK}.json", "w") as file:
    json.dump(results, file)
