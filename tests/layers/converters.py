"""Turn the research code's options and weights into our layers."""

from hyenakit.layers import H3, Hyena, HyenaLI, HyenaMR, HyenaSE
from hyenakit.models.io.importers.evo2 import fill_striped_hyena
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
    if "hcs_filter_groups" in settings:
        layer = HyenaSE(d_model, groups=settings["hcs_filter_groups"])
    elif "hcm_filter_groups" in settings:
        layer = HyenaMR(d_model, groups=settings["hcm_filter_groups"])
    else:
        layer = HyenaLI(d_model)
    fill_striped_hyena(layer, Weights(weights))
    return layer
