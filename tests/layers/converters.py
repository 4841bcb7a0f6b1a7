"""Turn the research code's options and weights into our layers."""

import torch
from einops import rearrange
from torch.nn import functional as F

from hyenakit.layers import H3, Hyena, HyenaLI, HyenaMR, HyenaSE


def linear(ours, theirs, weights):
    present = [kind for kind in ("weight", "bias") if f"{theirs}.{kind}" in weights]
    return {f"{ours}.{kind}": weights[f"{theirs}.{kind}"] for kind in present}


def h3(settings, weights):
    layer = H3(settings["d_model"], d_state=settings["d_state"], head_dim=settings["head_dim"])
    weights = {name: tensor.double() for name, tensor in weights.items()}

    b, c = weights["ssm_k_kernel.kernel.B"], weights["ssm_k_kernel.kernel.C"][0]
    taps = torch.stack([(b * F.pad(c, (-j, j))).sum(-1) for j in range(layer.d_state)], dim=-1)
    taps[:, 0] += weights["ssm_k_D"]

    # Bilinear poles and residues, restated as exp(step * A) and step * C.
    ssm = {name.removeprefix("kernel.kernel."): tensor for name, tensor in weights.items()}
    step = ssm["log_dt"].exp()[:, None]
    z = step * torch.complex(-ssm["inv_A_real"].exp(), ssm["A_imag"]) / 2
    a = torch.log((1 + z) / (1 - z)) / step
    c = 2 * torch.view_as_complex(ssm["B"]) * torch.view_as_complex(ssm["C"][0]) / (1 - z)

    state = {
        f"in_proj.{kind}": torch.cat([weights[f"{stream}_proj.{kind}"] for stream in "qkv"])
        for kind in ("weight", "bias")
    }
    state |= {
        "shift.taps": taps,
        "ssm.log_step": ssm["log_dt"],
        "ssm.log_decay": torch.log(-a.real),
        "ssm.frequency": a.imag,
        "ssm.weight": torch.view_as_real(c),
        "ssm.skip": weights["D"],
        "out_proj.weight": rearrange(
            weights["output_linear.weight"], "o (j h) -> o (h j)", j=layer.head_dim
        ),
        "out_proj.bias": weights["output_linear.bias"],
    }
    layer.load_state_dict(state)
    return layer


def hyena(settings, weights):
    order = settings["order"]
    layer = Hyena(
        settings["d_model"],
        max_length=settings["l_max"],
        order=order,
        filter_features=settings["emb_dim"],
        filter_width=settings["filter_order"],
        window_shift=settings["shift"],
    )

    def streams(tensor):
        """Their gates come last stage first."""
        q, *ks, v = tensor.chunk(order + 1)
        return [q, *reversed(ks), v]

    def by_stage(rows):
        return rearrange(rows, "(channel stage) n -> stage 1 channel n", stage=order - 1)

    net = "filter_fn.implicit_filter"
    decay = by_stage(weights["filter_fn.modulation.deltas"][0].T).abs() / (layer.max_length - 1)
    state = linear("out_proj", "out_proj", weights) | {
        "in_proj.weight": torch.cat(streams(weights["in_proj.weight"])),
        "in_proj.bias": torch.cat(streams(weights["in_proj.bias"])),
        "filter.features": weights["filter_fn.pos_emb.z"][0],
        "filter.frequency": weights[f"{net}.1.freq"][0],
        "filter.readout": by_stage(weights[f"{net}.6.weight"]),
        "filter.decay": decay,
        "filter.gain": torch.ones_like(decay),
        "filter.skip": weights["filter_fn.bias"].view(-1, order - 1).T,
    }
    for n in range(3):
        state[f"filter.weights.{n}"] = weights[f"{net}.{2 * n}.weight"]
        state[f"filter.biases.{n}"] = weights[f"{net}.{2 * n}.bias"]
    for n in range(order + 1):
        state[f"short_filters.{n}.taps"] = streams(weights["short_filter.weight"])[n][:, 0].flip(-1)
        state[f"short_filters.{n}.bias"] = streams(weights["short_filter.bias"])[n]
    layer.load_state_dict(state)
    return layer


def evo2(settings, weights):
    d_model = settings["hidden_size"]
    state = linear("out_proj", "out_filter_dense", weights)
    state["in_proj.weight"] = rearrange(weights["projections.weight"], "(c s) d -> (s c) d", s=3)
    for n in range(3):
        state[f"short_filters.{n}.taps"] = weights["filter.short_filter_weight"][n::3, 0].flip(-1)
    if "hcs_filter_groups" in settings:
        layer = HyenaSE(d_model, groups=settings["hcs_filter_groups"])
        state["filter.taps"] = weights["filter.h"][:, 0].flip(-1)
    elif "hcm_filter_groups" in settings:
        layer = HyenaMR(d_model, groups=settings["hcm_filter_groups"])
        state["filter.taps"] = weights["filter.h"][:, 0]
        state["filter.skip"] = weights["filter.D"]
    else:
        layer, decay = HyenaLI(d_model), -weights["filter.log_poles"][..., 0]
        state["filter.log_decay"] = decay.log()
        state["filter.weight"] = weights["filter.residues"] / decay
        state["filter.skip"] = weights["filter.D"]
    layer.load_state_dict(state)
    return layer
