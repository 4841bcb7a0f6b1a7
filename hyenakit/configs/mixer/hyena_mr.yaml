# @package model.mixers.hyena_mr
_target_: hyenakit.layers.HyenaMR
groups: null
