"""An expert layer over several GPUs, on torch.distributed. See docs/distributed.md."""

from ._expert_parallel import ExpertParallel
from ._tensor_parallel import TensorParallel

__all__ = ["ExpertParallel", "TensorParallel"]
