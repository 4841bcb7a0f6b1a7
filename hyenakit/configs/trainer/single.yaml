max_steps: 600
accelerator: auto
precision: auto
gradient_clip_val: 1.0
log_every_n_steps: 10
val_check_interval: 200
val_batches: 32
