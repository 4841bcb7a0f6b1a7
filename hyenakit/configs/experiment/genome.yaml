# @package _global_
# The next base of a bacterial genome, with a model that is small enough for a CPU.
defaults:
  - override /model: hyena
model:
  depth: 3
  ffn:
    hidden: 128
data:
  path: ecoli_k12.fasta.gz
  length: 256
  batch_size: 8
trainer:
  max_steps: 4000
  val_check_interval: 500
optimizer:
  lr: 0.004
  final_lr_fraction: 0.0
