extends: wav2vec2.yaml

# A folder of your own sound files, at any sampling rate.
data: {audio: recordings}
