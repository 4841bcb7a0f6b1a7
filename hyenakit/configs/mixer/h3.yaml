# @package model.mixers.h3
_target_: hyenakit.layers.H3
d_state: 64
head_dim: 1
