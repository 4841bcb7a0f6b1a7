import pytest
import torch
from torch import nn

from hyenakit.layers import H3, param_groups


class Table(nn.Embedding):
    def no_weight_decay(self):
        return ["weight"]


def names(model):
    name_of = {parameter: name for name, parameter in model.named_parameters()}
    return [[name_of[p] for p in group["params"]] for group in param_groups(model, 0.1)]


def test_a_step_shrinks_only_matrices_outside_filters_and_norms():
    model = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm((3, 4)), H3(4), nn.RMSNorm(4))
    before = {name: p.clone() for name, p in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    torch.optim.AdamW(param_groups(model, 0.5), lr=1.0).step()
    for name, parameter in model.named_parameters():
        decays = name in ("0.weight", "2.in_proj.weight", "2.out_proj.weight")
        assert torch.equal(parameter, before[name] * (0.5 if decays else 1))


@pytest.mark.parametrize(
    ("table", "want"), [(nn.Embedding, [["0.weight"], []]), (Table, [[], ["0.weight"]])]
)
def test_a_tied_parameter_appears_once(table, want):
    model = nn.Sequential(nn.Linear(4, 5, bias=False), table(5, 4))
    model[1].weight = model[0].weight
    assert names(model) == want


def test_frozen_parameters_are_left_out():
    model = nn.Sequential(H3(4).requires_grad_(False), nn.Linear(4, 4))
    assert names(model) == [["1.weight"], ["1.bias"]]


def test_negative_decay_is_refused():
    with pytest.raises(ValueError, match="weight_decay must"):
        param_groups(nn.Linear(4, 4), -0.1)
