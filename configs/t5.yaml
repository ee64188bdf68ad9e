model: {huggingface: google-t5/t5-small}

kv_cache: {length: 128}

profiles:
  - batch: [1, 1, 4]
    sequence: [2, 32, 128]  # the encoder's input length

data: {text: sentences.txt}
precision: fp16
