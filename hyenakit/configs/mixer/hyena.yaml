# @package model.mixers.hyena
_target_: hyenakit.layers.Hyena
max_length: ${data.length}
order: 2
filter_features: 5
filter_width: 64
window_shift: 0.0
