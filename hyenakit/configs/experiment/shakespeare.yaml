# @package _global_
# Tiny Shakespeare on a small budget: under 0.9M parameters and 2,000 steps of 12 x 64 bytes.
model:
  d_model: 128
  depth: 4
  ffn:
    hidden: 320
data:
  path: tinyshakespeare.txt
  length: 64
  batch_size: 12
trainer:
  max_steps: 2000
  val_check_interval: 500
optimizer:
  lr: 0.003
  weight_decay: 0.3
  final_lr_fraction: 0.0
