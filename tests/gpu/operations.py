"""Operations whose types under autocast are compared between the emulation and CUDA."""

import torch
import torch.nn.functional as F

OPERATIONS = {
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, [8]),
    "group_norm": lambda x: F.group_norm(x, 2),
    "softplus": F.softplus,
    "pow": lambda x: x.pow(2),
    "cumsum": lambda x: x.cumsum(0),
    "norm": lambda x: torch.linalg.vector_norm(x),
    "normalize": F.normalize,
    "logsumexp": lambda x: x.logsumexp(0),
    "matmul": lambda x: x.float() @ x.float(),
    "einsum": lambda x: torch.einsum("ij,kj->ik", x.float(), x.float()),
    "mv": lambda x: torch.mv(x.float(), x.float().sum(0)),
    "addcmul": lambda x: torch.addcmul(x, x.float(), x),
    "mse_loss": lambda x: F.mse_loss(x, x),
    "cross_entropy": lambda x: F.cross_entropy(x, x.argmax(1)),
    "interpolate": lambda x: F.interpolate(x.view(1, 8, 8), scale_factor=2),
    "reflection_pad": lambda x: F.pad(x, (1, 1), "reflect"),
    "replication_pad": lambda x: F.pad(x.view(1, 8, 8), (1, 1, 1, 1), "replicate"),
    "max_pool3d": lambda x: F.max_pool3d(x.view(1, 4, 4, 4), 2),
} | {name: getattr(torch, name) for name in ("exp", "log", "rsqrt", "sum", "mean", "tanh", "tan")}
# Fake tensors know autocast's rules, but not which kernels there are, nor cuDNN.
ON_REAL_TENSORS = {
    "lstm": lambda x: torch.nn.LSTM(8, 4, device=x.device)(x.float().view(2, 4, 8))[0],
    "inverse": torch.linalg.inv,
}


def result_type(operation, half, device):
    try:
        return operation(torch.ones(8, 8, dtype=half, device=device)).dtype
    except (RuntimeError, NotImplementedError):
        return "raises"
