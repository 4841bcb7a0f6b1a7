# @package _global_
# Tiny Shakespeare on nanoGPT's budget: 10.7M parameters and 5,000 steps of 64 x 256 bytes.
# See docs/experiments.md.
defaults:
  - override /model: transformer
model:
  d_model: 384
  depth: 6
  dropout: 0.2
  mixers:
    attention:
      heads: 6
      dropout: 0.2
  ffn:
    hidden: 1008
data:
  path: tinyshakespeare.txt
  length: 256
  batch_size: 64
trainer:
  max_steps: 5000
  log_every_n_steps: 50
  val_check_interval: 250
  patience: 5
  keep_best: true
optimizer:
  lr: 0.001
  betas: [0.9, 0.99]
  weight_decay: 6.0 # The run reads its text 82 times.
  warmup_fraction: 0.02
  final_lr_fraction: 0.1
