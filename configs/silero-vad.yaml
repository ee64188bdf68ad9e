# The file is in the `silero-vad` package, under silero_vad/data.
model:
  onnx: silero_vad.onnx

inputs:
  input: {shape: [batch, 576], range: [-1, 1]}  # the last 64 samples, then 512 new ones
  state: {shape: [2, batch, 128]}
  sr: {value: 16000}

state: {state: stateN}

profiles:
  - batch: [1, 1, 16]

builder: {tf32: false}  # its state is sensitive to TF32 rounding
