# @package model.mixers.hyena_se
_target_: hyenakit.layers.HyenaSE
groups: null
