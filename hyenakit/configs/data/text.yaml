path: null
val_path: null
val_fraction: 0.1
length: 128
batch_size: 8
