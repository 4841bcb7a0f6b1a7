"""Turn the research code's options and weights into our layers."""

from einops import rearrange

from hyenakit.layers import H3, Hyena, HyenaLI, HyenaMR, HyenaSE
from hyenakit.models.io.importers.h3 import fill_h3
from hyenakit.models.io.importers.hyenadna import fill_hyena
from hyenakit.models.io.importers.weights import Weights


def h3(settings, weights):
    layer = H3(settings["d_model"], d_state=settings["d_state"], head_dim=settings["head_dim"])
    fill_h3(layer, Weights(weights))
    return layer


def hyena(settings, weights):
    layer = Hyena(
        settings["d_model"],
        max_length=settings["l_max"],
        order=settings["order"],
        filter_features=settings["emb_dim"],
        filter_width=settings["filter_order"],
        window_shift=settings["shift"],
    )
    fill_hyena(layer, Weights(weights))
    return layer


def evo2(settings, weights):
    d_model = settings["hidden_size"]
    state = {f"out_proj.{name}": weights[f"out_filter_dense.{name}"] for name in ("weight", "bias")}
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
