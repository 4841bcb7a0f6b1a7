path: null
val_path: null
val_fraction: 0.1
tokenizer: null
length: 128
batch_size: 8
