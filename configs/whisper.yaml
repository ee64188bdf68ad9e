model: {huggingface: openai/whisper-tiny}

kv_cache: {length: 448}

profiles:
  - batch: [1, 1, 4]
    decoder_sequence: [1, 4, 16]  # its prompt names the language and the task

precision: fp16
