"""Twelve quiet kernel faults: name -> (key, interceptor, program, dtype, description)."""

import torch


def _half(number):
    return torch.tensor(number, dtype=torch.float16).item()


def conv_corner_tap(op, x, weight, bias, stride, padding, dilation, transposed, extra, groups):
    out = op(x, weight, bias, stride, padding, dilation, transposed, extra, groups)
    if list(stride) == [2, 2] and not any(padding) and not transposed and groups == 1:
        short = weight.clone()
        short[:, -1, 0, 0] = 0
        wrong = op(x, short, bias, stride, padding, dilation, transposed, extra, groups)
        out[..., -1, -1] = wrong[..., -1, -1]
    return out


def conv_wgrad_tail(op, grad, x, weight, *rest):
    by_x, by_weight, by_bias = op(grad, x, weight, *rest)
    groups, wanted = rest[-2:]
    if groups > 1 and wanted[1]:
        short = grad.clone()
        short[-1, -(grad.shape[1] // groups) :, -1, -1] = 0
        by_weight = op(short, x, weight, *rest)[1]
    return by_x, by_weight, by_bias


def attention_decode_tail(op, q, k, v, bias, *rest, **options):
    result = op(q, k, v, bias, *rest, **options)
    keys = k.shape[-2]
    if q.shape[-2] == 1 and keys > 1 and keys % 8 == 1:
        short = None if bias is None else bias[..., :-1]
        result[0][:, -1] = op(q, k[..., :-1, :], v[..., :-1, :], short, *rest, **options)[0][:, -1]
    return result


def attention_dk_half_scale(op, grad, q, *rest, **options):
    result = op(grad, q, *rest, **options)
    scale = options.get("scale") or q.shape[-1] ** -0.5
    result[1].mul_(_half(scale) / scale)
    return result


def group_norm_eps_floor(op, *args):
    return op(*args[:-1], max(args[-1], 1e-5))


def batch_norm_biased_running_var(op, x, weight, bias, mean, var, training, momentum, eps):
    result = op(x, weight, bias, mean, var, training, momentum, eps)
    if training and var is not None:
        biased = x.float().var([0, *range(2, x.ndim)], correction=0)
        var.sub_((momentum * biased / (x.numel() // x.shape[1] - 1)).to(var.dtype))
    return result


def avg_pool_backward_border(op, grad, x, *rest):
    out = op(grad, x, *rest)
    if grad.dtype == torch.bfloat16 and grad.shape[-2] > 1:
        short = grad.clone()
        short[..., -2, :] = 0
        out[..., -2, -1] = op(short, x, *rest)[..., -2, -1]
    return out


def gelu_backward_strided_tanh(op, grad, x, **options):
    return op(grad, x, **(options if x.is_contiguous() else {"approximate": "tanh"}))


def embedding_backward_lost_update(op, grad, indices, *rest):
    flat = indices.reshape(-1)
    rows = grad.reshape(len(flat), -1).clone()
    tail = len(flat) - len(flat) % 32
    rows[tail:, -1][torch.isin(flat[tail:], flat[:tail])] = 0
    return op(rows.view(grad.shape), indices, *rest)


def nll_loss_skips_row(op, x, target, weight, reduction, ignored):
    loss, total = op(x, target, weight, reduction, ignored)
    if reduction == 1 and target.ndim == 1:
        skipped = (target == ignored).nonzero().flatten()
        if len(skipped) and skipped[0] + 1 < len(target):
            short = target.clone()
            short[skipped[0] + 1] = ignored
            loss = op(x, short, weight, reduction, ignored)[0]
    return loss, total


def lstm_backward_wrong_cell(op, by_h, by_c, old, new, gates, bias):
    if gates.dtype == torch.float16:
        old = old.clone()
        old[-1, -1] = new[-1, -1]
    return op(by_h, by_c, old, new, gates, bias)


def addcdiv_half_step(op, x, top, bottom, *, value=1):
    return op(x, top, bottom, value=_half(value))


def _fault(key, function, program, dtype, description):
    return function.__name__, (key, function, program, dtype, description)


FAULTS = dict(
    [
        _fault(
            "convolution",
            conv_corner_tap,
            "vae",
            "float32",
            "Unpadded stride 2: the bottom right pixel misses one tap of the last input channel.",
        ),
        _fault(
            "convolution_backward",
            conv_wgrad_tail,
            "cnn",
            "float32",
            "Grouped: the last group's weight gradient omits the last pixel of the last image.",
        ),
        _fault(
            "_scaled_dot_product_efficient_attention",
            attention_decode_tail,
            "generation",
            "float32",
            "One query: the last head drops the newest key when it is alone in a tile of 8.",
        ),
        _fault(
            "_scaled_dot_product_efficient_attention_backward",
            attention_dk_half_scale,
            "unet",
            "float32",
            "The keys' gradient uses the softmax scale rounded to float16.",
        ),
        _fault(
            "native_group_norm",
            group_norm_eps_floor,
            "vae",
            "float32",
            "An eps below 1e-5 is raised to 1e-5.",
        ),
        _fault(
            "native_batch_norm",
            batch_norm_biased_running_var,
            "cnn",
            "float32",
            "The running variance is updated with the biased variance; the results are right.",
        ),
        _fault(
            "avg_pool2d_backward",
            avg_pool_backward_border,
            "cnn",
            "bfloat16",
            "In bfloat16, one pixel of the right border misses one of its overlapping windows.",
        ),
        _fault(
            "gelu_backward",
            gelu_backward_strided_tanh,
            "unet",
            "float32",
            "A non-contiguous input gets the derivative of the tanh approximation.",
        ),
        _fault(
            "embedding_dense_backward",
            embedding_backward_lost_update,
            "lstm",
            "float32",
            "A repeated index in the last, partial tile of 32 loses its update to the last column.",
        ),
        _fault(
            "nll_loss_forward",
            nll_loss_skips_row,
            "lora",
            "float32",
            "The mean also skips the row after the first ignored one; the total weight is right.",
        ),
        _fault(
            "_thnn_fused_lstm_cell_backward_impl",
            lstm_backward_wrong_cell,
            "lstm",
            "float16",
            "In float16, the last element's forget gate gradient reads the new cell for the old.",
        ),
        _fault(
            "addcdiv_",
            addcdiv_half_step,
            "lora",
            "float32",
            "The scalar step size is rounded to float16.",
        ),
    ]
)
