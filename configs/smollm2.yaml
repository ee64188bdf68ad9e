model: {huggingface: HuggingFaceTB/SmolLM2-135M-Instruct}

kv_cache: {length: 512}

profiles:
  - batch: [1, 1, 4]
    sequence: [1, 64, 128]  # a longer prompt is prefilled in chunks

data: {text: sentences.txt}
precision: fp16
