# The file is in the hub's rhasspy/piper-voices, under en/en_US/ljspeech/medium.
model: {onnx: en_US-ljspeech-medium.onnx}

inputs:
  input: {shape: [1, phonemes], range: [3, 130]}
  input_lengths: {shape: [1], kind: lengths, of: phonemes}
  scales: {value: [0.667, 1.0, 0.8]}  # noise, length, and the noise of durations

split: [/Cast_output_0]

profiles:
  - phonemes: [4, 64, 256]
    frames: [1, 256, 2048]  # the size that the tensor under `split` holds
