extends: wav2vec2.yaml

# A folder of your own audio files, at any sampling rate.
data: {audio: recordings}

# On speech, this model amplifies rounding, so the layers that stay in fp32 must not use TF32.
builder: {tf32: false}
