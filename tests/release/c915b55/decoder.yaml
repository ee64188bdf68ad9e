model: {huggingface: llama}
kv_cache: {length: 12}
profiles:
  - {batch: [1, 1, 2], sequence: [1, 2, 4]}
precision: fp16
target: rtx
