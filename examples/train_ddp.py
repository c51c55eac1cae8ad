"""An ordinary DistributedDataParallel script. The one word that differs from Gloo's is "ccl".

ccl run -n 2 examples/train_ddp.py
torchrun --nproc-per-node 2 examples/train_ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("ccl")

torch.manual_seed(0)
points = torch.randn(2048, 16)
labels = (points @ torch.randn(16, 4)).argmax(1)
data = TensorDataset(points, labels)
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=64, sampler=sampler)

model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

for epoch in range(5):
    sampler.set_epoch(epoch)
    n_right = torch.tensor(0)
    for x, y in loader:
        optimizer.zero_grad()
        scores = model(x)
        nn.functional.cross_entropy(scores, y).backward()
        optimizer.step()
        n_right += (scores.argmax(1) == y).sum()
    dist.all_reduce(n_right)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: accuracy {n_right / len(data):.1%}")

dist.destroy_process_group()
