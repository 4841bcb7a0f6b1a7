# @package model.mixers.s4d
_target_: hyenakit.layers.S4D
d_state: 64
