# @package _global_
# The Hyena paper's associative recall over 30,000 tokens. See docs/experiments.md.
defaults:
  - override /model: hyena
task: long_recall
model:
  d_model: 64
  depth: 2
data:
  length: 30000 # The marker and the key included.
  batch_size: 32
trainer:
  max_steps: 4000 # 64 epochs of 2,000 examples.
  log_every_n_steps: 50
  val_check_interval: 500
  val_batches: 8
optimizer:
  lr: 0.003
  betas: [0.9, 0.98]
  weight_decay: 0.1
  warmup_fraction: 0.05
  final_lr_fraction: 0.0
