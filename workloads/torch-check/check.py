"""Shows that every chip can compute and train."""

import torch
import torch_xla
import torch_xla.core.xla_model as xm

STEPS = 20


def check(rank: int) -> None:
    device = torch_xla.device()
    print(device)
    print(torch.ones(2, 2, device=device) + torch.eye(2, device=device))

    model = torch.nn.Linear(8, 1).to(device)
    xm.broadcast_master_param(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    inputs = torch.randn(256, 8, generator=torch.Generator().manual_seed(rank)).to(device)
    targets = inputs.sum(dim=1, keepdim=True)

    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        xm.optimizer_step(optimizer)
        torch_xla.sync()
        losses.append(loss.item())

    print(f"replica {rank}: loss went from {losses[0]:.4f} to {losses[-1]:.4f} in {STEPS} steps")
    if not losses[-1] < losses[0] / 10:
        raise RuntimeError("The model did not learn.")


if __name__ == "__main__":
    torch_xla.launch(check)
