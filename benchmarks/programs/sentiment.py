"""A transformers `pipeline` with pretrained weights, on batches of texts of several lengths."""

import time

import numpy as np
from transformers import pipeline

name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
classify = pipeline("text-classification", name, top_k=None)
texts = [
    "Good.",
    "The plot makes no sense, and the acting does not help.",
    "It is long, and it earns every minute.",
    "I wanted to like it more than I did.",
    "A quiet film about two brothers who repair a boat, and never say what they mean.",
    "Not bad at all.",
    "The first hour drags, the second is a delight, and the ending throws it all away.",
]

for _ in range(6):
    started = time.perf_counter()
    answers = classify(texts, batch_size=3)
    print(f"round: {time.perf_counter() - started:.4f} s", flush=True)
scores = [[each["score"] for each in sorted(row, key=lambda e: e["label"])] for row in answers]
np.save("result.npy", np.array(scores))
