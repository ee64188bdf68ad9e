extends: base.yaml
inputs:
  x: {range: [-4, 4]}
data: samples.npz
precision: int8
keep: {head: fp16}
calibration: {method: max}
passes: {skip: [fast_gelu]}
builder: {workspace: 256MiB}
verify: {cosine: 0.99}
