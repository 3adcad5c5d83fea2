"""PyTorch's fused AdamW against the formula. What the reference changes in place is judged, with no option."""

import torch

from peat_lightning import assert_kernel


def adamw(params, grads, means, variances, steps, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.01):
    for param, grad, mean, variance, step in zip(params, grads, means, variances, steps, strict=True):
        step += 1
        mean.lerp_(grad, 1 - beta1)
        variance.lerp_(grad.square(), 1 - beta2)
        update = mean / (1 - beta1**step) / ((variance / (1 - beta2**step)).sqrt() + eps)
        param -= lr * (update + weight_decay * param)


def fused_adamw(params, grads, means, variances, steps, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.01):
    if not all(tensor.is_contiguous() for tensor in (*params, *grads, *means, *variances)):
        raise ValueError("the fused kernel reads dense tensors")  # a refusal is counted, and is no failure
    settings = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": weight_decay}
    torch._foreach_add_(steps, 1)
    torch._fused_adamw_(params, grads, means, variances, [], steps, amsgrad=False, maximize=False, **settings)


params, grads, means = ([torch.randn(32, 48), torch.randn(48)] for _ in range(3))
variances, steps = [torch.rand(32, 48), torch.rand(48)], [torch.tensor(500.0), torch.tensor(2.0)]
print(assert_kernel(fused_adamw, reference=adamw, args=(params, grads, means, variances, steps)))
