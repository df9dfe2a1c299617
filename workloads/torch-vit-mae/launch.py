"""Runs Transformers' run_mae.py once per chip.

Upstream's xla_spawn.py always passes a process count, and torch_xla refuses any but 1.
"""

import run_mae
import torch_xla
import transformers


def train(_rank: int) -> None:
    # run_mae.py splits the data and draws the weights before its Trainer seeds anything. Replicas must agree on both.
    transformers.set_seed(0)
    run_mae.main()


if __name__ == "__main__":
    torch_xla.launch(train)
