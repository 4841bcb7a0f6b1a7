# @package _global_
# Splice junctions in 60 bases: UCI data set 69, labelled by G. Towell, M. Noordewier and
# J. Shavlik. data.fold=0 to 4 are the five folds.
task: classify
# The junction is at a fixed place. Seen from the last base, each place has a tap of its own.
pool: last
model:
  pattern: [hyena_mr]
  d_model: 32
  depth: 1
data:
  path: splice.data
  header: [label, name, sequence]
  val_fraction: 0.2
  length: 60
  batch_size: 32
trainer:
  max_steps: 400
optimizer:
  lr: 0.01
  final_lr_fraction: 0.0
