# @package _global_
# The Long Range Arena's ListOps: what is this nested expression's value? See docs/experiments.md.
task: listops
pool: max # A few tokens in a thousand decide the value, and a mean drowns them.
model:
  pattern: [s4d_both_ways]
  d_model: 128
  depth: 6
  mixers:
    s4d_both_ways:
      _target_: hyenakit.layers.Bidirectional
      mixer:
        _target_: hyenakit.layers.S4D
        d_state: 16
    hyena:
      causal: false
    attention:
      causal: false
  ffn:
    hidden: ${model.d_model}
data:
  length: 2000
  batch_size: 32
trainer:
  max_steps: 8000 # 2.7 epochs of 96,000 expressions.
  log_every_n_steps: 100
  val_check_interval: 1500
  val_batches: 63 # All 2,000 expressions.
  keep_best: true
optimizer:
  lr: 0.01
  betas: [0.9, 0.999]
  weight_decay: 0.05
  warmup_fraction: 0.1
  final_lr_fraction: 0.0
