import numpy as np
import pytest
import torch

# The tensors are small and the suite runs in several processes.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)
