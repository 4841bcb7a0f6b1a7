# @package model.mixers.hyena_li
_target_: hyenakit.layers.HyenaLI
