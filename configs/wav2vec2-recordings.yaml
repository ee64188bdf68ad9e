extends: wav2vec2.yaml

# A folder of your own audio files, at any sampling rate.
data: {audio: recordings}
